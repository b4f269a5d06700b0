"""Adds gates to a ``transformers`` model."""

import warnings
from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn

from .adapters import join_active_adapter
from .blocks import has_patched_forward, install_gate
from .checkpoint import gated_checkpoints, saved_gate
from .gate import GATE_NAME, Gate
from .layouts import SUPPORTED, layout_of

Model = TypeVar("Model", bound=nn.Module)

_CONFIG_FLAG = "deepseed_gates"  # saved in config.json, so that a reload can warn if the gates are not found


def add_attention_gates(model: Model) -> Model:
    """Gate the self-attention of every block of a ``transformers`` model, in place, and return the model.

    Each block gains one vector, ``deepseed_gate.weight``. It starts at zero (g = 0.5), which changes a pretrained
    model's outputs until it is fine-tuned. A model loaded from a gated checkpoint gets its trained gates back::

        model = add_attention_gates(AutoModel.from_pretrained(name_or_saved_dir))

    Call it before creating the optimizer and before wrapping the model for distributed training. A second call
    changes nothing.

    Raises:
        TypeError: ``model`` is not an ``nn.Module``.
        ValueError: The model is not supported. It is left as it was.
    """
    blocks = _ungated_blocks(model)
    if not blocks:
        return model
    gates = {name: _new_gate(block, _nearest_config(model, name).hidden_size) for name, block in blocks.items()}
    _load_saved_gates(model, gates)
    for name, block in blocks.items():
        install_gate(block, gates[name])
        setattr(_nearest_config(model, name), _CONFIG_FLAG, True)
    join_active_adapter(model, blocks.values())
    return model


def _ungated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Return the blocks that still need a gate, by name. Raise if the model is not supported."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"add_attention_gates takes a torch.nn.Module, not {type(model).__name__}.")
    blocks = {name: module for name, module in model.named_modules() if layout_of(type(module))}
    if not blocks and not any(isinstance(module, Gate) for module in model.modules()):
        raise ValueError(
            f"add_attention_gates found no block that it supports in {type(model).__name__}. It supports these "
            f"transformers models, before they are sharded: {', '.join(SUPPORTED)}. "
            "In a model of your own, use GatedSelfAttention."
        )
    for name, block in blocks.items():
        if has_patched_forward(block):
            raise ValueError(f"The forward of {name} has been replaced, so a gate would not run. Add the gates first.")
    return blocks


def _ancestors(model: nn.Module, block_name: str) -> list[nn.Module]:
    """The modules that contain a block, outermost first."""
    parts = block_name.split(".")
    return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]


def _nearest_config(model: nn.Module, block_name: str) -> Any:
    """The config in a block or else in its nearest ancestor. In transformers 4, BERT's blocks contain none."""
    for module in (*model.get_submodule(block_name).modules(), *reversed(_ancestors(model, block_name))):
        if hasattr(module, "config"):
            return module.config
    raise ValueError("add_attention_gates found no config around the model's blocks. Give it the whole model.")


def _new_gate(block: nn.Module, hidden_size: int) -> Gate:
    """Create a gate with the dtype and device that the block computes in."""
    parameters = list(block.parameters())
    # Prefer a norm's dtype. Quantized weights are integers or 8-bit floats, and their scales and adapters may have a
    # higher precision than the layer.
    floats = [weight for weight in parameters if weight.is_floating_point() and weight.element_size() > 1]
    norms = [weight for name, weight in block.named_parameters() if "norm" in name.lower() or "ln_" in name]
    dtype = next((weight.dtype for weight in norms + floats), None)
    device = parameters[0].device
    if device.type == "meta":  # Accelerate keeps offloaded weights on meta; its hook has the execution device
        hooks = (getattr(module, "_hf_hook", None) for module in block.modules())
        devices = (getattr(hook, "execution_device", None) for hook in hooks)
        device = next((torch.device(found) for found in devices if found is not None), device)
    return Gate(hidden_size, device, dtype)


def _name_or_path(model: nn.Module, block_name: str) -> str:
    """The name or path that was passed to ``from_pretrained``, or "".

    The outermost module's value is used, because the parts of a composite model keep their older values.
    """
    return str(
        next(filter(None, (vars(ancestor).get("name_or_path") for ancestor in _ancestors(model, block_name))), "")
    )


def _load_saved_gates(model: nn.Module, gates: dict[str, Gate]) -> None:
    """Load the gates that were saved with the model, and warn about any that are expected but not found."""
    checkpoints = cache(gated_checkpoints)
    missing = []
    for name, gate in gates.items():
        block, source = model.get_submodule(name), _name_or_path(model, name)
        if not source or gate.weight.is_meta:
            continue
        saved = saved_gate(checkpoints(source), name, block)
        if saved is not None and saved.shape == gate.weight.shape:
            gate.load_state_dict({"weight": saved})
        elif checkpoints(source) or getattr(_nearest_config(model, name), _CONFIG_FLAG, False):
            missing.append(source)
    if missing:
        warnings.warn(
            f"{len(missing)} of {len(gates)} gates start at zero: {missing[0]!r} names a gated model, but no gates "
            "that belong to this model's weights were found there. To get the trained gates, give from_pretrained the "
            f"local folder that holds model.safetensors (or its shards), or load the {GATE_NAME} keys yourself with "
            "load_state_dict.",
            stacklevel=3,
        )
