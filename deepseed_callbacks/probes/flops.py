"""The matmul FLOPs of a Hugging Face transformer's training step, read from its modules."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..core.flops import attention_pairs, pair_flops, weight_flops
from ..instrument.batch import Batch
from ..sharding.shards import full_shape
from ..torch_utils.wrappers import descendants, hugging_face_model, unwrap_model

# Heads that run on one position of each sample, and so cost next to nothing.
_ONCE_PER_SAMPLE = re.compile(r"(^|\.)(pooler|pre_classifier|classifier|classification_head|seq_relationship)(\.|$)")
# These belong to the decoder, but run on the encoder's positions.
_CROSS_KEYS_AND_VALUES = re.compile(r"(EncDecAttention|encoder_attn|crossattention)\.(.*\.)?(k|v|k_proj|v_proj)(\.|$)")
_ENCODER = re.compile(r"(^|\.)encoder\.")
_EXPERT = re.compile(r"(^|\.)experts(\.|$)")
# A model whose config has one of these shares weights between layers, has sparse attention, or holds several models.
_UNSUPPORTED = ("num_hidden_groups", "attention_window", "num_random_blocks", "vision_config", "audio_config", "depths")


@dataclass(frozen=True)
class FlopModel:
    """The coefficients that give a model's FLOPs for a batch of any shape. `core.flops` states the convention."""

    per_source: float  # for each input position
    per_target: float  # for each decoder position of an encoder-decoder
    per_pair: float  # for each pair of a query and a key, in one layer
    windows: tuple[int | None, ...]  # each attention layer's window, in the encoder or the only stack
    decoder_layers: int  # 0 unless the model is an encoder-decoder
    patch_size: int | None  # in pixels, for a vision transformer

    def count(self, batch: Batch) -> float | None:
        """The FLOPs of one forward and backward, padding included."""
        pixels = batch.inputs.get("pixel_values")
        if self.patch_size and pixels is not None and pixels.dim() == 4:
            rows, length = len(pixels), (pixels.shape[2] // self.patch_size) * (pixels.shape[3] // self.patch_size) + 1
        elif batch.shape:
            rows, length = batch.shape
        else:
            return None
        pairs = sum(attention_pairs(length, window) for window in self.windows)
        flops = self.per_source * length
        if self.decoder_layers:
            target = batch.inputs.get("decoder_input_ids", batch.inputs.get("labels"))
            if target is None or target.dim() != 2:
                return None
            flops += self.per_target * target.shape[1]
            pairs += self.decoder_layers * target.shape[1] * (target.shape[1] + length)
        return rows * (flops + self.per_pair * pairs)


def _first_setting(config: Any, *names: str) -> Any:
    """The first of these config attributes that is set, since model families name one setting differently."""
    return next((value for name in names if (value := getattr(config, name, None))), None)


def _matmul_weights(module: nn.Module) -> Iterator[tuple[int, bool]]:
    """The element count of each weight that the module multiplies by, and whether that weight is trainable."""
    if isinstance(module, nn.Linear):  # by its features, since the weight may be packed or sharded
        yield module.in_features * module.out_features, bool(module.weight.requires_grad)
    elif not isinstance(module, nn.Embedding):
        for weight in module.parameters(recurse=False):
            shape = full_shape(weight)
            if len(shape) >= 2 and (shape[0] > 1 or len(shape) == 2):  # not a class token or a table of positions
                yield math.prod(shape), weight.requires_grad


def _has_trainable_weight(module: nn.Module) -> bool:
    """Whether the module itself has one. FSDP1 leaves a plain tensor in place of the ``weight`` parameter."""
    weight = vars(module).get("weight")
    own_weights = [weight] if isinstance(weight, torch.Tensor) else module.parameters(recurse=False)
    return any(parameter.requires_grad for parameter in own_weights)


def flop_model(model: nn.Module) -> FlopModel | None:
    """Derive a model's FLOP coefficients from its modules and config. None if they would be wrong for this model."""
    config = getattr(hugging_face_model(model), "config", None)
    hidden, heads, depth = (
        _first_setting(config, name) for name in ("hidden_size", "num_attention_heads", "num_hidden_layers")
    )
    if not all(isinstance(size, int) for size in (hidden, heads, depth)) or _first_setting(config, *_UNSUPPORTED):
        return None
    encoder_decoder = bool(_first_setting(config, "is_encoder_decoder"))
    experts = _first_setting(config, "num_local_experts", "num_experts", "n_routed_experts")
    active_experts = _first_setting(config, "num_experts_per_tok", "moe_topk", "top_k_experts")
    if experts and not (isinstance(experts, int) and isinstance(active_experts, int)):
        return None

    source_flops = target_flops = weights = weights_passing_back = 0.0
    passes_back = False  # no gradient flows below the first trainable parameter
    for name, wrapped, _ in descendants(model):
        module = unwrap_model(wrapped)
        for size, trains in () if _ONCE_PER_SAMPLE.search(name) else _matmul_weights(module):
            used_size = size * active_experts / experts if experts and _EXPERT.search(name) else size
            flops = weight_flops(used_size, passes_back, trains)
            if encoder_decoder and not _ENCODER.search(name) and not _CROSS_KEYS_AND_VALUES.search(name):
                target_flops += flops
            else:
                source_flops += flops
            weights += used_size
            weights_passing_back += used_size * passes_back
        passes_back = passes_back or _has_trainable_weight(module)
    if not weights:
        return None

    key_size = _first_setting(config, "qk_head_dim", "head_dim", "d_kv") or hidden // heads
    width = heads * (key_size + (_first_setting(config, "v_head_dim") or key_size))
    window = _first_setting(config, "sliding_window")
    layer_types = _first_setting(config, "layer_types") or ["sliding_attention" if window else "full_attention"] * depth
    patch_size = _first_setting(config, "patch_size")
    return FlopModel(
        per_source=source_flops,
        per_target=target_flops,
        per_pair=pair_flops(width, weights_passing_back / weights),
        windows=tuple(
            window if "sliding" in kind else None
            for kind in layer_types
            if "attention" in kind and "linear" not in kind
        ),
        decoder_layers=(_first_setting(config, "num_decoder_layers", "decoder_layers") or depth)
        if encoder_decoder
        else 0,
        patch_size=patch_size if isinstance(patch_size, int) else None,
    )
