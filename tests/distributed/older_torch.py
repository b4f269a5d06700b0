"""Lets FSDP2 and pipelines run on CPU ranks under an older torch, where they rely on what only CUDA and NCCL have."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.fsdp  # registers `torch.ops.fsdp`


def _averaging(collective, result_name):
    """NCCL has `ReduceOp.AVG`, and older versions of gloo do not."""

    def call(*args, **kwargs):
        if kwargs.get("op") is not dist.ReduceOp.AVG:
            return collective(*args, **kwargs)
        collective(*args, **kwargs | {"op": dist.ReduceOp.SUM})
        (args[0] if args else kwargs[result_name]).div_(dist.get_world_size(kwargs.get("group")))

    return call


def _as_one_request(send_and_receive):
    """NCCL returns one request for a whole batch and gloo one for each message, of which a pipeline keeps the last."""

    def call(operations):
        requests = send_and_receive(operations)
        return [SimpleNamespace(wait=lambda: [request.wait() for request in requests])]

    return call


class _CopyIntoData:
    """CUDA's kernel for this copy does not count as a change to weights that autograd saved. Nor does one to `data`."""

    def __init__(self, copy):
        self._copy = copy

    def __call__(self, *args, dim, out):
        return self._copy(*args, dim=dim, out=[each.data for each in out])

    def __getattr__(self, name):  # importing the compiler looks at every operator's overloads
        return getattr(self._copy, name)


def adapt_to_cpu_ranks():
    if torch.__version__ >= "2.13":
        return
    dist.batch_isend_irecv = _as_one_request(dist.batch_isend_irecv)
    torch.cpu.Stream.record_event = lambda self: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda self, event: None
    dist.reduce_scatter_tensor = _averaging(dist.reduce_scatter_tensor, "output")
    dist.all_reduce = _averaging(dist.all_reduce, "tensor")
    torch.ops.fsdp.split_with_sizes_copy = _CopyIntoData(torch.ops.fsdp.split_with_sizes_copy)
