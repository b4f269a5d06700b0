"""One model and one batch sequence for every set-up, and what a single fp32 process makes of them."""

import hashlib
import math
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support import gradient_norms, norms_by_layer, row

STEPS, ACCUMULATION, MICRO_BATCH, LENGTH, WIDTH, CLIP = 2, 2, 2, 6, 16, 0.05
PER_STEP = 2 * ACCUMULATION * MICRO_BATCH
LAYERS = ["embed", "blocks.0", "blocks.1", "blocks.2", "norm", "head", "unused"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 31), nn.Linear(31, WIDTH)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh())


class Model(nn.Module):
    """It has a tied head, a frozen bias, a parameter of one element, odd sizes, and a layer that is never called."""

    def __init__(self, frozen=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(21, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.norm, self.head, self.unused = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 21, bias=False), nn.Linear(3, 3)
        self.head.weight = self.embed.weight
        self.blocks[1].up.bias.requires_grad_(not frozen)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        return {"loss": nn.functional.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), labels.flatten())}


def adam(model):
    """Two groups. The large epsilon keeps rounding errors in a gradient from growing in the update."""
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [{"params": [p for name, p in trained if name.endswith("bias") == biases]} for biases in (False, True)]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=0.05, eps=1e-2, weight_decay=0)


def examples():
    ids = torch.randint(21, (2, STEPS * PER_STEP, LENGTH), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": inputs, "labels": labels} for inputs, labels in zip(*ids, strict=True)]


def batches(size=MICRO_BATCH):
    return list(torch.utils.data.DataLoader(examples(), size, generator=torch.Generator()))


def my_batches():
    return batches()[dist.get_rank() :: dist.get_world_size()]


@cache
def reference(frozen=True, gradient_factors=(1.0,) * ACCUMULATION):
    """For each step: the loss, and each layer's gradient norm, weight norm and update ratio.

    ``gradient_factors`` has one for each micro-batch, for a framework that does not weigh them as it should.
    """
    model, steps = Model(frozen), {}
    optimizer = adam(model)
    for step, batch in enumerate(batches(PER_STEP), 1):
        loss = model(**batch)["loss"]
        parts = zip(batch["input_ids"].chunk(ACCUMULATION), batch["labels"].chunk(ACCUMULATION), strict=True)
        for factor, part in zip(gradient_factors, parts, strict=True):
            (model(*part)["loss"] * factor / ACCUMULATION).backward()
        gradients = gradient_norms(model, LAYERS)
        before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        weights = norms_by_layer(before.items(), LAYERS)
        changes = norms_by_layer(((name, model.get_parameter(name) - old) for name, old in before.items()), LAYERS)
        ratios = {layer: changes[layer] / weights[layer] for layer in weights}
        steps[step] = {"loss": loss.item(), "grad_norm": gradients, "weight_norm": weights, "update_ratio": ratios}
    return steps


def layer_values(run, metric, step, prefix=""):
    """Sharded optimizers hand an unused parameter a gradient of zeros, where a plain one hands it none."""
    values = {layer.removeprefix(prefix): value for layer, value in row(run, metric, step).items()}
    if metric == "grad_norm":
        assert values.pop("unused", 0) == 0
    return values


def assert_matches_one_process(run, prefix="", **variant):
    assert run.scalars["train/loss"].dropna().index.tolist() == list(range(1, STEPS + 1))
    for step, expected in reference(**variant).items():
        for metric in ("grad_norm", "weight_norm", "update_ratio"):
            assert layer_values(run, metric, step, prefix) == pytest.approx(expected[metric], rel=1e-5), (step, metric)
        total = math.hypot(*expected["grad_norm"].values())
        scalars = run.scalars.loc[step]
        assert scalars[["train/loss", "train/grad_norm"]].tolist() == pytest.approx([expected["loss"], total], rel=1e-5)
        assert scalars["progress/tokens"] == step * PER_STEP * LENGTH
        assert scalars["throughput/samples_per_s"] == pytest.approx(PER_STEP * 1000 / scalars["time/step_ms"])


def _collectives_so_far():
    """From every thread, on every process group."""
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def _digest(model):
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if (local := getattr(parameter, "ds_tensor", None)) is None:
            local = getattr(parameter, "_local_tensor", parameter)
        else:  # without ZeRO-3's padding, which older versions leave uninitialized
            local = local[: max(parameter.ds_numel - dist.get_rank() * len(local), 0)]
        digest.update(local.detach().float().numpy().tobytes())
    return digest.hexdigest()


def with_and_without(train):
    """A case that calls ``train(options)``, which gives the model and any findings: with no options, then with ours."""

    def case(name):
        outcomes = []
        for options in (None, {"log_dir": name, "every": 1, "strict": True, "sinks": []}):
            before = _collectives_so_far()
            model, findings = train(options)
            outcomes.append({"weights": _digest(model), "collectives": _collectives_so_far() - before, **findings})
        return outcomes

    return case


def assert_unchanged(results, case):
    for rank in (0, 1):
        without, watched = results.of(case, rank)
        assert watched == without and watched["collectives"] > 0
