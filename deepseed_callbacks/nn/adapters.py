"""Adds gates to a PEFT adapter, because a PEFT model saves only its adapter."""

import warnings
from collections.abc import Iterable

from torch import nn

from .gate import GATE_NAME


def join_active_adapter(model: nn.Module, blocks: Iterable[nn.Module]) -> None:
    """Make the new gates of ``blocks`` train and save with the active PEFT adapter, if the model has one.

    The result is the same as if the gates had been listed in ``modules_to_save`` when the adapter was created.
    """
    configs = next((module.peft_config for module in model.modules() if hasattr(module, "peft_config")), None)
    if not isinstance(configs, dict):
        return

    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    adapted = (module for module in model.modules() if isinstance(module, (PeftModel, BaseTunerLayer)))
    adapter = next((name for module in adapted for name in module.active_adapters), None)
    if adapter not in configs:
        return

    config = configs[adapter]
    if GATE_NAME in (config.modules_to_save or ()):
        warnings.warn(
            f"The adapter {adapter!r} expects gates, but the model had none when it got the adapter, so any gates "
            "saved with it were not loaded. Gate the base model first: "
            "PeftModel.from_pretrained(add_attention_gates(base_model), adapter_dir).",
            stacklevel=3,
        )
    else:
        config.modules_to_save = [*(config.modules_to_save or ()), GATE_NAME]
    for block in blocks:
        wrapper = ModulesToSaveWrapper(getattr(block, GATE_NAME), adapter).train(block.training)
        wrapper.set_adapter(adapter, inference_mode=config.inference_mode)
        setattr(block, GATE_NAME, wrapper)
