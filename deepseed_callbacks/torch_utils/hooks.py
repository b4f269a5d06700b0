"""Hooks that neither `torch.compile` nor a copy of the model can see."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._C import _is_tracing, is_grad_enabled
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import Variable
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from .tensors import tensors_in

_MOST_EXITS = 16  # a model may also return every hidden state

# True while `torch.compile` takes up each function that is called. Asking is far cheaper than `call_uncompiled`.
compiler_is_active: Callable[[], object] = get_eval_frame_callback


@torch.compiler.disable
def call_uncompiled(work: Callable[..., Any], *args: Any) -> Any:
    """Call ``work`` with the compiler off, so that it does not try to compile our code."""
    return work(*args)


class Hook:
    """Calls ``work`` for its owner alone, and is an empty function to a compiler or tracer.

    `nn.DataParallel` replicas share their original's hooks, and run them on other threads.
    """

    def __init__(self, owner: object, work: Callable[..., object]) -> None:
        self._owner = owner
        self._work = work
        self.fired = False

    def __call__(self, caller: object, *args: Any) -> None:
        if is_compiling() or caller is not self._owner or _is_tracing():
            return
        self.fired |= is_grad_enabled()  # an eager evaluation says nothing of how training runs
        if compiler_is_active():
            call_uncompiled(self._work, *args)
        else:
            self._work(*args)


def output_nodes(output: Any) -> list[Any]:
    """The autograd nodes by which a backward can reach a model's first few outputs."""
    nodes: list[Any] = []
    for tensor in tensors_in(output):
        if (node := tensor.grad_fn) is not None and len(nodes) < _MOST_EXITS:
            nodes.append(node)
            # Changing a view in place sends its gradient straight to its base.
            if (base := tensor._base) is not None and base.grad_fn is not None:
                nodes.append(base.grad_fn)
    return nodes


def at_backward_end(last: Callable[[], None], first: Callable[[], None] | None = None) -> None:
    """Call ``first`` when the running backward's nodes are done, and ``last`` when DDP and FSDP are done too.

    They queue their own last work during the backward, so ``last`` is queued from the queue.
    """
    queue = Variable._execution_engine.queue_callback
    if first is not None:
        queue(first)
    queue(partial(queue, last))


class _Hidden:
    """Stands in for a hook table's ``__reduce_ex__``, so that pickle and deepcopy leave our entries out."""

    def __init__(self, table: OrderedDict[int, Any]) -> None:
        self.table = table
        self.ids: set[int] = set()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        kept = [(key, value) for key, value in self.table.items() if key not in self.ids]
        return OrderedDict, (), None, None, iter(kept)


class HookHandle:
    """A registered module hook, which can be taken out and put back without registering it anew."""

    def __init__(self, handle: RemovableHandle) -> None:
        self._id = handle.id
        tables = (reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref))
        self._entries = [(table, table[self._id]) for table in tables if table is not None and self._id in table]
        self._hidden: list[_Hidden] = [
            vars(table).setdefault("__reduce_ex__", _Hidden(table))
            for table, _ in self._entries
            if isinstance(table, OrderedDict)
        ]
        for hidden in self._hidden:
            hidden.ids.add(self._id)

    def belongs_in(self, table: object) -> bool:
        return self._entries[0][0] is table

    def pause(self) -> None:
        for table, _ in self._entries:
            table.pop(self._id, None)

    def resume(self, first: bool = False) -> None:
        """Put it back, after the module's other hooks or else before them."""
        for table, entry in self._entries:
            table[self._id] = entry
        if first:
            self._entries[0][0].move_to_end(self._id, last=False)

    def remove(self) -> None:
        self.pause()
        for hidden in self._hidden:
            hidden.ids.discard(self._id)
            if not hidden.ids:
                vars(hidden.table).pop("__reduce_ex__", None)


class ForwardHooks:
    """Calls ``before(args, kwargs)`` and ``after(output)`` around a module's calls, while attached.

    ``after`` also runs, with None, when the forward raises.
    """

    def __init__(self, module: nn.Module, before: Callable[[Any, Any], object], after: Callable[[Any], object]) -> None:
        self.module = module
        self._before = Hook(module, before)
        self._after = Hook(module, lambda args, output: after(output))
        self._attachments: list[HookHandle] = []
        self._resting = False

    @property
    def fired(self) -> bool:
        return self._before.fired

    def attach_hooks(self) -> None:
        tables = (self.module._forward_pre_hooks, self.module._forward_hooks)
        if not all(map(HookHandle.belongs_in, self._attachments, tables)):  # the module has been given new ones
            self.detach()
        if not self._attachments:
            before = self.module.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True)
            self._attachments.append(HookHandle(before))
            self._attachments.append(HookHandle(self.module.register_forward_hook(self._after, always_call=True)))
        elif self._resting:
            self._attachments[0].resume(first=True)
            self._attachments[1].resume()
        self._resting = False

    def remove_hooks(self) -> None:
        """Take the hooks out, unless they have never run: then a compiler may have traced them, and would recompile."""
        if self._before.fired:
            self._resting = True
            for attachment in self._attachments:
                attachment.pause()

    def detach(self) -> None:
        while self._attachments:
            self._attachments.pop().remove()


class MethodPatcher:
    """Methods wrapped on single objects, and the way back."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, object]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make ``owner.name(...)`` call ``around(original, ...)``."""
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        wrapper.__wrapped__ = original  # type: ignore[attr-defined]
        self._made.append((owner, name, wrapper, vars(owner).get(name)))
        vars(owner)[name] = wrapper

    def undo(self) -> None:
        while self._made:
            owner, name, wrapper, own = self._made.pop()
            if vars(owner).get(name) is not wrapper:
                continue  # wrapped again since, and that wrapper must stay
            if own is None:
                del vars(owner)[name]
            else:
                vars(owner)[name] = own
