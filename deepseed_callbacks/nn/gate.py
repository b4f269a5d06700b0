"""The gate itself, shared by ``GatedSelfAttention`` and ``add_attention_gates``."""

import torch
from torch import Tensor, nn

GATE_NAME = "deepseed_gate"  # the attribute that holds a gate; part of the state-dict keys of saved checkpoints


class Gate(nn.Module):
    """``g = sigmoid(W_g · a)``: one value per position, from one bias-free vector that starts at zero.

    The forward returns ``g``, of shape (batch, sequence, 1), and leaves the blend to the caller, so a forward hook
    sees the gate values. It is not an ``nn.Linear``, so quantizers, LoRA and weight initialisers skip it.
    """

    def __init__(self, hidden_size: int, device: torch.device | None = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, hidden_size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, attended: Tensor) -> Tensor:
        return torch.sigmoid(nn.functional.linear(attended, self.weight.to(attended.dtype)))

    def extra_repr(self) -> str:
        return f"hidden_size={self.weight.shape[-1]}"
