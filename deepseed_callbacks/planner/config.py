"""Parses a user's configuration into a `Spec`, filling in defaults, and converts a `Spec` back to a dict."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any

from ..core.suggest import suggest
from .errors import PlanError
from .hardware import MAX_DEVICES, lookup_device, read_hardware
from .models import MODEL_KEYS, model_section, read_model
from .section import Section, normalised_name, to_int, to_list
from .spec import DTYPE_BYTES, Data, Hardware, Optimizer, Parallelism, Performance, Precision, Spec

_SECTION_TYPES = {
    "data": Data,
    "hardware": Hardware,
    "precision": Precision,
    "performance": Performance,
    "optimizer": Optimizer,
    "parallelism": Parallelism,
}
SECTIONS = {"model": MODEL_KEYS} | {
    name: tuple(field.name for field in fields(kind)) for name, kind in _SECTION_TYPES.items()
}
_SECTION_OF_KEY = {normalised_name(key): name for name, keys in SECTIONS.items() for key in keys}
# The key that a bare string sets: `precision: fp16` means `precision: {compute: fp16}`.
_SHORTHAND = {"hardware": "device", "precision": "compute", "optimizer": "optimizer_type"}
# Setting one of these keys clears its section, except for the keys listed with it.
_KEPT_WHEN_REPLACED = {"preset": ("lora",), "hf": ("lora",), "device": ("num_devices",), "node_type": ("num_devices",)}


def read_sections(config: Any) -> dict[str, Section]:
    top = Section("", config, SECTIONS, _SECTION_OF_KEY).values
    sections = {"model": model_section(top.get("model"), _SECTION_OF_KEY)}
    for name in _SECTION_TYPES:
        given = top.get(name)
        if isinstance(given, str) and name in _SHORTHAND:
            given = {_SHORTHAND[name]: given}
        sections[name] = Section(name, given, SECTIONS[name], _SECTION_OF_KEY)
    return sections


def explicit_settings(config: Any) -> dict[str, dict[str, Any]]:
    """Return a copy of the configuration with canonical key names and no defaults filled in."""
    return {name: section.values for name, section in read_sections(config).items()}


def with_changes(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return a copy with new values for dotted fields such as "parallelism.tp". A value of None removes the field."""
    copy = explicit_settings(config)
    for field, value in changes.items():
        name, key, *inner = _split_field(field)
        # The old model's or device's sizes do not apply to the new one.
        if value is not None and key in _KEPT_WHEN_REPLACED:
            copy[name] = {old: item for old, item in copy[name].items() if old in _KEPT_WHEN_REPLACED[key]}
        if inner:
            part = copy[name].get(key)
            kept = part.items() if isinstance(part, Mapping) else ()
            value = {old: item for old, item in kept if normalised_name(str(old)) != normalised_name(inner[0])} | {
                inner[0]: value
            }
        copy[name][key] = value
    return explicit_settings(copy)


@lru_cache(maxsize=256)
def _split_field(field: str) -> tuple[str, ...]:
    """Split a dotted field name into its canonical section and key, and any nested key. The section is optional."""
    parts = field.strip().split(".")
    if normalised_name(parts[0]) in _SECTION_OF_KEY:
        parts.insert(0, _SECTION_OF_KEY[normalised_name(parts[0])])
    if len(parts) == 1:
        keys = (key for keys in SECTIONS.values() for key in keys)
        raise PlanError(f"{field} is not a field. {suggest(field, keys)}")
    (name,) = Section("", {parts[0]: 0}, SECTIONS).values
    if len(parts) > 2 + (normalised_name(parts[1]) in ("moe", "lora")):
        raise PlanError(f"{field} is not a field. Write one such as parallelism.tp or model.lora.rank.")
    (key,) = Section(name, {parts[1]: 0}, SECTIONS[name], _SECTION_OF_KEY).values
    return name, key, *parts[2:]


def read_spec(config: Any) -> Spec:
    """Parse a configuration and validate each field. `layouts.check_layout` validates the layout as a whole."""
    sections = read_sections(config)
    if not sections["model"].values:
        raise PlanError("model is missing. Give a preset such as {preset: llama3-8b}, {hf: ID_OR_PATH}, or the sizes.")
    seqlen = sections["data"].integer("seqlen")
    hardware = read_hardware(sections["hardware"])
    performance = read_performance(sections["performance"])
    optimizer = read_optimizer(sections["optimizer"])
    parallelism = _read_parallelism(sections["parallelism"], hardware, optimizer, performance)
    # Without ZeRO, the Trainer keeps the weights in the dtype that they were loaded in, and PEFT makes adapters fp32.
    plain_trainer = performance.framework == "transformers" and not parallelism.zero_level and not optimizer.offload
    plain_trainer = plain_trainer and not performance.deepspeed
    has_lora = sections["model"].values.get("lora", False) is not False
    precision = read_precision(
        sections["precision"], hardware, performance.framework, parallelism, plain_trainer, has_lora
    )
    model = read_model(sections["model"], seqlen, "fp32" if plain_trainer else precision.params.replace("fp8", "bf16"))
    if model.moe is None and parallelism.etp > 1:  # there are no experts to split
        parallelism = replace(parallelism, etp=1)
    micro = sections["data"].integer("microbatch_sz", 1)
    data = Data(sections["data"].integer("gbs", micro * parallelism.dp * parallelism.pp), seqlen, micro)
    return Spec(model, data, hardware, precision, performance, optimizer, parallelism)


def read_performance(section: Section) -> Performance:
    key = "activation_checkpointing_type"
    return Performance(
        activation_checkpointing_type="full" if section.values.get(key) is True else section.choice(key, "none"),
        attention=section.choice("attention", "flash"),
        compile=section.flag("compile", False),
        chunked_loss=section.flag("chunked_loss", False),
        offload_activations=section.flag("offload_activations", False),
        framework=section.choice("framework", "transformers"),
        deepspeed=section.flag("deepspeed", False) if "deepspeed" in section else None,
    )


def read_optimizer(section: Section) -> Optimizer:
    offload_params = section.flag("offload_params", False)
    offload = section.flag("offload", offload_params)
    if offload_params and not offload:
        raise PlanError("optimizer.offload_params needs the optimizer on the host too. Set optimizer.offload to true.")
    return Optimizer(section.choice("optimizer_type", "adam"), offload, offload_params, section.flag("fused", True))


def read_precision(
    section: Section, hardware: Hardware, framework: str, layout: Parallelism, plain_trainer: bool, has_lora: bool
) -> Precision:
    """Parse the precision section, with defaults that match what the framework does.

    ``plain_trainer`` means the Hugging Face Trainer without DeepSpeed, ZeRO or offload.
    """
    device_specs = lookup_device(hardware.device)
    half = "bf16" if device_specs is None or "bf16" in device_specs.flop_s else "fp16"
    compute = section.choice("compute", half)
    if device_specs and compute not in device_specs.flop_s and compute != "fp32":
        raise PlanError(f"precision.compute is {compute}, which the {hardware.device} does not have. Use {half}.")
    params = half if compute == "fp8" else compute
    # The Trainer's GradScaler rejects fp16 gradients, so trainable weights stay in fp32.
    uses_loss_scaler = plain_trainer and compute == "fp16"
    if framework == "torchtitan" or (uses_loss_scaler and not has_lora and not section.flag("master_weights", False)):
        params = "fp32"
    params = section.choice("params", params)
    grads = section.choice("grads", "fp32" if framework in ("megatron", "nanotron") else params.replace("fp8", half))
    masters = section.flag("master_weights", params != "fp32" and not (plain_trainer and has_lora))
    # FSDP casts the weights when it gathers them. In any other Trainer setup, fp32 weights need autocast.
    needs_autocast = DTYPE_BYTES[params] == 4 and framework == "transformers" and layout.zero_level < 3
    autocast = section.flag("autocast", needs_autocast or (uses_loss_scaler and has_lora))
    return Precision(compute, params, grads, section.choice("reduce", grads), masters, autocast and compute != "fp32")


def _read_parallelism(
    section: Section, hardware: Hardware, optimizer: Optimizer, performance: Performance
) -> Parallelism:
    tp, pp, cp, ep, vpp = (section.integer(key, 1, maximum=MAX_DEVICES) for key in ("tp", "pp", "cp", "ep", "vpp"))
    default_zero_level = (
        3 if optimizer.offload_params or performance.framework == "torchtitan" else 2 if optimizer.offload else 0
    )
    layer_counts = section.values.get("layers_per_stage")
    return Parallelism(
        tp=tp,
        pp=pp,
        cp=cp,
        dp=section.integer("dp", max(1, hardware.num_devices // (tp * pp * cp))),
        ep=ep,
        etp=section.integer("etp", 1 if ep > 1 else tp),
        vpp=vpp,
        sp=section.flag("sp", True),
        zero_level=section.integer(
            "zero_level", default_zero_level or int(performance.framework == "megatron"), minimum=0, maximum=3
        ),
        n_param_buckets=section.integer("n_param_buckets", 5),
        bucket_sz=section.integer("bucket_sz", maximum=2**48) if "bucket_sz" in section else None,
        layers_per_stage=None
        if layer_counts is None
        else tuple(to_int(count, section.field("layers_per_stage"), minimum=0) for count in to_list(layer_counts)),
    )


def to_config(part: Any) -> Any:
    """Convert a `Spec`, or a part of one, to plain data that parses back to the same value."""
    if is_dataclass(part):
        return {name: to_config(getattr(part, name)) for name in part.__slots__}  # type: ignore[union-attr]
    return list(part) if isinstance(part, tuple) else part
