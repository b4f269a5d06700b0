"""Reads the number of samples, the sequence shape and the padding mask from a forward's inputs."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..torch_utils.tensors import first_tensor
from ..torch_utils.wrappers import hugging_face_model, is_a, unwrap_model
from .step import Amount, Step

_TOKEN_MASKS = ("attention_mask", "attn_mask", "mask")  # true for a token
_PADDING_MASKS = ("key_padding_mask", "src_key_padding_mask")  # true for padding


@dataclass(slots=True)
class Batch:
    """What is known about the inputs of one forward."""

    inputs: Mapping[str, torch.Tensor] = field(default_factory=dict)  # the tensor arguments, by name
    rows: int | None = None  # the batch size
    shape: tuple[int, ...] | None = None  # (rows, positions), for text
    mask: torch.Tensor | None = None  # of that shape, and zero at padding
    _tokens: Amount | None = None

    def tokens(self, step: Step) -> Amount | None:
        """The number of input tokens without padding, or None if the input is not text."""
        if self._tokens is None and self.shape is not None:
            self._tokens = self.positions if self.mask is None else step.copy_to_host(self.mask.count_nonzero())
        return self._tokens

    @property
    def positions(self) -> int:
        """The number of input tokens including padding, or 0 if the input is not text."""
        return self.shape[0] * self.shape[1] if self.shape else 0


class BatchReader:
    """Makes a `Batch` from a forward's arguments.

    Inputs are recognised by the argument names that Hugging Face and torch use. Failing that, a first input that is a
    2-D integer tensor counts as token ids, if the model has an embedding.
    """

    def __init__(self, model: nn.Module) -> None:
        model = unwrap_model(model)
        parameters = () if is_a(model, "ScriptModule") else inspect.signature(model.forward).parameters.values()
        self._positional_names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        embedding = next((part for part in model.modules() if isinstance(part, nn.Embedding)), None)
        self._has_embedding = embedding is not None
        # Hugging Face models often pad with the end-of-text token, so for them only a mask tells padding.
        self._padding_id = (
            None if embedding is None or hasattr(hugging_face_model(model), "config") else embedding.padding_idx
        )

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch:
        named = dict(zip(self._positional_names, args, strict=False))
        if args and not isinstance(args[0], torch.Tensor):
            if isinstance(args[0], (dict, Mapping)):
                named.update(args[0])
            elif len(args) == 1 and isinstance(args[0], (tuple, list)) and len(args[0]) == 2:
                named["labels"] = args[0][1]  # a loader's (inputs, labels), as Lightning passes it
        named.update(kwargs)
        inputs = {
            name: value for name, value in named.items() if isinstance(value, torch.Tensor) and not value.is_nested
        }
        text = inputs.get("input_ids", inputs.get("inputs_embeds"))
        first = text if text is not None and text.dim() > 1 else first_tensor((args, kwargs), _is_batched)
        if text is None and self._has_embedding and first is not None and first.dim() == 2 and _is_integer(first):
            text = first
        mask = self._find_mask(inputs, text if text is not None else first)
        if (
            text is None
            and mask is not None
            and first is not None
            and first.dim() == 3
            and "input_features" not in inputs
        ):
            text = first  # a 3-D input with a mask is text that is already embedded
        if text is None or text.dim() < 2:
            return Batch(inputs, rows=None if first is None else first.shape[0])
        if mask is None and self._padding_id is not None and _is_integer(text):
            mask = text != self._padding_id
        sizes = tuple(text.shape)
        if len(sizes) > 2 and _is_integer(text):  # several texts for each sample
            shape = (math.prod(sizes[:-1]), sizes[-1])
            return Batch(inputs, sizes[0], shape, None if mask is None else mask.reshape(shape))
        return Batch(inputs, sizes[0], sizes[:2], mask)

    @staticmethod
    def _find_mask(inputs: Mapping[str, torch.Tensor], text: torch.Tensor | None) -> torch.Tensor | None:
        """The mask among the inputs that has the text's shape, converted so that it is zero at padding."""
        if text is not None:
            for name in _TOKEN_MASKS + _PADDING_MASKS:
                if name in inputs and inputs[name].shape == (text.shape if _is_integer(text) else text.shape[:2]):
                    return inputs[name] if name in _TOKEN_MASKS else inputs[name] == 0
        return None


def _is_batched(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 0 and not tensor.is_nested


def _is_integer(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)
