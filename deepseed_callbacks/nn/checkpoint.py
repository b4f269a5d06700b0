"""Reads saved gates from the checkpoint that a model was loaded from.

``from_pretrained`` builds an ungated model and drops the gates as unexpected keys. It records only ``name_or_path``,
without ``subfolder``, ``variant`` or ``revision``, so that path may hold a different checkpoint. Gates are therefore
used only if the weights saved with them match the model's.
"""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from .gate import GATE_NAME

_GATE_KEY = f".{GATE_NAME}.weight"


class Checkpoint:
    """The safetensors weights in one folder, read a tensor at a time."""

    def __init__(self, folder: Path) -> None:
        from safetensors import safe_open

        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        self._files: dict[str, Path] = {}
        if single.is_file():
            with safe_open(single, framework="pt") as weights:
                self._files = dict.fromkeys(weights.keys(), single)
        elif index.is_file():
            shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
            self._files = {key: folder / shard for key, shard in shards.items() if (folder / shard).is_file()}
        self._gated_blocks = [key.removesuffix(_GATE_KEY) for key in self._files if key.endswith(_GATE_KEY)]

    @property
    def has_gates(self) -> bool:
        return bool(self._gated_blocks)

    def gate_for(self, name: str, block: nn.Module) -> Tensor | None:
        """Return the saved gate of the block called ``name``, or None if it has none or its other weights differ."""
        saved_name = _matching_block_name(name, self._gated_blocks)
        if saved_name is None:
            return None
        for key, parameter in block.named_parameters():
            # Compare only norms and biases: they are small, and quantization and adapter merging do not change them.
            comparable = parameter.dim() == 1 and parameter.numel() > 0 and not parameter.is_meta
            saved_key = f"{saved_name}.{key}"
            if comparable and saved_key in self._files and not _was_loaded_from(parameter, self._read(saved_key)):
                return None
        return self._read(saved_name + _GATE_KEY)

    def _read(self, key: str) -> Tensor:
        from safetensors import safe_open

        with safe_open(self._files[key], framework="pt") as weights:
            return weights.get_tensor(key)


def gated_checkpoints(name_or_path: str) -> list[Checkpoint]:
    """The checkpoints with gates that ``name_or_path`` may refer to: a folder, or a Hub model's cached revisions."""
    if not name_or_path:
        return []
    folders = [Path(name_or_path)]
    if not folders[0].is_dir():
        from huggingface_hub import constants
        from transformers.utils import hub

        cache = getattr(hub, "TRANSFORMERS_CACHE", constants.HF_HUB_CACHE)  # transformers 4 has a setting of its own
        repository = Path(cache) / f"models--{name_or_path.replace('/', '--')}"
        folders = sorted(repository.glob("snapshots/*"))
    return [checkpoint for checkpoint in map(Checkpoint, folders) if checkpoint.has_gates]


def saved_gate(checkpoints: Iterable[Checkpoint], name: str, block: nn.Module) -> Tensor | None:
    """Return a block's saved gate. None if there is none, or if several matching checkpoints have different gates."""
    found = [gate for checkpoint in checkpoints if (gate := checkpoint.gate_for(name, block)) is not None]
    return found[0] if found and all(torch.equal(gate, found[0]) for gate in found) else None


def _matching_block_name(name: str, saved_names: list[str]) -> str | None:
    """Return the only saved name that shares the longest possible suffix with ``name``, or None.

    Task heads and wrappers change only the prefix of a block's name.
    """
    parts = ["", *name.split(".")]
    for start in range(len(parts) - 1):
        suffix = parts[start:]
        matches = [saved for saved in saved_names if ["", *saved.split(".")][-len(suffix) :] == suffix]
        if len(matches) == 1:
            return matches[0]
    return None


def _was_loaded_from(parameter: Tensor, saved: Tensor) -> bool:
    values = parameter.detach().cpu()
    # The model may have been loaded in one dtype and then cast to another.
    precisions = (values.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(values, saved.to(precision).to(values.dtype)) for precision in precisions)
