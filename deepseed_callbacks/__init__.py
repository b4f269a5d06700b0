"""Per-layer timings, gradients, gates and memory for PyTorch training, in the tracker you already use.

The names in ``__all__`` are the public API; every submodule is private. They are imported on first use, so
importing the package loads no framework and no tracker.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .core.schema import Alert, Record, TrainingStopped
    from .core.sink import Sink
    from .frameworks.lightning import DeepSeedLightningCallback
    from .frameworks.trainer import DeepSeedCallback
    from .monitor import Monitor, watch
    from .nn import GatedSelfAttention, add_attention_gates
    from .planner import plan, search_plans
    from .views.run import Run, load_run

_HOMES = {
    "Alert": ".core.schema",
    "DeepSeedCallback": ".frameworks.trainer",
    "DeepSeedLightningCallback": ".frameworks.lightning",
    "GatedSelfAttention": ".nn",
    "Monitor": ".monitor",
    "Record": ".core.schema",
    "Run": ".views.run",
    "Sink": ".core.sink",
    "TrainingStopped": ".core.schema",
    "add_attention_gates": ".nn",
    "load_run": ".views.run",
    "plan": ".planner",
    "search_plans": ".planner",
    "watch": ".monitor",
}

__all__ = [
    "Alert",
    "DeepSeedCallback",
    "DeepSeedLightningCallback",
    "GatedSelfAttention",
    "Monitor",
    "Record",
    "Run",
    "Sink",
    "TrainingStopped",
    "add_attention_gates",
    "load_run",
    "plan",
    "search_plans",
    "watch",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _keep_pickles_loading(old: str, new: str, classes: tuple[str, ...]) -> None:
    """A pickle names each class by its module, so a module that has moved must still answer to its old name."""

    def find(name: str) -> Any:
        if name not in classes:
            raise AttributeError(f"module {__name__ + old!r} has moved to {__name__ + new!r}")
        return getattr(import_module(new, __name__), name)

    sys.modules[__name__ + old] = alias = ModuleType(__name__ + old)
    vars(alias)["__getattr__"] = find


_keep_pickles_loading(".options", ".core.options", ("Options",))
_keep_pickles_loading(".schema", ".core.schema", ("Alert", "Record", "TrainingStopped"))
