"""A model that this process holds whole, and what every layout answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..torch_utils.layers import LayerMap
from ..torch_utils.patching import MethodPatcher
from ..torch_utils.tensors import GRADIENT, tensors_in
from ..torch_utils.wrappers import is_a, wrapper_chain
from .scaler import Scaler
from .shards import Shard, Shards


def _initialized(parameters: list[Any]) -> list[torch.Tensor]:
    """Without those of lazy modules that have yet to run."""
    return [parameter for parameter in parameters if not nn.parameter.is_lazy(parameter)]


def modules_of_class(model: nn.Module, *class_names: str) -> list[Any]:
    return [module for module in model.modules() if any(is_a(module, name) for name in class_names)]


def _optimizer_state(optimizer: Any) -> list[torch.Tensor]:
    """The tensors in its state, which is usually one flat dict of them for each parameter."""
    state = optimizer.state
    if isinstance(state, dict) and set(map(type, state.values())) <= {dict}:
        values = [value for each in state.values() for value in each.values()]
        if set(map(type, values)) <= {torch.Tensor}:
            return values
    return tensors_in(state)


class Layout:
    """Finds the tensors of a model and its optimizers, which are known by their place in ``optimizers``."""

    holds_whole_tensors = (
        True  # whether this rank's shards are the whole tensors; if not, the ranks' sums of squares add up
    )
    why_unreadable: str | None = None  # why weights and gradients cannot be read
    why_comm_untimed: str | None = "No communication between ranks was found to time."
    batch_replicas = 1  # how many ranks work on the same batch

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Any], layers: LayerMap, scaler: Any = None, world_size: int = 1
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self.layers = layers
        self.world_size = world_size
        self.scaler: Scaler | None = None
        self.use_scaler(scaler)

    def prepare(self) -> None:
        """Look the model over, once."""
        if self.world_size > 1:
            self.why_unreadable = (
                "The model is not under DDP, FSDP or DeepSpeed, so its gradients are not averaged over ranks."
            )

    def hook(self, patcher: MethodPatcher, guarded: Callable[..., None]) -> None:
        """Wrap whatever must be seen as it happens. ``guarded(work)`` runs our code there."""

    def describe(self) -> dict[str, Any] | None:
        """For ``run.meta["sharding"]``."""
        return None

    def mixed_precision(self) -> tuple[torch.dtype | None, torch.dtype | None]:
        """What the layout casts weights to for compute, and sums gradients in, where it chooses those."""
        return None, None

    def bucket_elements(self) -> int | None:
        """The size that the job has set for a bucket of gradients."""
        return None

    @property
    def data_parallel_devices(self) -> int:
        """How many devices `nn.DataParallel` copies the model to."""
        return max(
            [
                1,
                *(
                    len(module.device_ids)
                    for module in wrapper_chain(self.model)
                    if isinstance(module, nn.DataParallel)
                ),
            ]
        )

    def use_scaler(self, scaler: Any) -> None:
        self.scaler = Scaler(scaler) if scaler is not None and scaler.is_enabled() else None

    @property
    def scales_loss(self) -> bool:
        return self.scaler is not None

    def use_optimizers(self, optimizers: Sequence[Any]) -> None:
        """Follow a job that has replaced its optimizers."""
        self.optimizers = optimizers

    def device(self) -> torch.device:
        """Where the model computes: the first accelerator that holds a parameter."""
        devices = (parameter.device for parameter in self.model.parameters())
        return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))

    def parameters(self) -> list[torch.Tensor]:
        return _initialized(list(self.model.parameters()))

    def sizes(self) -> list[tuple[int, bool]]:
        """Each parameter's whole number of elements, and whether it trains."""
        return [(parameter.numel(), parameter.requires_grad) for parameter in self.parameters()]

    def trainable(self, optimizer: int) -> list[torch.Tensor]:
        """The parameters that an optimizer updates. One that two share goes to the first."""
        in_earlier_optimizers = {id(each) for index in range(optimizer) for each in self._optimizer_parameters(index)}
        listed = _initialized(self._optimizer_parameters(optimizer))
        return list(
            {id(each): each for each in listed if each.requires_grad and id(each) not in in_earlier_optimizers}.values()
        )

    def _optimizer_parameters(self, optimizer: int) -> list[torch.Tensor]:
        listed: list[torch.Tensor] = []
        for group in self.optimizers[optimizer].param_groups:
            listed += group["params"]
        return listed

    def shard(self, parameter: torch.Tensor, tensor: torch.Tensor, share: float = 1.0) -> Shard:
        return Shard(self.layers.owner(parameter), tensor, share, self.layers.name_of(parameter))

    def weights(self, optimizer: int) -> Shards:
        parameters = [] if self.why_unreadable else self.trainable(optimizer)
        owners, names = list(map(self.layers.owner, parameters)), list(map(self.layers.name_of, parameters))
        return Shards(owners, parameters, [1.0] * len(parameters), names)

    def gradients(self, optimizer: int) -> Shards:
        weights = self.weights(optimizer)
        gradients = list(map(GRADIENT, weights.tensors))
        shards = Shards(weights.layers, gradients, weights.shares, weights.names)
        return shards.select([gradient is not None for gradient in gradients])

    def learning_rate(self) -> float | torch.Tensor | None:
        rate: float | torch.Tensor | None = self.optimizers[0].param_groups[0].get("lr")
        return rate

    def loss_scale(self) -> float | torch.Tensor | None:
        """What the gradients of the backward that just ended have been multiplied by."""
        return self.scaler.scale() if self.scaler else None

    def scale_divided_by(self) -> float | None:
        """What the update that just ended divided the gradients by, where that need not be `loss_scale`."""
        return None

    def overflows(self) -> Sequence[float | torch.Tensor]:
        """Flags, any of which means that the loss scaler skipped the step that is ending."""
        return self.scaler.overflows() if self.scaler else ()

    def state_tensors(self) -> Iterator[tuple[str, list[torch.Tensor]]]:
        """The tensors of training state, by category. A storage counts for the first that names it."""
        parameters = self.parameters()
        for index in range(len(self.optimizers)):
            parameters += _initialized(self._optimizer_parameters(index))
        parameters = list(dict(zip(map(id, parameters), parameters, strict=True)).values())
        yield "parameters", parameters
        for parameter in parameters:
            if type(parameter) is not nn.Parameter and (quantized := getattr(parameter, "quant_state", None)):
                yield "parameters", tensors_in(vars(quantized))  # bitsandbytes keeps its scales beside the weight
        yield "gradients", [gradient for gradient in map(GRADIENT, parameters) if gradient is not None]
        for optimizer in self.optimizers:
            local = optimizer.optim if is_a(optimizer, "ZeroRedundancyOptimizer") else optimizer
            yield "optimizer", _optimizer_state(local)

    def bucket_bytes(self) -> int | None:
        """The most that buffers for reducing gradients have held since this was last asked."""
        return None

    def bucket_flush_methods(self) -> list[tuple[Any, str]]:
        """The objects, and the names of their methods, that reduce a full bucket in the middle of backward."""
        return []

    def reduces_in_backward(self) -> bool:
        """Whether the coming backward ends by waiting for the ranks' gradients."""
        return False

    def collective_methods(self) -> list[tuple[Any, str]]:
        """The objects, and the names of their methods, through which all communication goes."""
        return []
