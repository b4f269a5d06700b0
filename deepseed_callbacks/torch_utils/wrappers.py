"""Unwraps the modules that frameworks put around a model, without importing those frameworks."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from functools import cache

from torch import nn

from . import compat

# A wrapper's class name → the attribute that holds the module it wraps.
_WRAPPED_ATTRIBUTE = {
    **compat.WRAPPED_CHILD,
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
}


@cache
def _class_names(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__)


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` by name, for classes of libraries that may not be installed."""
    cls: type = type(value)
    return class_name in _class_names(cls)


@cache
def _inner_attributes(cls: type) -> tuple[str, ...]:
    return tuple(attribute for class_name, attribute in _WRAPPED_ATTRIBUTE.items() if class_name in _class_names(cls))


def wrapper_chain(module: nn.Module) -> list[nn.Module]:
    """The module and each module that it wraps in turn, ending with the unwrapped one."""
    cls: type = type(module)
    for attribute in _inner_attributes(cls):
        if (inner := dict(module.named_children()).get(attribute)) is not None:
            return [module, *wrapper_chain(inner)]
    return [module]


def unwrap_model(module: nn.Module) -> nn.Module:
    """The module inside any wrappers, such as DDP, FSDP, DeepSpeed, PEFT and `torch.compile`."""
    return wrapper_chain(module)[-1]


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The unwrapped module's children, then those that its wrappers add, such as PEFT's prompt encoder."""
    wrappers = wrapper_chain(module)
    return [
        (name, child)
        for each in reversed(wrappers)
        for name, child in each.named_children()
        if not any(child is other for other in wrappers)
    ]


def hugging_face_model(model: nn.Module) -> nn.Module:
    """The Hugging Face model that ``model`` is, or that holds all its weights, as in many a LightningModule.

    If there is no such model, the result is a module without a ``config``.
    """
    module = unwrap_model(model)
    if hasattr(module, "config"):
        return module
    with_weights = [child for _, child in children(model) if any(True for _ in child.parameters())]
    only_holds_child = len(with_weights) == 1 and not any(True for _ in module.parameters(recurse=False))
    return hugging_face_model(with_weights[0]) if only_holds_child else module


def compiles_itself(module: nn.Module) -> bool:
    """Whether ``module.compile()`` was called, which puts even its own hooks inside the compiled region."""
    return getattr(module, compat.COMPILED_CALL, None) is not None


def descendants(module: nn.Module, name: str = "", compiled: bool = False) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each module's name without wrapper prefixes, the module, and whether its hooks would be in a compiled region."""
    compiled = compiled or compiles_itself(module) or is_a(module, "ScriptModule")
    yield name, module, compiled
    compiled = compiled or any(is_a(each, "OptimizedModule") or compiles_itself(each) for each in wrapper_chain(module))
    for child_name, child in children(module):
        yield from descendants(child, f"{name}.{child_name}" if name else child_name, compiled)


def find_outermost_wrapper(model: nn.Module) -> nn.Module:
    """The wrapper that the program has put around ``model``, or the model. This scans every live object."""
    wrappers = [found for found in gc.get_objects() if issubclass(type(found), nn.Module) and _wraps(found, model)]
    return max(wrappers, key=lambda wrapper: len(wrapper_chain(wrapper)), default=model)


def _wraps(wrapper: nn.Module, model: nn.Module) -> bool:
    try:
        return any(each is model for each in wrapper_chain(wrapper))
    except AttributeError:  # its constructor has not finished
        return False
