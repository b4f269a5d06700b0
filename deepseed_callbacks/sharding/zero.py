"""The layout of a model inside a DeepSpeed engine."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..torch_utils.patching import MethodPatcher
from ..torch_utils.tensors import size_of, storages, tensors_in
from ..torch_utils.wrappers import is_a
from .layout import Layout
from .quantized import element_count
from .shards import Shards
from .theory import predicted_bytes
from .zero_partitions import PARTITIONS_BY_OPTIMIZER, ParameterParts, Partitions

_COLLECTIVES = (
    *("all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_tensor", "broadcast"),
    *("all_gather", "all_gather_into_tensor", "all_gather_coalesced", "all_to_all", "all_to_all_single"),
)
_BUCKET_FLUSH_METHODS = ("reduce_ipg_grads", "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads")


def update_method(engine: Any) -> str | None:
    """The name of the engine's method that updates the weights from reduced gradients, if this version has one."""
    return "_take_model_step" if hasattr(engine, "_take_model_step") else None


class ZeroLayout(Layout):
    """A DeepSpeed engine at any ZeRO stage. ``model`` is the engine.

    The gradients are complete and reduced only at the moment when the engine begins its optimizer step.
    """

    def prepare(self) -> None:
        engine: Any = self.model
        self.engine, self._zero = engine, engine.optimizer
        known = [kind for name, kind in PARTITIONS_BY_OPTIMIZER.items() if is_a(self._zero, name)]
        self._partitions = (known[0] if known else Partitions)(self._zero)
        self._stage = int(engine.zero_optimization_stage())
        # Older versions partition the master weights in bf16 even at stage 0.
        self.holds_whole_tensors = self._stage == 0 and self._partitions.ranks == 1
        self.batch_replicas = (
            self.world_size // engine.dp_world_size // getattr(engine, "sequence_parallel_size", 1) or 1
        )
        self.why_comm_untimed = "ZeRO-3 gathers parameters asynchronously, out of sight." if self._stage == 3 else None
        self._peak_bucket_bytes = 0
        self._scaler = getattr(engine, "torch_autocast_z0_gradscaler", None)
        self._scaler = self._scaler or getattr(self._zero, "torch_autocast_gradscaler", None)
        self.use_scaler(self._scaler)
        if not update_method(engine) and not getattr(engine, "managed_gradient_accumulation", lambda: True)():
            self.why_unreadable = "This version of DeepSpeed reduces the gradients where they cannot be read."
        elif self._stage and not known:
            self.why_unreadable = f"DeepSpeed's {type(self._zero).__name__} is not known."
        elif engine.mpu is not None or engine.has_moe_layers or engine.pipeline_parallelism:
            self.why_unreadable = "Norms are not read under DeepSpeed's model or expert parallelism."
        elif self._stage and any(getattr(parameter, "use_muon", False) for parameter in engine.parameters()):
            self.why_unreadable = "Under ZeRO, Muon replaces the gradients with its updates before they can be read."

    def device(self) -> torch.device:
        device = torch.device(self.engine.device)
        return torch.device("cpu") if device.type == "cpu" else device

    def _shards(self, read_parts: Callable[[], ParameterParts]) -> Shards:
        if self.why_unreadable:
            return Shards()
        share = 1.0 if self.holds_whole_tensors else self._partitions.ranks / self.world_size
        return Shards.of(self.shard(parameter, part, share) for parameter, part in read_parts())

    def trainable(self, optimizer: int) -> list[torch.Tensor]:
        return [parameter for parameter in self.engine.parameters() if parameter.requires_grad]

    def weights(self, optimizer: int) -> Shards:
        return self._shards(self._partitions.weights)

    def gradients(self, optimizer: int) -> Shards:
        return self._shards(self._partitions.gradients)

    @property
    def scales_loss(self) -> bool:
        return self._engine_scales_loss() or super().scales_loss

    def _engine_scales_loss(self) -> bool:
        return bool(self.engine.fp16_enabled()) and self.scaler is None

    def loss_scale(self) -> float | torch.Tensor | None:
        return self._partitions.loss_scale() if self._engine_scales_loss() else super().loss_scale()

    def scale_divided_by(self) -> float | None:
        # DeepSpeed updates the scale first, so on the step where it doubles the optimizer gets half the gradient.
        return self._partitions.loss_scale() if self._engine_scales_loss() and not self._zero.overflow else None

    def overflows(self) -> Sequence[float | torch.Tensor]:
        return [float(self._zero.overflow)] if self._engine_scales_loss() else super().overflows()

    def total_norm(self) -> Any:
        """The global gradient norm that the engine has computed for clipping, or None."""
        return None if self.why_unreadable or self.scaler else self.engine.get_global_grad_norm()

    def parameter_sizes(self) -> list[tuple[int, bool]]:
        return [(element_count(each), each.requires_grad) for each in self.engine.parameters()]

    def state_tensors(self) -> Iterator[tuple[str, list[torch.Tensor]]]:
        zero, partitions = self._zero, self._partitions
        if self._stage and type(partitions) is Partitions:
            raise NotImplementedError(self.why_unreadable)
        parameters = list(self.engine.parameters())
        by_category: dict[str, list[Any]] = {
            "parameters": [*parameters, *(getattr(each, "ds_tensor", None) for each in parameters)],
            "optimizer": [getattr(zero, "optimizer", zero).state],
            "gradients": [*(each.grad for each in parameters), *(getattr(p, "grad_accum", None) for p in parameters)],
            "staging": [],  # buffers for copies to and from an offloaded optimizer, reported as its state
        }
        by_category["parameters"] += self.quantization_scales()
        for category, names in partitions.required_attributes.items():
            by_category[category] += map(partitions.required, names)
        for category, names in partitions.optional_attributes.items():
            by_category[category] += [getattr(zero, name, None) for name in names]
        masters = [getattr(zero, name) for name in partitions.required_attributes.get("optimizer", ())]
        by_category["gradients"] += [master.grad for master in tensors_in(masters)]
        for category, state in by_category.items():
            yield "optimizer" if category == "staging" else category, tensors_in(state)

    def patch_methods(self, patcher: MethodPatcher, guarded: Callable[..., None]) -> None:
        def release(original: Any, *args: Any) -> Any:
            guarded(self._measure_buckets)
            return original(*args)

        self._can_measure_buckets = self._stage == 3 or hasattr(self._zero, "_release_ipg_buffers")
        if self._stage in (1, 2) and self._can_measure_buckets:  # these stages free their buckets after backward
            patcher.wrap(self._zero, "_release_ipg_buffers", release)

    def _measure_buckets(self) -> None:
        self._peak_bucket_bytes = max(
            self._peak_bucket_bytes, size_of(storages(tensors_in(self._partitions.buckets())))
        )

    def bucket_bytes(self) -> int | None:
        if not self._can_measure_buckets:
            return None
        self._measure_buckets()
        largest, self._peak_bucket_bytes = self._peak_bucket_bytes, 0
        return largest

    def mixed_precision(self) -> tuple[torch.dtype | None, torch.dtype | None]:
        weights, gradients = self.engine.get_data_types()
        return None if weights == torch.float32 else weights, gradients

    def bucket_elements(self) -> int | None:
        return int(self.engine.zero_reduce_bucket_size()) if self._stage else None

    def bucket_flush_methods(self) -> list[tuple[Any, str]]:
        return [(self._zero, name) for name in _BUCKET_FLUSH_METHODS if hasattr(self._zero, name)]

    def collective_methods(self) -> list[tuple[Any, str]]:
        backend = sys.modules["deepspeed.comm.comm"].cdb
        return [(backend, name) for name in _COLLECTIVES if hasattr(backend, name)]

    def describe(self) -> dict[str, Any] | None:
        engine = self.engine
        settings = {"optimizer": engine.zero_offload_optimizer(), "parameters": engine.zero_offload_param()}
        half = bool(engine.fp16_enabled() or engine.bfloat16_enabled())
        inner = getattr(self._zero, "optimizer", self._zero)
        return {
            "kind": "ZeRO",
            "stage": self._stage,
            "offload": [name for name, setting in settings.items() if setting is not None and setting.device != "none"],
            "theory": predicted_bytes(
                self.parameter_sizes(), self._stage, engine.dp_world_size, 2 if half else 4, half, inner
            ),
        }
