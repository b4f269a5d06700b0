"""Measures one device's memory by running two training steps of the real Hugging Face model on fake tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any
from unittest import mock

import torch
from torch import nn

from ..torch_utils.compat import FakeTensorMode
from .config import explicit_settings, read_spec
from .errors import PlanError
from .fakes import EmulateCuda, MemoryTracker, make_fake
from .frameworks import lacks_flash_attention
from .hardware import CPU
from .huggingface import HF_KEYS
from .models import TARGETS, model_section, source_config, target_name
from .section import normalised_name
from .spec import Lora, Spec

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_SIZES = ("n_layers", "hidden_sz", "inter_sz", "n_q_heads", "n_kv_heads", "head_dim", "vocab_sz")
_HEADS = {"lm": "CausalLM", "masked_lm": "MaskedLM", "classifier": "SequenceClassification"}


@dataclass(frozen=True)
class TracedMemory:
    """The memory measured by a trace. Kernel workspaces and allocator overhead are not included."""

    parameters_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    peak_bytes: int

    def to_dict(self) -> dict[str, int]:
        return asdict(self)


def trace(config: Any) -> TracedMemory:
    sections = explicit_settings(config)
    section = model_section(sections["model"])
    source = source_config(section)
    if source is None:
        raise PlanError("model: a trace runs the model's own code, so it needs model.preset or model.hf.")
    for key in section.values.keys() - {"preset", "hf", "name", "lora", "head", *_SIZES}:
        raise PlanError(f"model.{key} cannot be changed in a trace. Change it in a copy of the config.json.")
    # The formulas may not support this model, so parse the other settings with a placeholder model.
    placeholder_model = dict.fromkeys(_SIZES, 1) | {"lora": section.values.get("lora")}
    spec = read_spec(sections | {"model": placeholder_model})
    _refuse_untraceable(spec)
    sizes = {key: section.integer(key) for key in _SIZES if key in section}
    head = section.choice("head", "lm") if "head" in section else None
    try:
        with _quiet_transformers():
            model = _build_model(_resized(source[1], sizes), head, spec)
            return _train(model, spec)
    except ImportError as error:
        raise PlanError(f"A trace needs transformers, and peft for LoRA: {error}.") from None
    except PlanError:
        raise
    except (RuntimeError, ValueError, TypeError, AssertionError, KeyError, IndexError, AttributeError) as error:
        first_line = next(iter(str(error).splitlines()), "")
        raise PlanError(
            f"model: {source[0]} could not be run on fake tensors ({type(error).__name__}: {first_line:.200}). "
            f"{_upgrade_hint()}Plan it without a trace, or give the sizes of a similar transformer by hand."
        ) from error


def _upgrade_hint() -> str:
    installed = version("transformers")
    if not installed.startswith("4."):
        return ""
    return f"Upgrade transformers from {installed}: encoders and mixtures of experts need version 5. "


def _refuse_untraceable(spec: Spec) -> None:
    layout, performance, optimizer, lora = spec.parallelism, spec.performance, spec.optimizer, spec.model.lora
    allowed: dict[str, tuple[Any, tuple[Any, ...]]] = {
        **{f"parallelism.{key}": (getattr(layout, key), (1,)) for key in ("tp", "pp", "cp", "ep")},
        "performance.framework": (performance.framework, ("transformers",)),
        "optimizer.offload": (optimizer.offload, (False,)),
        "parallelism.zero_level": (layout.zero_level, (0,)),
        "performance.activation_checkpointing_type": (performance.activation_checkpointing_type, ("none", "full")),
        "parallelism.device_map": (layout.device_map, ("none",)),
        "performance.attention": (performance.attention, ("flash", "eager")),
        "performance.compile": (performance.compile, (False,)),
        "performance.chunked_loss": (performance.chunked_loss, (False,)),
        "performance.offload_activations": (performance.offload_activations, (False,)),
        "optimizer.optimizer_type": (optimizer.optimizer_type, ("adam", "sgd", "sgd_no_momentum")),
        "precision.compute": (spec.precision.compute, tuple(_DTYPES)),
        "precision.params": (spec.precision.params, tuple(_DTYPES)),
        "model.lora.quantize": (lora.quantize if lora else "none", ("none",)),
    }
    for field, (value, values) in allowed.items():
        if value not in values:
            raise PlanError(
                f"{field} is {str(value).lower()}, but a trace runs the plain model on one device. "
                f"Use {' or '.join(str(each).lower() for each in values)}, or plan without a trace."
            )


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Silence the warnings of transformers, and disable its checks that read the values of a batch."""
    from transformers import PreTrainedModel, masking_utils

    from .meta_model import quiet_transformers

    with (
        quiet_transformers(),
        # With fake position ids it would treat the batch as packed, and build a full mask.
        mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda _: None),
        # Version 4 looks for the padding token among the input ids, which raises if they are fake.
        mock.patch.object(PreTrainedModel, "warn_if_padding_and_no_attention_mask", lambda *_: None, create=True),
    ):
        yield


def _resized(config: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    """Return a copy of a Hugging Face config with the planner's ``sizes`` written under that config's own keys."""
    config = dict(config)
    for key, size in sizes.items():
        fallback = "n_inner" if key == "inter_sz" and "n_embd" in config else HF_KEYS[key][0]
        config[next((name for name in HF_KEYS[key] if name in config), fallback)] = size
    if "n_layers" in sizes and config.get("layer_types"):
        config["layer_types"] = (config["layer_types"] * sizes["n_layers"])[: sizes["n_layers"]]
    return config


def _auto_class_suffix(config: Any) -> str:
    """The suffix of the ``AutoModelFor...`` class that suits a Hugging Face config."""
    import transformers

    if any("Classification" in name for name in config.architectures or ()):
        return _HEADS["classifier"]
    if config.is_encoder_decoder:
        return "Seq2SeqLM"
    return "MaskedLM" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "CausalLM"


def _build_model(fields: dict[str, Any], head: str | None, spec: Spec) -> nn.Module:
    """Build the model on the meta device, in training mode."""
    import transformers

    config = transformers.AutoConfig.for_model(**fields)
    config.use_cache = False  # as in the Trainer
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = 0  # sequence classifiers need a padding token
    auto_class = getattr(transformers, f"AutoModelFor{_HEADS[head] if head else _auto_class_suffix(config)}")
    eager = {"attn_implementation": "eager"} if spec.performance.attention == "eager" else {}
    with torch.device("meta"):
        model = auto_class.from_config(config, dtype=_DTYPES[spec.precision.params], trust_remote_code=False, **eager)
        if spec.performance.activation_checkpointing_type == "full":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if spec.model.lora:
            model = _add_lora(model, spec.model.lora)
    trained: nn.Module = model.train()
    return trained


def _add_lora(model: Any, lora: Lora) -> Any:
    import peft

    matrices_by_target = {normalised_name(name): set(matrices) for name, matrices in TARGETS.items()}
    targets = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        and any(part.isdigit() for part in name.split("."))  # inside a block
        and not hasattr(model.get_submodule(name.rpartition(".")[0]), "conv1d")  # PEFT cannot adapt a Mamba mixer
        and matrices_by_target.get(normalised_name(target_name(name)), set()) & set(lora.targets)
    ]
    settings = peft.LoraConfig(r=lora.rank, target_modules=targets, lora_dropout=0.05 * lora.dropout)
    model = peft.get_peft_model(model, settings)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(_DTYPES[lora.dtype])
    return model


def _optimizer(parameters: list[torch.Tensor], spec: Spec) -> torch.optim.Optimizer:
    # The single-tensor implementation substitutes for the fused kernel. `_train` excludes its temporaries from the
    # peak.
    foreach, kind = not spec.optimizer.fused, spec.optimizer.optimizer_type
    if kind == "adam":
        return torch.optim.AdamW(parameters, foreach=foreach)
    return torch.optim.SGD(parameters, momentum=0.9 * (kind == "sgd"), foreach=foreach)


def _train(model: nn.Module, spec: Spec) -> TracedMemory:
    precision, tracker = spec.precision, MemoryTracker()
    use_autocast = precision.autocast or precision.compute != precision.params
    shape = (spec.data.microbatch_sz, spec.data.seqlen)
    classifies = "Classification" in type(getattr(model, "get_base_model", lambda: model)()).__name__
    with FakeTensorMode(allow_non_fake_inputs=True), tracker:
        make_fake(model)
        trainable: list[torch.Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with_masters = [
            parameter for parameter in trainable if precision.master_weights and parameter.dtype != torch.float32
        ]
        masters = {id(parameter): parameter.detach().float() for parameter in with_masters}
        optimizer = _optimizer([masters.get(id(parameter), parameter) for parameter in trainable], spec)
        ids = torch.zeros(shape, dtype=torch.long)
        labels = ids[:, 0] if classifies else ids
        for _ in range(2):  # the optimizer has no state in the first step
            for _ in range(min(spec.micro_batches, 2)):
                before = tracker.live
                with EmulateCuda(spec.hardware.device != CPU, not lacks_flash_attention(spec.hardware.device)):
                    with torch.autocast("cpu", _DTYPES[precision.compute], enabled=use_autocast):
                        loss = model(input_ids=ids, labels=labels).loss
                    activations = tracker.live - before
                    EmulateCuda.backward(loss)
                del loss
            gradients = MemoryTracker.storage_bytes(parameter.grad for parameter in trainable)
            for parameter in with_masters:
                masters[id(parameter)].grad = None if parameter.grad is None else parameter.grad.float()
            with tracker.ignoring_temporaries(spec.optimizer.fused):
                optimizer.step()
            optimizer.zero_grad()
            model.zero_grad()
        moments = [value for state in optimizer.state.values() for value in state.values() if value.dim()]
        state = MemoryTracker.storage_bytes([*masters.values(), *moments])
        return TracedMemory(
            MemoryTracker.storage_bytes(model.parameters()), gradients, state, activations, tracker.peak
        )
