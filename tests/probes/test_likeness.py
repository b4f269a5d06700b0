"""Deep steps in a row skip the walk of a graph that is built like the last, and give the same numbers."""

import weakref

import pytest
import torch
from torch import nn

from deepseed_callbacks.probes.graph import Graph
from tests.support import Block, collate, llama, row, text, watched


@pytest.fixture
def walks(monkeypatch):
    """One entry for each graph that is walked."""
    walked, walk = [], Graph._walk.func
    monkeypatch.setattr(Graph._walk, "func", lambda graph: walked.append(1) or walk(graph))
    return walked


def bytes_alone(model, batch):
    return row(watched(model, [batch]), "activation_bytes", 1)


def test_a_repeated_graph_is_walked_now_and_then_and_keeps_its_layer_times(clock, walks):
    model = nn.Sequential(*(Block(clock.sleep, 1e-6, 1e-6 * (1 + index % 3)) for index in range(48)))
    run = watched(model, [torch.ones(2, 8)] * 40)
    assert len(walks) == 3  # the first two, and one to check
    expected = {str(index): 1e-3 * (1 + index % 3) for index in range(48)}
    assert all(row(run, "backward_ms", step) == pytest.approx(expected) for step in range(1, 41))
    assert len(run.layers("activation_bytes").drop_duplicates()) == 1


def test_another_batch_shape_is_measured_anew(clock, walks):
    model, batches = llama(num_hidden_layers=4), [collate(text(2))] * 4 + [collate(text(3))] * 4
    run = watched(model, batches)
    assert len(walks) == 4
    for step in (4, 5, 8):
        assert row(run, "activation_bytes", step) == bytes_alone(model, batches[step - 1])


def test_freezing_a_weight_is_measured_anew(clock):
    model, batch = llama(num_hidden_layers=4), collate(text(2))

    def batches():
        yield from [batch] * 4
        model.model.layers[1].input_layernorm.weight.requires_grad_(False)  # as many nodes, which save less
        yield batch

    run = watched(model, batches())
    assert row(run, "activation_bytes", 4) != row(run, "activation_bytes", 5) == bytes_alone(model, batch)


def test_a_layer_whose_sizes_follow_its_data_is_always_walked(clock, walks):
    class Picky(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.weight[x[0] > 0].tanh().sum()

    model = nn.Sequential(Picky(8, 8), *(Block() for _ in range(48)))
    counts = [1, 2, 2, 2, 2, 5]
    run = watched(model, [(torch.arange(8) < count).float().expand(2, 8).clone() for count in counts])
    assert len(walks) == 6
    assert run.layers("activation_bytes")["0"].diff().tolist()[1:] == [32, 0, 0, 0, 96]


def test_two_forwards_before_one_backward_count_what_they_share_once(clock):
    model, batch = llama(num_hidden_layers=4), collate(text(2))
    run = watched(model, [batch] * 5, lambda model, batch: model(**batch).loss + model(**batch).loss)
    assert run.scalars["memory/activations_bytes"].nunique(dropna=False) == 1


def test_spaced_deep_steps_always_walk(clock, walks):
    watched(llama(num_hidden_layers=4), [collate(text(2))] * 9, every=2)
    assert len(walks) == 5


@pytest.mark.parametrize("every", [1, 3])
def test_what_a_dropped_layer_call_has_saved_is_not_kept(clock, every):
    class Recycles(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.alive = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)), []

        def forward(self, x):
            saved = []
            with self.cell[1].register_forward_hook(
                lambda _, args, out: saved.append(weakref.ref(out.untyped_storage()))
            ):
                for _ in range(60):
                    x = self.cell(x.detach())
            self.alive.append(sum(each() is not None for each in saved))
            return x

    model = Recycles()
    watched(model, [torch.ones(2, 8)] * 6, every=every, layers=["cell"])
    assert model.alive == [1] * 6


def test_spaced_deep_steps_do_not_go_on_describing_their_graphs(clock, monkeypatch):
    outlines, outline = [], Graph.outline
    monkeypatch.setattr(Graph, "outline", lambda graph: outlines.append(1) or outline(graph))
    watched(llama(num_hidden_layers=4), [collate(text(2))] * 9, every=2)
    assert len(outlines) == 1
