"""Inserts a gate at the end of the attention sub-layer of a ``transformers`` block, reusing the block's own forward.

The gate needs the block's input and the sub-layer's output, and no single child module sees both. Hooks would have to
pass a tensor through shared state, which is not thread-safe and which ``torch.compile`` rejects inside activation
checkpointing. Patching the ``forward`` attribute would bind DataParallel replicas to the original block.

So the block's class is replaced with a subclass, which calls the original forward with a proxy as ``self``. The proxy
lasts for one call. No forward is reimplemented, and no state is kept between calls.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn

from .gate import GATE_NAME, Gate
from .layouts import Layout, layout_of


class _GatedChild:
    """Wraps the last child module of the attention sub-layer, and gates that module's output."""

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
    """Replaces ``self`` in a block's original forward for one call.

    One child module is replaced with a `_GatedChild`. All other attributes come from the real block.
    """

    # The real block has already applied activation checkpointing to this call. transformers reads these two attributes
    # to decide whether to checkpoint, so they are overridden to prevent it from doing so twice.
    forward = None
    gradient_checkpointing = False

    def __init__(self, block: nn.Module, layout: Layout, x: Tensor) -> None:
        self._block = block
        setattr(self, layout.last_child, _GatedChild(block, layout, x))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)


@cache
def _gated_class(base_class: type[nn.Module]) -> type[nn.Module]:
    """Create the gated subclass of a supported block class."""
    layout = layout_of(base_class)

    def forward(self: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert layout is not None
        return base_class.forward(_BlockProxy(self, layout, hidden_states), hidden_states, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _empty_gated_block, (base_class,), self.__getstate__()

    # FSDP wrapping policies and device maps find blocks by class name, so the subclass has the same name.
    return type(
        base_class.__name__, (base_class,), {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__}
    )


def _empty_gated_block(base_class: type) -> nn.Module:
    """Create an uninitialised gated block during unpickling.

    A class created at run time cannot be imported, so pickles refer to this function instead. Do not rename or move it.
    """
    return object.__new__(_gated_class(base_class))


def has_patched_forward(block: nn.Module) -> bool:
    """Whether another library replaced this block's forward, which would then bypass the gate."""
    patched = vars(block).get("_old_forward", vars(block).get("forward"))
    return patched is not None and getattr(patched, "__func__", None) is not type(block).forward


def install_gate(block: nn.Module, gate: Gate) -> None:
    """Register ``gate`` on a supported block, and switch the block to its gated subclass."""
    block.add_module(GATE_NAME, gate.train(block.training))
    base_class: type = type(block)
    block.__class__ = _gated_class(base_class)
    # Accelerate's device hooks store the original forward as a bound method in `_old_forward`, and assign it to
    # `forward` when they are removed. Either attribute would bypass the gate.
    if "_old_forward" in vars(block):
        vars(block)["_old_forward"] = type(block).forward.__get__(block)
    else:
        vars(block).pop("forward", None)
