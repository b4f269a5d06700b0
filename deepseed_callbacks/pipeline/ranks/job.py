"""This process's rank in a distributed job, and the job's existing c10d store."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...torch_utils.compat import MissingTorchFeature, default_store

_STORE_TIMEOUT = timedelta(seconds=3)  # short, so that a dead store cannot hold up closing
_run_numbers = itertools.count()  # every rank starts the same runs in the same order


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@dataclass(frozen=True)
class Job:
    """This process's rank, and how to reach the other ranks. The defaults describe a single process."""

    rank: int = 0
    world_size: int = 1
    store: Any = None
    prefix: str = ""  # of our keys in the store; unique to this run and this elastic restart

    @classmethod
    def current(cls) -> Job:
        """Call once for each run, on every rank, since each call takes the next key prefix."""
        if not is_distributed():
            return cls()
        prefix = f"deepseed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_run_numbers)}"
        try:
            store = default_store()
        except MissingTorchFeature as error:
            store = error  # raised by `connect`, so that only the exchange between ranks is lost
        return cls(dist.get_rank(), dist.get_world_size(), store, prefix)

    def connect(self) -> Any:
        """Open a separate connection for a background thread. Waiting on the shared one would block training."""
        if isinstance(self.store, MissingTorchFeature):
            raise self.store
        clone = self.store.clone()
        clone.set_timeout(_STORE_TIMEOUT)
        return dist.PrefixStore(self.prefix, clone)
