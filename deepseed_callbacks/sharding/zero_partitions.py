"""Where each of DeepSpeed's optimizers keeps a rank's master weights and gradients.

Attributes are read with no default, so one that a DeepSpeed version lacks raises, and the metric is left out.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch

AttributesByCategory = dict[str, Sequence[str]]
ParameterParts = Iterator[tuple[torch.Tensor, torch.Tensor]]  # a parameter, and this rank's part of it or its gradient

_OLDER_NAMES = {"grad_partitions_flat_buffers": "grad_partitions_flat_buffer"}  # as in DeepSpeed 0.18


class Partitions:
    """Reads one class of DeepSpeed optimizer. This base class is for ZeRO-0 in fp32: the user's own optimizer."""

    required_attributes: ClassVar[AttributesByCategory] = {}  # memory category → the optimizer's attributes for it
    optional_attributes: ClassVar[AttributesByCategory] = {}  # those that only some settings or versions create

    def __init__(self, optimizer: Any) -> None:
        self.zero = optimizer

    def required(self, name: str) -> Any:
        """One of the `required_attributes`, under its present name or its older one."""
        older = _OLDER_NAMES.get(name, name)
        return getattr(self.zero, older if hasattr(self.zero, older) else name)

    @property
    def ranks(self) -> int:
        """How many ranks the elements are partitioned over."""
        return 1

    def parameters(self) -> Iterable[torch.Tensor]:
        return (each for group in self.zero.param_groups for each in group["params"] if each.requires_grad)

    def weights(self) -> ParameterParts:
        """This rank's part of each trainable parameter, from the master weights if there are any."""
        return ((parameter, parameter) for parameter in self.parameters())

    def gradients(self) -> ParameterParts:
        return ((parameter, parameter.grad) for parameter in self.parameters() if parameter.grad is not None)

    def loss_scale(self) -> float:
        return float(self.zero.loss_scale)

    def buckets(self) -> list[Any]:
        """The buffers that the optimizer currently holds for reducing gradients."""
        return []


def _split_partition(parameters: Iterable[torch.Tensor], partition: torch.Tensor, start: int) -> ParameterParts:
    """Split a flat partition by parameter. It begins at element ``start`` of the parameters' concatenation."""
    offset = -start
    for parameter in parameters:
        begin, offset = max(offset, 0), offset + parameter.numel()
        if begin < min(offset, partition.numel()):
            yield parameter, partition.detach()[begin:offset]


class UnfusedPartitions(Partitions):
    """ZeRO-0 in 16 bits, with an fp32 master weight for each parameter."""

    required_attributes: ClassVar[AttributesByCategory] = {"optimizer": ["fp32_groups"]}

    def parameters(self) -> Iterable[torch.Tensor]:
        return (each for group in self.zero.fp16_groups for each in group if each.requires_grad)

    def weights(self) -> ParameterParts:
        for group, masters in zip(self.zero.fp16_groups, self.zero.fp32_groups, strict=True):
            yield from (pair for pair in zip(group, masters, strict=True) if pair[0].requires_grad)

    def loss_scale(self) -> float:
        return float(getattr(self.zero, "loss_scale_config", self.zero).cur_scale)  # on the optimizer itself in 0.18


class FusedPartitions(UnfusedPartitions):
    """ZeRO-0 in 16 bits, with one flat tensor of fp32 master weights for each parameter group."""

    required_attributes: ClassVar[AttributesByCategory] = {
        "parameters": ["fp16_groups_flat"],
        "optimizer": ["fp32_groups_flat"],
    }

    def weights(self) -> ParameterParts:
        for group, masters in zip(self.zero.fp16_groups, self.zero.fp32_groups_flat, strict=True):
            yield from (pair for pair in _split_partition(group, masters, 0) if pair[0].requires_grad)


class Bf16Partitions(Partitions):
    """bf16 with gradients accumulated in fp32: at ZeRO-1, and in older versions such as 0.16 also at ZeRO-0."""

    required_attributes: ClassVar[AttributesByCategory] = {
        "parameters": ["bf16_groups_flat"],
        "optimizer": ["fp32_groups_flat_partition"],
        "gradients": ["fp32_groups_gradients_flat"],
    }

    @property
    def ranks(self) -> int:
        return int(self.zero.dp_process_group.size())

    def _split_groups(self, partitions: Sequence[torch.Tensor]) -> ParameterParts:
        for group, partition in zip(self.zero.bf16_groups, partitions, strict=True):
            yield from _split_partition(group, partition, self.zero.dp_process_group.rank() * partition.numel())

    def weights(self) -> ParameterParts:
        return self._split_groups(self.zero.fp32_groups_flat_partition)

    def gradients(self) -> ParameterParts:
        return self._split_groups(self.zero.fp32_groups_gradient_flat_partition)


class Stage1And2Partitions(Partitions):
    """ZeRO-1 and ZeRO-2.

    DeepSpeed's public `safe_get_full_grad` is not used: it runs a collective, and under ``round_robin_gradients`` it
    returns other layers' gradients.
    """

    required_attributes: ClassVar[AttributesByCategory] = {
        "parameters": ["bit16_groups_flat"],
        "optimizer": ["single_partition_of_fp32_groups"],
        "gradients": ["averaged_gradients"],
    }
    optional_attributes: ClassVar[AttributesByCategory] = {
        "gradients": ["all_grad_tensors", "grads_in_partition", "accumulated_grads_in_cpu"],
        "staging": [
            "param_buffer_of_bit16_for_cpu_offload_groups",
            "temp_grad_buffer_for_cpu_offload",
            "temp_grad_buffer_for_gpu_offload",
        ],
    }
    _bucket_in_0_16 = "ipg_buffer"

    @property
    def ranks(self) -> int:
        return int(self.zero.real_dp_process_group[0].size())

    def _partition_slices(self, group: int) -> Iterator[tuple[torch.Tensor, slice]]:
        """Each parameter's slice of this rank's flat partition."""
        zero = self.zero
        rank = zero.real_dp_process_group[group].rank()
        for parameter in zero.params_in_partition[group]:
            key = zero.get_param_id(parameter)
            start = int(zero.grad_partition_insertion_offset[group][rank][key])
            remaining = parameter.numel() - int(zero.grad_start_offset[group][rank][key])
            yield parameter, slice(start, min(start + remaining, int(zero.partition_size[group])))

    def weights(self) -> ParameterParts:
        for group, masters in enumerate(self.zero.single_partition_of_fp32_groups):
            yield from ((parameter, masters.detach()[span]) for parameter, span in self._partition_slices(group))

    def gradients(self) -> ParameterParts:
        zero = self.zero
        if zero.cpu_offload:
            # DeepSpeed's step cannot begin until the gradients have reached the host, so this costs no extra time.
            accelerator = sys.modules["deepspeed.accelerator"].get_accelerator()
            getattr(zero, "_wait_for_offload_copies", accelerator.synchronize)()  # 0.18 has no events for the copies
        for group, masters in enumerate(zero.single_partition_of_fp32_groups):
            spans = [(parameter, span) for parameter, span in self._partition_slices(group) if span.stop > span.start]
            if zero.cpu_offload:
                yield from ((parameter, masters.grad[span]) for parameter, span in spans)
                continue
            parts = [p for p in zero.averaged_gradients[group] if p.numel() and not getattr(p, "_zero_padding", False)]
            for index, (parameter, span) in enumerate(spans):
                if parts[index].numel() != span.stop - span.start:
                    raise LookupError("DeepSpeed's gradient partitions do not line up with its parameters")
                yield parameter, parts[index]

    def buckets(self) -> list[Any]:
        if hasattr(self.zero, "ipg_buckets"):
            return [bucket.buffer for bucket in self.zero.ipg_buckets.values()]
        return [getattr(self.zero, self._bucket_in_0_16)] if self.zero.contiguous_gradients else []


class Stage3Partitions(Stage1And2Partitions):
    """ZeRO-3.

    DeepSpeed's public `safe_get_local_grad` is not used: it makes an fp32 copy of each shard on the device.
    """

    required_attributes: ClassVar[AttributesByCategory] = {
        "parameters": ["fp16_partitioned_groups_flat"],
        "optimizer": ["fp32_partitioned_groups_flat"],
        "gradients": ["grad_partitions_flat_buffers", "averaged_gradients"],
    }
    optional_attributes: ClassVar[AttributesByCategory] = {}
    _bucket_in_0_16 = "_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer"

    @property
    def ranks(self) -> int:
        return int(self.zero.dp_process_group.size())

    def _shards(self) -> Iterator[tuple[Any, torch.Tensor, slice]]:
        """Each parameter, its sub-group's flat master weights, and the parameter's slice of them without padding."""
        zero = self.zero
        if zero.swap_optimizer:
            raise NotImplementedError("the optimizer's state is on NVMe")
        rank = zero.dp_process_group.rank()
        for parameter in (each for group in zero.fp16_groups for each in group):
            group, start, size = zero.grad_position[zero.get_param_id(parameter)]
            unpadded = min(size, parameter.ds_numel - rank * size)
            if unpadded > 0:
                yield parameter, zero.fp32_partitioned_groups_flat[group], slice(start, start + unpadded)

    def weights(self) -> ParameterParts:
        return ((parameter, masters.detach()[span]) for parameter, masters, span in self._shards())

    def gradients(self) -> ParameterParts:
        on_device = self.zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        for parameter, masters, span in self._shards():
            if self.zero.offload_optimizer:
                yield parameter, masters.grad[span]  # type: ignore[index]
            else:
                yield parameter, on_device[parameter.ds_id].view(-1)[: span.stop - span.start]


PARTITIONS_BY_OPTIMIZER: dict[str, type[Partitions]] = {
    "FP16_UnfusedOptimizer": UnfusedPartitions,
    "FP16_Optimizer": FusedPartitions,
    "BF16_Optimizer": Bf16Partitions,
    "DeepSpeedZeroOptimizer": Stage1And2Partitions,
    "DeepSpeedZeroOptimizer_Stage3": Stage3Partitions,
}
