"""Small tensor helpers that never read a value on the host."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import compat

# On a CPU, torch's norm accumulates in a few fp32 sums, and is 0.2% off on 33M elements. So a large tensor is first
# reduced to the norms of its rows, which are exact to 1e-7. These sizes are in elements.
_CPU_ROW = 2048
_CPU_SHORTEST_ROW = 64
_CPU_LARGEST_PRECISE = 8192  # reduced directly; the norm of twice as many equal values is 1e-5 off
_CPU_LARGEST_ROUGH = 1 << 16  # the norm of this many is 6e-5 off if they are equal, and 1e-6 if they are random


def tensors_in(value: Any, depth: int = 4) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in _items(value) if depth else ():
        if isinstance(item, Tensor):
            found.append(item)
        else:
            found += tensors_in(item, depth - 1)
    return found


def first_tensor(value: Any, test: Callable[[Tensor], object] = lambda tensor: True, depth: int = 4) -> Tensor | None:
    """The first of `tensors_in` that passes the test. The rest of the value, which may be long, is not visited."""
    if isinstance(value, Tensor):
        return value if test(value) else None
    for item in _items(value) if depth else ():
        if (found := first_tensor(item, test, depth - 1)) is not None:
            return found
    return None


def _items(value: Any) -> Iterable[Any]:
    """The values in a tuple, list, mapping or dataclass. Any other object has none."""
    if value is None:
        return ()
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, (dict, Mapping)):
        return value.values()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def main_output(output: Any) -> torch.Tensor | None:
    """A module's first floating-point output, detached. None unless that is an ordinary, non-empty dense tensor."""
    tensor = first_tensor(output, Tensor.is_floating_point)
    if tensor is None:
        return None
    plain = tensor.layout == torch.strided and not tensor.is_nested and not hasattr(tensor, "to_local")
    transformed = compat.is_functorch_wrapped(tensor)
    return tensor.detach() if plain and not transformed and tensor.numel() else None


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in memory order, as a view wherever they are dense."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.ravel()


def real_values(tensor: torch.Tensor) -> torch.Tensor:
    """A detached dense real tensor with the same L2 norm."""
    tensor = tensor.detach()
    if tensor.is_sparse:  # coalescing waits for a GPU
        tensor = tensor.coalesce().values() if tensor.is_cpu else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _partial_norms(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Reduce a large CPU tensor to the norms of its rows: a small tensor with the same L2 norm."""
    if _CPU_SHORTEST_ROW <= tensor.shape[-1] <= _CPU_ROW and tensor.is_contiguous():
        rows = vector_norm(tensor, 2, -1, dtype=dtype)
    else:
        values = flat(tensor)
        whole = values.numel() // _CPU_ROW * _CPU_ROW
        rows = vector_norm(values[:whole].view(-1, _CPU_ROW), 2, -1, dtype=dtype)
        if whole < values.numel():
            rows = torch.cat([rows, values[whole:]])
    return rows if rows.numel() <= _CPU_LARGEST_PRECISE else _partial_norms(rows, dtype)


def norms(tensors: Sequence[torch.Tensor], rough: bool = False) -> torch.Tensor:
    """The L2 norm of each tensor, taken in at least fp32 by one fused call. The tensors share a device and a dtype.

    On a CPU at least five digits are right, or four if ``rough``, which takes about half as long.
    """
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    with torch.no_grad():
        if tensors[0].is_cpu:
            limit = _CPU_LARGEST_ROUGH if rough else _CPU_LARGEST_PRECISE
            tensors = [each if each.numel() <= limit else _partial_norms(each, dtype) for each in tensors]
        return torch.stack(list(compat.foreach_norm(list(tensors), 2, dtype=dtype)))


def norm(tensor: torch.Tensor) -> torch.Tensor:
    """The L2 norm of one detached real tensor, as accurate as `norms` with ``rough=True``."""
    dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    if tensor.is_cpu and tensor.numel() > _CPU_LARGEST_ROUGH:
        tensor = _partial_norms(tensor, dtype)
    size: Tensor = vector_norm(tensor, dtype=dtype)
    return size


def storages(tensors: Sequence[torch.Tensor]) -> set[torch.UntypedStorage]:
    """The distinct storages behind the tensors. Holding the result keeps their memory allocated."""
    return {part.untyped_storage() for tensor in tensors for part in _dense_parts(tensor)}


def size_of(storage_set: Iterable[torch.UntypedStorage]) -> int:
    """The total bytes of the storages."""
    return sum(storage.nbytes() for storage in storage_set)


def _dense_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The plain strided tensors that hold the data of a wrapper or sparse tensor, or else the tensor itself."""
    if hasattr(tensor, "__tensor_flatten__"):  # a wrapper such as DTensor, or a quantized weight
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.is_sparse:
        parts = compat.sparse_parts(tensor)
    elif tensor.layout == torch.strided:
        yield tensor
        return
    else:
        parts = [tensor.values()]
    for part in parts:
        if isinstance(part, torch.Tensor):
            yield from _dense_parts(part)
