"""Runs a stock block's own forward with a gate at the end of its attention sub-layer.

The gate needs the block's input and the sub-layer's output, and no one child module sees both. Hooks would have to
pass a tensor through shared state, which threads race on and ``torch.compile`` rejects inside a checkpoint. A patched
``forward`` attribute would tie DataParallel replicas to the original. So the block gets a subclass, which calls the
stock forward on a stand-in for ``self`` that lasts one call. No forward is rewritten, and nothing is stored.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn

from .gate import GATE_NAME, Gate
from .layouts import Layout, layout_of


class _GatedChild:
    """Calls the last child of the attention sub-layer, and gates what it returns."""

    def __init__(self, block: nn.Module, layout: Layout, x: Tensor) -> None:
        self.child = getattr(block, layout.last_child)
        self.gate = getattr(block, GATE_NAME)
        self.adds_input = layout.adds_input
        self.x = x

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.child(*args, **kwargs)
        if isinstance(output, tuple):
            return (self._blend(output[0]), *output[1:])
        return self._blend(output)

    def _blend(self, output: Tensor) -> Tensor:
        if self.adds_input:
            # With a = x + output, g·a + (1 − g)·x is x + g·output, and the block adds the x.
            return self.gate(self.x + output) * output
        return self.x + self.gate(output) * (output - self.x)


class _BlockProxy:
    """A block as its stock forward sees it during one call: the same, but for one gated child."""

    # The gated subclass has checkpointed this call already. transformers reads both names to decide on doing so.
    forward = None
    gradient_checkpointing = False

    def __init__(self, block: nn.Module, layout: Layout, x: Tensor) -> None:
        self._block = block
        setattr(self, layout.last_child, _GatedChild(block, layout, x))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)


@cache
def _gated_class(base_class: type[nn.Module]) -> type[nn.Module]:
    layout = layout_of(base_class)

    def forward(self: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert layout is not None
        return base_class.forward(_BlockProxy(self, layout, hidden_states), hidden_states, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _empty_gated_block, (base_class,), self.__getstate__()

    # FSDP wrapping policies and device maps find blocks by class name, so the name stays.
    return type(
        base_class.__name__, (base_class,), {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__}
    )


def _empty_gated_block(base_class: type) -> nn.Module:
    """Pickled models refer to this function by name, since a class made at run time cannot be imported."""
    return object.__new__(_gated_class(base_class))


def has_patched_forward(block: nn.Module) -> bool:
    """Whether another library replaced this block's forward, which would then bypass the gate."""
    patched = vars(block).get("_old_forward", vars(block).get("forward"))
    return patched is not None and getattr(patched, "__func__", None) is not type(block).forward


def install_gate(block: nn.Module, gate: Gate) -> None:
    """Register ``gate`` on a supported block and put it into the block's forward."""
    block.add_module(GATE_NAME, gate.train(block.training))
    base_class: type = type(block)
    block.__class__ = _gated_class(base_class)
    # Accelerate's device hooks keep the stock forward as a bound method, and leave it behind when they are removed.
    if "_old_forward" in vars(block):
        vars(block)["_old_forward"] = type(block).forward.__get__(block)
    else:
        vars(block).pop("forward", None)
