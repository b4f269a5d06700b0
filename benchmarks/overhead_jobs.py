"""The training loops that `overhead.py` times, each with no monitor of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass
class Job:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], torch.Tensor]
    blocks: list[nn.Module]
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)  # for a Trainer, which calls the model itself

    def step(self) -> torch.Tensor:
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def share(self, other: Job) -> None:
        """Train the other job's very tensors. Where a copy's lie in memory changes its speed by about 1%."""
        for own, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
            own.data, self.optimizer.state[own] = theirs.data, other.optimizer.state[theirs]


def llama(device: str, layers: int = 12, width: int = 128, batch: tuple[int, int] = (2, 64)) -> Job:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(hidden_size=width, intermediate_size=width * 43 // 16, num_attention_heads=max(width // 64, 4))
    config = LlamaConfig(vocab_size=1000, num_hidden_layers=layers, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).to(device).train()
    ids = torch.randint(1000, batch, device=device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)  # so slow that every step does the same work
    return Job(model, optimizer, lambda: model(**inputs).loss, list(model.model.layers), inputs)


def perceptron(device: str, layers: int = 4, width: int = 256, rows: int = 128) -> Job:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers))).to(device)
    x, y = torch.randn(2, rows, width, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    return Job(model, optimizer, lambda: nn.functional.mse_loss(model(x), y), list(model))


def hollow(device: str, layers: int) -> Job:
    """Does almost nothing, so that what a monitor adds stands out."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(layers))).to(device)
    for layer in model:
        nn.init.eye_(layer.weight)
    x = torch.ones(1, 2, device=device)
    return Job(model, torch.optim.SGD(model.parameters(), lr=0.0), lambda: model(x).sum(), list(model))
