"""This process's place in a job, and the store that the job already has."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...torch_utils.compat import MissingTorchFeature, default_store

_STORE_TIMEOUT = timedelta(seconds=3)
_run_numbers = itertools.count()  # every rank starts the same runs in the same order


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@dataclass(frozen=True)
class Job:
    rank: int = 0
    world_size: int = 1
    store: Any = None
    prefix: str = ""

    @classmethod
    def current(cls) -> Job:
        if not is_distributed():
            return cls()
        prefix = f"deepseed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_run_numbers)}"
        try:
            store = default_store()
        except MissingTorchFeature as error:
            store = error  # raised by `connect`, so that only the exchange between ranks is lost
        return cls(dist.get_rank(), dist.get_world_size(), store, prefix)

    def connect(self) -> Any:
        """A connection of our own, for a background thread: waiting on the shared one would stall training's use."""
        if isinstance(self.store, MissingTorchFeature):
            raise self.store
        clone = self.store.clone()
        clone.set_timeout(_STORE_TIMEOUT)
        return dist.PrefixStore(self.prefix, clone)
