"""On a CPU's light steps, one hook watches two layers."""

import math

import pytest
import torch
from torch import nn

from tests.light.support import LIGHT, found
from tests.probes.test_finite import at_step
from tests.support import collate, llama, text, watched


class Spoilable(nn.Linear):
    """It needs no hook of the test's, so that ours can be counted."""

    def __init__(self):
        super().__init__(8, 8)
        self.spoilt, self.hooks = lambda: False, 0

    def forward(self, x):
        self.hooks = len(self._forward_hooks)
        return super().forward(x) * (math.nan if self.spoilt() else 1)


class Chain(nn.Module):
    def __init__(self, between=lambda x: x, skips=lambda index: False):
        super().__init__()
        self.blocks, self.between, self.skips = nn.ModuleList(Spoilable() for _ in range(5)), between, skips

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = x if self.skips(index) else self.between(block(x))
        return x


@pytest.mark.parametrize("culprit", range(5))
@pytest.mark.parametrize(
    ("between", "hooks"), [(lambda x: x, [0, 1, 0, 1, 1]), (torch.tanh, [1] * 5), (torch.tanh_, [1] * 5)]
)
def test_each_layer_is_named_and_only_those_that_feed_the_next_go_unhooked(lighten, culprit, between, hooks):
    lighten()
    model, (batches, now) = Chain(between), at_step(12, 12)
    model.blocks[culprit].spoilt = now
    assert found(watched(model, batches, **LIGHT)) == [("non_finite", 12, f"blocks.{culprit}")]
    assert [block.hooks for block in model.blocks] == hooks


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("culprit", ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"])
def test_each_layer_of_a_llama_is_named(lighten, culprit, checkpointing):
    lighten()
    model, (batches, now) = llama(), at_step(12, 12, collate(text(2)))
    if checkpointing:
        model.gradient_checkpointing_enable()
    model.get_submodule(culprit).register_forward_hook(lambda _, args, output: output * math.nan if now() else None)
    assert found(watched(model, batches, **LIGHT)) == [("non_finite", 12, culprit)]


def test_an_output_that_was_seen_only_as_the_next_layers_input_is_not_blamed_outright(lighten):
    lighten()
    batches, now = at_step(12, 12)
    (alert,) = watched(Chain(lambda x: x * math.nan if now() else x), batches, **LIGHT).alerts
    assert "in the output of blocks.0, or on its way to blocks.1 (forward)" in alert.message


def test_a_layer_that_is_left_out_moves_no_blame(lighten):
    lighten()
    batches, now = at_step(12, 12)
    model = Chain(skips=lambda index: index == 1 and now())
    model.blocks[0].spoilt = now
    assert found(watched(model, batches, **LIGHT)) == [("non_finite", 12, None)]


def test_a_model_that_is_seen_to_leave_layers_out_keeps_every_hook(lighten):
    lighten()
    batches, now = at_step(2, 12)
    model = Chain(skips=lambda index: index == 1 and now())
    watched(model, batches, **LIGHT)
    assert [block.hooks for block in model.blocks] == [1] * 5


def test_an_input_that_a_layers_own_hook_spoils_is_not_blamed_on_the_layer_before(lighten):
    lighten()
    model, (batches, now) = Chain(), at_step(12, 12)
    model.blocks[1].register_forward_pre_hook(lambda _, args: args[0] * math.nan if now() else None)
    assert found(watched(model, batches, **LIGHT)) == [("non_finite", 12, "blocks.1")]


def test_a_hook_that_the_user_adds_in_a_stretch_is_still_part_of_its_layer(lighten):
    lighten()
    model, (batches, now) = Chain(), at_step(12, 12)

    def adding():
        for step, batch in enumerate(batches, 1):
            if step == 11:
                model.blocks[1].register_forward_hook(lambda _, args, output: output * math.nan if now() else None)
            yield batch

    assert found(watched(model, adding(), **LIGHT)) == [("non_finite", 12, "blocks.1")]
