"""Small jobs whose run logs are the same on every run: they use a fixed `every` and a clock that the job moves.

After a deliberate change to what is recorded, write the logs again with `python -m tests.golden.jobs [NAME ...]`.
"""

import contextlib
import json
import math
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from deepseed_callbacks import GatedSelfAttention, watch
from deepseed_callbacks.frameworks.adapter import Adapter
from deepseed_callbacks.torch_utils.devices import Machine
from tests.simulated_gpu import SimulatedMachine
from tests.support import VOCABULARY, Block, FakeClock, collate, llama, text

LOGS = Path(__file__).parent / "logs"
OPTIONS = {"strict": True, "sinks": [], "log_dir": "run"}
JOBS = {}

_DEPENDS_ON_THE_MACHINE = ("host/", "gpu/", "monitor/overhead")
_STABLE_METADATA = ("framework", "state", "first_step", "total_steps", "model", "layers", "estimated", "setup")


def job(train):
    JOBS[train.__name__] = train
    return train


class LanguageModel(nn.Module):
    """Three gated blocks. Block ``i`` takes ``i + 1`` ms in forward and twice as long in backward."""

    def __init__(self, sleep, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(Block(sleep, 0.001 * (i + 1), 0.002 * (i + 1)), GatedSelfAttention(8, 2)) for i in range(3)
        )
        self.head = nn.Linear(8, VOCABULARY)
        self.reentrant = reentrant

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return {"loss": nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())}


def timed_optimizer(model, sleep):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer.register_step_post_hook(lambda *_: sleep(0.003))
    return optimizer


def train_loop(model, sleep, steps, every, accumulation=1, scaler=None, loss_factor=lambda step: 1.0):
    optimizer = timed_optimizer(model, sleep)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with watch(model, optimizer, scaler=scaler, every=every, total_steps=steps, **OPTIONS) as monitor:
        for step in range(1, steps + 1):
            model.step = step
            for micro in range(1, accumulation + 1):
                sleep(0.002)
                loss = model(**collate(text(2, seed=10 * step + micro)))["loss"]
                scaler.scale(loss * loss_factor(step) / accumulation).backward()
                if micro == accumulation:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    sleep(0.001)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                    schedule.step()
                monitor.step(loss)
            if step % 4 == 0:
                with torch.no_grad():
                    loss = model.eval()(**collate(text(2)))["loss"]
                model.train()
                monitor.log({"eval/loss": loss})
                monitor.epoch_end()


@job
def loop(sleep):
    train_loop(LanguageModel(sleep), sleep, steps=9, every=3, accumulation=2)


@job
def loop_on_a_gpu(sleep):
    train_loop(llama(), sleep, steps=5, every=2, accumulation=2)


@job
def every_step_deep(sleep):
    train_loop(llama(num_hidden_layers=4), lambda seconds: sleep(seconds / 100), steps=6, every=1)


@job
def reentrant_checkpointing(sleep):
    train_loop(LanguageModel(sleep, reentrant=True), sleep, steps=3, every=2)


@job
def checkpointing(sleep):
    train_loop(LanguageModel(sleep, reentrant=False), sleep, steps=3, every=2)


@job
def loss_scaler(sleep):
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)
    overflow = lambda step: math.inf if step in (3, 4) else 1.0  # noqa: E731
    train_loop(LanguageModel(sleep), sleep, steps=7, every=3, scaler=scaler, loss_factor=overflow)


def _train_with_fault(sleep, change, steps, first_step):
    model = LanguageModel(sleep)
    model.blocks[1][0].register_forward_hook(lambda _, args, out: change(out) if model.step >= first_step else None)
    train_loop(model, sleep, steps=steps, every=10)


@job
def nan_in_forward(sleep):
    _train_with_fault(sleep, lambda output: output * math.nan, steps=6, first_step=5)


@job
def nan_in_backward(sleep):
    _train_with_fault(sleep, lambda output: output + (output * 0).sqrt(), steps=6, first_step=5)


@job
def detached_layer(sleep):
    _train_with_fault(sleep, torch.Tensor.detach, steps=7, first_step=1)


@job
def trainer(sleep):
    from transformers import Trainer, TrainingArguments

    from deepseed_callbacks import DeepSeedCallback

    model = LanguageModel(sleep)
    arguments = TrainingArguments(
        "out", max_steps=6, per_device_train_batch_size=2, gradient_accumulation_steps=2, eval_strategy="steps",
        eval_steps=4, save_strategy="no", use_cpu=True, disable_tqdm=True, report_to="none",
    )  # fmt: skip
    Trainer(
        model,
        arguments,
        train_dataset=text(),
        eval_dataset=text(4),
        optimizers=(timed_optimizer(model, sleep), None),
        callbacks=[DeepSeedCallback(every=4, **OPTIONS)],
    ).train()


@job
def lightning(sleep):
    import lightning

    from deepseed_callbacks import DeepSeedLightningCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = LanguageModel(sleep)

        def training_step(self, batch, index):
            return self.model(**batch)["loss"]

        def validation_step(self, batch, index):
            self.log("val_loss", self.model(**batch)["loss"])

        def configure_optimizers(self):
            return timed_optimizer(self, sleep)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    callbacks = [DeepSeedLightningCallback(every=4, **OPTIONS)]
    lightning.Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.5, callbacks=callbacks, **quiet
    ).fit(Module(), DataLoader(text(12), 2), DataLoader(text(2), 2))


def _without_machine_values(values):
    timed_by_trainer = ("eval/runtime", "eval/samples_per_second", "eval/steps_per_second")
    return {
        key: value for key, value in values.items() if not key.startswith(_DEPENDS_ON_THE_MACHINE + timed_by_trainer)
    }


def record(name):
    """Run a job in the current folder, and return its log: the metadata first, then one entry for each record."""
    machine = SimulatedMachine() if name.endswith("gpu") else Machine(FakeClock())
    clocks = [machine.clock]
    if isinstance(machine, SimulatedMachine):
        machine.cuda.keeps_up = True
        clocks.append(machine.cuda.stream_clock)
    with mock.patch.object(Adapter, "make_machine", staticmethod(lambda: machine)):
        JOBS[name](lambda seconds: [clock.sleep(seconds) for clock in clocks] and None)
    metadata, records = {}, []
    for segment in sorted(Path("run").glob("deepseed-*.jsonl")):
        for entry in map(json.loads, segment.read_text().splitlines()):
            metadata |= entry.get("meta", {})
            if "step" in entry:
                del entry["time"]
                records.append(entry | {"scalars": _without_machine_values(entry.get("scalars", {}))})
    stable = {key: metadata.get(key) for key in _STABLE_METADATA}
    return [stable | {"unavailable": sorted(_without_machine_values(metadata["unavailable"]))}, *records]


if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            lines = [json.dumps(entry, sort_keys=True) + "\n" for entry in record(name)]
        (LOGS / f"{name}.jsonl").write_text("".join(lines))
