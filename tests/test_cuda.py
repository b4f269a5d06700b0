"""The same promises on a real GPU. They need transformers and pytest, beside the package."""

import gc
import itertools
import math
import time
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from deepseed_callbacks import add_attention_gates, load_run, watch
from tests.support import EXACT, assert_same_weights, collate, gradient_norms, llama, row, text, train_step, watched

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def heavy():
    """Layers of unequal cost, whose kernels take far longer than their launches."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(2048, width), nn.GELU(), nn.Linear(width, 2048)) for width in (4096, 16384, 8192))
    return nn.Sequential(*blocks).cuda(), torch.randn(4096, 2048, device="cuda", requires_grad=True)


class Text(nn.Module):
    """Takes a padded batch, and unlike a Hugging Face model never reads its mask on the host."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def on_gpu(batch):
    return {key: value.cuda() for key, value in batch.items()}


@contextmanager
def no_synchronizing():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def kernel_ms(work):
    """The time of the kernels that ``work`` launches, as the profiler has it."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    kernels = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return sum(event.time_range.elapsed_us() for event in kernels) / 1000


def test_layer_times_are_within_a_tenth_of_the_profilers():
    model, batch = heavy()
    run = watched(model, [batch] * 12, layers=["0", "1", "2"])
    forward, backward = (run.layers(key).loc[5:].median() for key in ("forward_ms", "backward_ms"))
    for name, block in model.named_children():
        outputs, gradient = [], torch.ones_like(batch)
        expected = kernel_ms(lambda: outputs.extend(block(batch) for _ in range(4))) / 4  # noqa: B023
        assert forward[name] == pytest.approx(expected, rel=0.1)
        inputs = [batch, *block.parameters()]
        expected = kernel_ms(lambda: [torch.autograd.grad(each, inputs, gradient) for each in outputs]) / 4  # noqa: B023
        assert backward[name] == pytest.approx(expected, rel=0.1)


def test_neither_deep_nor_ordinary_steps_synchronize():
    model, batch = Text().cuda(), on_gpu(collate(text(4)))
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cuda", init_scale=64)

    def step(monitor):
        for last in (False, True):
            with torch.autocast("cuda", torch.float16):
                loss = model(**batch)
            scaler.scale(loss).backward()
            if last:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            if monitor:
                monitor.step(loss)

    step(None)
    with watch(model, optimizer, scaler=scaler, **EXACT | {"every": 2}) as monitor, no_synchronizing():
        for _ in range(5):
            step(monitor)
    run = load_run(monitor.log_dir)
    assert run.layers("backward_ms").shape == (3, 4) and (run.layers("backward_ms") > 0).all(axis=None)
    assert run.scalars.loc[5, "progress/tokens"] == 10 * batch["attention_mask"].sum().item()


def test_a_long_run_of_short_steps_does_not_synchronize_and_keeps_each_loss():
    model, batch = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)).cuda(), torch.randn(8, 64, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch(model, optimizer, **EXACT | {"every": "auto"}) as monitor, no_synchronizing():
        losses = [train_step(model, optimizer, monitor, batch).detach() for _ in range(1200)]
    scalars = load_run(monitor.log_dir).scalars
    assert scalars["train/loss"].tolist() == torch.stack(losses).tolist() and (scalars["time/step_ms"] > 0).all()
    assert scalars["time/backward_ms"].loc[1100:].isna().any()


def test_weights_are_bit_identical():
    def train(monitored):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.1), nn.Linear(64, 1)).cuda()
        optimizer, batches = torch.optim.AdamW(model.parameters()), torch.randn(6, 8, 64, device="cuda")
        if monitored:
            watched(model, batches, optimizer=optimizer, every=2)
        for batch in () if monitored else batches:
            train_step(model, optimizer, None, batch)
        return model

    assert_same_weights(train(monitored=True), train(monitored=False))


def test_the_memory_categories_account_for_what_the_allocator_holds():
    model, batch = heavy()
    batch, optimizer = batch.detach(), torch.optim.AdamW(model.parameters())
    model(batch).sum().backward()  # cuBLAS takes its workspaces
    optimizer.zero_grad()
    gc.collect()  # an earlier test's model must not be freed in the middle of this one
    weights = sum(parameter.nbytes for parameter in model.parameters())
    other = torch.cuda.memory_allocated() - weights
    scalars = watched(model, [batch] * 3, optimizer=optimizer).scalars.loc[3]
    state = scalars[["memory/parameters_bytes", "memory/gradients_bytes", "memory/optimizer_bytes"]]
    assert state.tolist() == pytest.approx([weights, weights, 2 * weights], rel=1e-6)
    assert scalars["memory/allocated_bytes"] - other == pytest.approx(state.sum(), rel=0.02)
    before = torch.cuda.memory_allocated()
    output = model(batch)  # it holds the input, which was there before, and not the output
    held = torch.cuda.memory_allocated() - before + batch.nbytes - output.nbytes
    assert scalars["memory/activations_bytes"] == pytest.approx(held, rel=0.02)


def test_nvml_reads_the_card_that_trains():
    model, batch = heavy()
    until = time.monotonic() + 5
    run = watched(model, itertools.takewhile(lambda _: time.monotonic() < until, itertools.repeat(batch)), every=100)
    free, total = torch.cuda.mem_get_info()
    assert run.scalars["gpu/memory_used_bytes"].dropna().iloc[-1] == pytest.approx(total - free, abs=0.05 * total)
    assert 20 < run.scalars["gpu/utilization"].max() <= 100
    assert run.scalars["gpu/temperature_c"].dropna().between(5, 110).all() and run.scalars["gpu/power_w"].max() > 5


def test_a_nan_between_deep_steps_is_traced_to_its_layer():
    model, steps = llama(num_hidden_layers=3).cuda(), itertools.count(1)
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: out * math.nan if next(steps) == 4 else None)
    (alert,) = watched(model, [on_gpu(collate(text(4)))] * 5, every=50).alerts
    assert (alert.kind, alert.step, alert.layer) == ("non_finite", 4, "model.layers.1")


def test_cuda_graphs_are_still_used_and_give_the_same_losses():
    from torch._dynamo.utils import counters

    def train(monitored):
        torch._dynamo.reset()
        counters.clear()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).cuda()
        compiled, optimizer = torch.compile(model, mode="reduce-overhead"), torch.optim.SGD(model.parameters(), lr=0.1)
        monitor = watch(compiled, optimizer, **EXACT | {"every": 2}) if monitored else None
        batches = torch.randn(7, 8, 64, device="cuda")
        losses = [train_step(compiled, optimizer, monitor, batch).item() for batch in batches]
        return losses, (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]), monitor

    (expected, expected_graphs, _), (losses, graphs, monitor) = train(monitored=False), train(monitored=True)
    monitor.close()
    run = load_run(monitor.log_dir)
    assert losses == expected == run.scalars["train/loss"].tolist() and graphs == expected_graphs == (1, 0)
    assert run.layers("grad_norm").index.tolist() == [1, 3, 5, 7]


def test_a_deep_step_adds_few_kernels_and_little_memory():
    """Counted, not timed. `benchmarks/overhead.py --device cuda` times it."""

    def cost(layers, every):
        model = llama(num_hidden_layers=layers, hidden_size=512, intermediate_size=2048).cuda()
        optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), on_gpu(collate(text(2)))
        monitor = every and watch(model, optimizer, **EXACT | {"every": every})
        for _ in range(3):
            train_step(model, optimizer, monitor, batch)
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            train_step(model, optimizer, monitor, batch)
            torch.cuda.synchronize()
        if monitor:
            monitor.close()
        kernels = sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())
        return kernels, torch.cuda.max_memory_allocated() - before

    layers = 24
    (bare, bare_bytes), (ordinary, _), (deep, deep_bytes) = (cost(layers, every) for every in (None, 100, 1))
    assert ordinary - bare <= 3 * layers + 40 and deep - bare <= 10 * layers + 100
    assert deep_bytes - bare_bytes < 64e6


def test_gradients_gates_and_memory_under_fp16_with_a_scaler():
    model = add_attention_gates(llama()).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cuda", init_scale=64)
    with watch(model, optimizer, scaler=scaler, **EXACT) as monitor:
        with torch.autocast("cuda", torch.float16):
            loss = model(**on_gpu(collate(text(4)))).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        monitor.step(loss)
    run = load_run(monitor.log_dir)
    assert row(run, "grad_norm", 1) == pytest.approx(gradient_norms(model, run.meta["layers"]), rel=1e-5)
    assert row(run, "gate_mean", 1) == {"model.layers.0": 0.5, "model.layers.1": 0.5}
    assert run.scalars.loc[1, "memory/parameters_bytes"] == 4 * model.num_parameters()
    assert run.scalars.loc[1, "memory/allocated_bytes"] >= 8 * model.num_parameters()
