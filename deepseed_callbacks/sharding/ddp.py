"""The layout of a model under DistributedDataParallel."""

from __future__ import annotations

from typing import Any

from .layout import Layout, modules_of_class


class DdpLayout(Layout):
    """Every rank holds the whole model, under `DistributedDataParallel` or the composable ``replicate()``."""

    why_comm_untimed = None

    def prepare(self) -> None:
        self.ddp = modules_of_class(self.model, "DistributedDataParallel")
        if self.ddp:
            self.batch_replicas = self.world_size // self.ddp[0].process_group.size()
        else:
            self.why_comm_untimed = "Communication under replicate() is not timed."

    def describe(self) -> dict[str, Any] | None:
        return {"kind": "DDP", "stage": 0, "offload": []}

    def reduces_in_backward(self) -> bool:
        return any(ddp.require_backward_grad_sync for ddp in self.ddp)

    def bucket_bytes(self) -> int | None:
        if not self.ddp:
            return None
        total = 0
        for ddp in self.ddp:
            if not ddp.gradient_as_bucket_view:  # otherwise the buckets are already counted, as gradients
                data = ddp._get_ddp_logging_data()
                sizes = data.get("rebuilt_bucket_sizes") or data["bucket_sizes"]
                total += sum(int(size) for size in sizes.split(","))
        return total
