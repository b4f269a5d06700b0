import itertools

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from deepseed_callbacks import DeepSeedLightningCallback, load_run
from tests.frameworks.test_lightning import QUIET, language_model
from tests.frameworks.test_trainer import train
from tests.light.support import COUNTED, LIGHT, NEVER_LIGHT, assert_same, found, light_steps
from tests.probes.test_finite import spoil_gradient
from tests.support import Block, assert_same_weights, llama, text

pytestmark = pytest.mark.parametrize("watches", [True, False])


@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_trainer_gives_the_same_numbers(lighten, watches, accumulation):
    lighten(watches)
    arguments = dict(max_steps=12, gradient_accumulation_steps=accumulation, eval_strategy="steps", eval_steps=5)
    (trainer, run), (other, reference) = (train(None, options, **arguments) for options in (LIGHT, NEVER_LIGHT))
    assert_same(run, reference, [*COUNTED, "train/grad_norm", "eval/loss", "progress/fraction"])
    assert run.scalars[["time/step_ms", "time/data_ms"]].notna().all().all() and 12 not in light_steps(run)
    assert_same_weights(trainer.model, other.model)


def test_the_trainers_gradient_norm_gives_a_nan_in_backward_its_step(lighten, watches):
    lighten(watches)
    model, steps = llama(), itertools.count(1)
    model.model.layers[1].mlp.register_forward_hook(
        lambda _, args, out: spoil_gradient(out) if next(steps) == 6 else None
    )
    _, run = train(model, LIGHT, max_steps=8)
    assert found(run) == [("non_finite", 6, None)] and 6 in light_steps(run)


def test_a_checkpoint_saved_in_a_stretch_has_the_tokens_so_far(lighten, watches):
    lighten(watches)
    trainer, run = train(None, LIGHT, max_steps=8, save_strategy="steps", save_steps=6)
    saved = type(trainer.state).load_from_json("out/checkpoint-6/trainer_state.json").stateful_callbacks["deepseed_run"]
    assert (saved["step"], saved["tokens"]) == (6, run.scalars.loc[6, "progress/tokens"]) and 6 in light_steps(run)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_lightning_gives_the_same_numbers(lighten, watches, accumulation):
    def job(options):
        module, callback = language_model(), DeepSeedLightningCallback(**options)
        settings = dict(max_epochs=2 * accumulation, accumulate_grad_batches=accumulation)
        trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback], **QUIET | settings)
        trainer.fit(module, DataLoader(text(14), 2), DataLoader(text(2), 2))
        return load_run(callback.log_dir), module

    lighten(watches)
    (run, module), (reference, other) = job(LIGHT), job(NEVER_LIGHT)
    assert_same(run, reference, [*COUNTED, "eval/loss", "train/epoch"])
    assert run.scalars[["time/step_ms", "time/data_ms"]].notna().all().all()
    assert_same_weights(module, other)


def test_lightnings_validation_is_never_counted_as_a_steps_time(lighten, clock, watches):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.block = Block(clock.sleep, 0.002, 0.005)

        def training_step(self, batch, index):
            return self.block(batch).sum()

        def validation_step(self, batch, index):
            clock.sleep(0.5)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    lighten(watches)
    callback, batches = DeepSeedLightningCallback(**LIGHT), DataLoader(torch.ones(12, 8), 2)
    lightning.Trainer(accelerator="cpu", callbacks=[callback], max_epochs=3, **QUIET).fit(Module(), batches, batches)
    times = load_run(callback.log_dir).scalars["time/step_ms"].dropna()
    assert times.tolist() == pytest.approx([7] * len(times))
    assert set(range(1, 19)) - set(times.index) == (set() if watches else {7, 13})
