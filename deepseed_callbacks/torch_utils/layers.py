"""Divides a model into the layers that metrics are reported for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from ..core.rank_metrics import NO_LAYER
from ..core.suggest import suggest
from .compat import FLAT_PARAMETER
from .wrappers import children, descendants, is_a, unwrap_model

_BLOCK_LIST_NAMES = ("layers", "blocks", "resnets")  # the attributes under which a stage keeps its blocks


@dataclass(frozen=True, eq=False)
class Layer:
    """A module, or a parameter outside every such module, that metrics are reported for."""

    name: str
    module: nn.Module | None  # None for a parameter that stands alone, such as a position embedding
    compiled: bool = False  # inside a compiled region, where hooks must not go


class LayerMap:
    """A model's layers in model order, and the layer that each parameter belongs to.

    The layers are the modules that match ``patterns``, or else are found from the model's structure. Names leave out
    the prefixes that wrappers add. ``modules`` maps every module's name to the module and whether it is compiled.
    """

    def __init__(self, model: nn.Module, patterns: Sequence[str] | None = None) -> None:
        self.model = model
        self.modules = {name: (module, compiled) for name, module, compiled in descendants(model)}
        found = _find_layers("", model) if patterns is None else _expand_containers(self.match(patterns, "layers"))
        self.layers: list[Layer] = []
        self._owners: dict[int, str] = {}
        self._parameters: list[nn.Parameter] = []  # keeps the ids in _owners from being reused
        seen: set[int] = set()
        for name, part in found:
            if id(part) in seen or id(part) in self._owners:
                continue
            seen.add(id(part))
            if isinstance(part, nn.Module):
                layer, parameters = Layer(name or "model", part, self.modules[name][1]), list(part.parameters())
            else:
                layer, parameters = Layer(name, None), [part]
            self.layers.append(layer)
            self._parameters += parameters
            for parameter in parameters:
                self._owners.setdefault(id(parameter), layer.name)
        self.names = [layer.name for layer in self.layers]
        self._name_set = set(self.names)
        self._parameter_names: dict[int, str] = {}
        for name, (module, _) in self.modules.items():
            for own_name, parameter in unwrap_model(module).named_parameters(recurse=False):
                self._parameters.append(parameter)
                self._parameter_names.setdefault(id(parameter), f"{name}.{own_name}" if name else own_name)

    def add_parameter_alias(self, parameter: nn.Parameter, name: str) -> None:
        """Register a parameter that stands in for the model's parameter of this name, as FSDP2's shards do."""
        self._parameters.append(parameter)
        self._parameter_names.setdefault(id(parameter), name)
        self._owners.setdefault(id(parameter), self.holding(name))

    def name_of(self, parameter: object) -> str:
        """The parameter's name, or an empty string if the parameter is not the model's."""
        return self._parameter_names.get(id(parameter), "")

    def owner(self, parameter: object) -> str:
        """The name of the first layer that holds the parameter, or `NO_LAYER`."""
        return self._owners.get(id(parameter), NO_LAYER)

    def holding(self, name: str) -> str:
        """The name of the layer that is, or contains, the module or parameter of this name, or `NO_LAYER`."""
        while name and name not in self._name_set:
            name = name.rpartition(".")[0]
        whole_model = self.layers and self.layers[0].module is self.model
        return name or (self.layers[0].name if whole_model else NO_LAYER)

    def match(self, patterns: Sequence[str], option: str) -> list[tuple[str, nn.Module]]:
        """The modules that match a pattern, without those inside another match.

        Raises `ValueError`, naming ``option``, for a pattern that matches nothing.
        """
        names = [name for name in self.modules if name]
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise ValueError(
                    f"DeepSeed's {option} pattern {pattern!r} matches no module. {suggest(pattern, names)}"
                )
        matched: list[tuple[str, nn.Module]] = []
        for name in names:
            inside_last = bool(matched) and name.startswith(matched[-1][0] + ".")
            if not inside_last and any(fnmatchcase(name, pattern) for pattern in patterns):
                matched.append((name, self.modules[name][0]))
        return matched


def has_forward(module: nn.Module) -> bool:
    """Whether the module can be called, unlike a container such as `nn.ModuleList`."""
    if is_a(module, "ScriptModule"):
        return hasattr(module, "forward")
    return type(unwrap_model(module)).forward is not nn.Module.forward or "forward" in vars(module)


def _expand_containers(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    """Replace each container with its children, since a container is never called."""
    for name, module in modules:
        if has_forward(module) or not children(module):
            yield name, module
        else:
            yield from _expand_containers([(f"{name}.{child_name}", child) for child_name, child in children(module)])


def _is_stack(module: nn.Module) -> bool:
    """Whether the module is a sequence of modules: a `ModuleList`, a `Sequential` or a numbered `ModuleDict`."""
    module = unwrap_model(module)
    if isinstance(module, nn.ModuleDict):
        return len(module) > 0 and all(key.isdigit() for key in module)
    return isinstance(module, nn.ModuleList | nn.Sequential) and not is_a(module, "ParametrizationList")


def _has_parameters(module: nn.Module) -> bool:
    # FSDP1 moves a block's parameters into one flat parameter, and leaves plain tensors in their place.
    return next(module.parameters(), None) is not None or any(
        isinstance(vars(part).get("weight"), Tensor) for part in module.modules()
    )


def _is_stack_of_blocks(module: nn.Module) -> bool:
    """Whether the module is a stack whose members are of one class, and have children themselves."""
    blocks = [unwrap_model(child) for _, child in children(module)]
    return _is_stack(module) and len({type(block) for block in blocks}) == 1 and all(map(children, blocks))


def _is_stage(module: nn.Module) -> bool:
    """Whether a stack's member is itself a stack of blocks or holds one, as in ResNet and Swin."""
    return _is_stack_of_blocks(module) or any(
        name in _BLOCK_LIST_NAMES and _is_stack_of_blocks(child) for name, child in children(module)
    )


def _is_backbone(module: nn.Module, stack: nn.Module) -> bool:
    """Whether a member of an `nn.Sequential` is a whole model, with blocks of its own."""
    same_class = [child for _, child in children(stack) if type(unwrap_model(child)) is type(unwrap_model(module))]
    return (
        isinstance(unwrap_model(stack), nn.Sequential)
        and len(same_class) == 1 < len(children(stack))
        and any(_is_stack_of_blocks(part) and len(children(part)) > 1 for part in module.modules())
    )


def _find_layers(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    """The layers inside a module that is not a layer itself. A model without children is its own only layer."""
    if not name and not children(module):
        yield name, module
        return
    prefix = f"{name}." if name else ""
    for parameter_name, parameter in unwrap_model(module).named_parameters(recurse=False):
        if parameter_name != FLAT_PARAMETER:
            yield prefix + parameter_name, parameter
    in_stack = _is_stack(module)
    for child_name, child in children(module):
        if not _has_parameters(child):
            continue
        if in_stack:
            look_inside = _is_stage(child) or _is_backbone(child, module)
        else:
            look_inside = any(_is_stack(part) and _has_parameters(part) for part in child.modules())
        if look_inside or not has_forward(child):
            yield from _find_layers(prefix + child_name, child)
        else:
            yield prefix + child_name, child
