"""Small models, data and loops that the tests share."""

import math
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import torch
from torch import nn

from deepseed_callbacks import load_run, watch

ROOT = Path(__file__).parent.parent
EXACT = {"every": 1, "strict": True, "sinks": []}
VOCABULARY = 50


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class _Delay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, sleep, forward_s, backward_s):
        ctx.sleep, ctx.backward_s = sleep, backward_s
        sleep(forward_s)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.sleep(ctx.backward_s)
        return gradient, None, None, None


class Block(nn.Module):
    """A residual block that takes a known time."""

    def __init__(self, sleep=lambda seconds: None, forward_s=0.0, backward_s=0.0, width=8):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.delay = (sleep, forward_s, backward_s)

    def forward(self, x):
        return x + _Delay.apply(self.linear(x).tanh(), *self.delay)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))


def llama(seed=0, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, use_cache=False)
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes | changes)).train()


def text(count=16, length=12, seed=1):
    """Examples of unequal length, padded on the right."""
    generator = torch.Generator().manual_seed(seed)
    examples = []
    for _ in range(count):
        ids = torch.randint(3, VOCABULARY, (length,), generator=generator)
        mask = (torch.arange(length) < torch.randint(3, length + 1, (), generator=generator)).long()
        examples.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return examples


def collate(examples):
    return {key: torch.stack([example[key] for example in examples]) for key in examples[0]}


def loss_of(model, batch):
    return model(**batch).loss if isinstance(batch, dict) else model(batch).square().mean()


def train_step(model, optimizer, monitor, batch, compute=loss_of):
    loss = compute(model, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if monitor is not None:
        monitor.step(loss)
    return loss


def watched(model, batches, compute=loss_of, optimizer=None, **options):
    """Train on each batch in turn, with every step deep and every fault raised, and return the run."""
    optimizer = optimizer or torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    with watch(model, optimizer, **EXACT | options) as monitor:
        for batch in batches:
            train_step(model, optimizer, monitor, batch, compute)
    return load_run(monitor.log_dir)


def norms_by_layer(named_tensors, layers):
    """Each layer's L2 norm in float64, by name prefix."""
    squares = {}
    for name, tensor in named_tensors:
        if tensor is not None:
            (layer,) = (layer for layer in layers if f"{name}.".startswith(f"{layer}."))
            squares[layer] = squares.get(layer, 0.0) + tensor.detach().double().square().sum().item()
    return {layer: math.sqrt(total) for layer, total in squares.items()}


def gradient_norms(model, layers):
    return norms_by_layer(((name, p.grad) for name, p in model.named_parameters()), layers)


def row(run, metric, step):
    return run.layers(metric).loc[step].dropna().to_dict()


def assert_same_weights(model, other):
    for (name, weight), other_weight in zip(model.state_dict().items(), other.state_dict().values(), strict=True):
        assert torch.equal(weight, other_weight), name


def script(source):
    """The command that runs Python source with the checkout, and so these helpers, importable."""
    return [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{textwrap.dedent(source)}"]


def run_python(source, timeout=180, **options):
    return subprocess.run(script(source), capture_output=True, text=True, timeout=timeout, check=False, **options)
