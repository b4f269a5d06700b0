"""The batch behind an alert is saved, and its planted bad rows come out as the worst."""

import fnmatch
import math
import weakref
from pathlib import Path

import accelerate
import datasets
import lightning
import pytest
import torch
import transformers
import trl
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from deepseed_callbacks import DeepSeedCallback, DeepSeedLightningCallback, load_run, watch
from deepseed_callbacks.instrument import kept_batches
from deepseed_callbacks.pipeline.samples import writer
from deepseed_callbacks.runs import samples
from tests.frameworks.test_lightning import QUIET
from tests.frameworks.test_trainer import ARGUMENTS
from tests.frameworks.test_trl import _tokenizer
from tests.prerequisites import needs_saved_tensors, require_model
from tests.support import EXACT, collate, llama, text, watched

DEFAULTS = {"sinks": [], "strict": True}
SPIKE_STEP, BAD_ROWS = 150, {(1, 2), (1, 5)}  # a micro-batch, and a row in it


def _points(rows=8, steps=SPIKE_STEP + 3):
    """Two micro-batches for each step, of two clear classes. The bad rows are far out, with the wrong label."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (2 * steps, rows), generator=generator)
    points = 0.1 * torch.randn(2 * steps, rows, 4, generator=generator) + 2 * labels[..., None] - 1
    for micro_batch, row in BAD_ROWS:
        points[2 * (SPIKE_STEP - 1) + micro_batch, row] *= -30
    return points, labels


def _classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def _in_a_loop(compute):
    model = _classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with watch(model, optimizer, **DEFAULTS) as monitor:
        for index, (points, labels) in enumerate(zip(*_points(), strict=True)):
            loss = compute(model(points), labels)
            (loss / 2).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
            monitor.step(loss)
    return monitor.log_dir


def _under_lightning():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = _classifier()

        def training_step(self, batch, index):
            return functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    callback, data = DeepSeedLightningCallback(**DEFAULTS), [each.flatten(0, 1) for each in _points()]
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=[callback], max_epochs=1, accumulate_grad_batches=2, **QUIET
    )
    trainer.fit(Module(), DataLoader(torch.utils.data.TensorDataset(*data), 8))
    return callback.log_dir


def _under_the_trainer():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = _classifier()

        def forward(self, points, labels):
            return {"loss": functional.cross_entropy(self.net(points), labels)}

    points, labels = (each.flatten(0, 1) for each in _points())
    settings = dict(max_steps=SPIKE_STEP + 3, per_device_train_batch_size=8, gradient_accumulation_steps=2)
    arguments = transformers.TrainingArguments(**ARGUMENTS | settings | {"logging_steps": 1000})
    data = datasets.Dataset.from_dict({"points": points, "labels": labels}).to_iterable_dataset()
    callback = DeepSeedCallback(**DEFAULTS)
    transformers.Trainer(Model(), arguments, train_dataset=data, callbacks=[callback]).train()
    return callback.log_dir


def _one_hot(labels):
    return functional.one_hot(labels, 2).float()


JOBS = {
    "loop": lambda: _in_a_loop(functional.cross_entropy),
    "loop-binary": lambda: _in_a_loop(lambda out, y: functional.binary_cross_entropy_with_logits(out, _one_hot(y))),
    "loop-squared": lambda: _in_a_loop(lambda out, y: (out - _one_hot(y)).square().mean()),
    "lightning": _under_lightning,
    "trainer": _under_the_trainer,
}


@needs_saved_tensors
@pytest.mark.parametrize("job", JOBS)
def test_planted_rows_are_the_worst_late_in_a_run_with_accumulation(job):
    run = load_run(JOBS[job]())
    assert ("loss_spike", SPIKE_STEP) in [(alert.kind, alert.step) for alert in run.alerts]
    table = run.samples(SPIKE_STEP)
    assert list(table) == ["rank", "micro_batch", "row", "tokens", "loss", "text"] and len(table) == 16
    assert set(zip(table["micro_batch"][:2], table["row"][:2], strict=True)) == BAD_ROWS
    assert table["loss"].mean() == pytest.approx(run.scalars.loc[SPIKE_STEP, "train/loss"], rel=1e-4)
    assert samples.saved_steps(run.path) == [1, SPIKE_STEP] and run.samples(SPIKE_STEP - 1).empty
    (path,) = Path().rglob(f"step-{SPIKE_STEP}-rank-0.pt")
    (saved,) = filter(torch.is_floating_point, torch.load(path, weights_only=True)[1].values())
    assert torch.equal(saved, _points()[0][2 * SPIKE_STEP - 1])


def _row_losses(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    losses = functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")
    return (losses.sum(1) / (batch["labels"][:, 1:] != -100).sum(1)).tolist()


@needs_saved_tensors
@pytest.mark.parametrize("length", [12, 200], ids=["kept-whole", "gathered"])
def test_a_language_models_rows_have_their_own_loss_and_tokens(length):
    batch = collate(text(4, length))
    table = watched(llama(), [batch]).samples(1).sort_values("row")
    assert table["loss"].tolist() == pytest.approx(_row_losses(llama(), batch), rel=1e-5)
    assert table["tokens"].tolist() == batch["attention_mask"].sum(1).tolist() and table["text"].isna().all()


@needs_saved_tensors
@pytest.mark.parametrize("packed", [False, True])
def test_sft_rows_have_their_text_with_the_labelled_part_marked(packed):
    examples = [{"prompt": "3 4 5", "completion": " 6 7 2"}, {"prompt": "8 9", "completion": " 30 33 34 35 2"}]
    callback = DeepSeedCallback(**EXACT)
    arguments = trl.SFTConfig(**ARGUMENTS | {"max_steps": 1}, bf16=False, padding_free=packed, max_length=None)
    data = datasets.Dataset.from_list(examples)
    trl.SFTTrainer(llama(), arguments, train_dataset=data, processing_class=_tokenizer(), callbacks=[callback]).train()
    rows = sorted(samples.read(callback.log_dir, 1)[0].rows, key=lambda row: row.tokens)
    expected = [[("3 4 5", False), (" 6 7 2", True)], [("8 9", False), (" 30 33 34 35 2", True)]]
    assert [row.pieces for row in rows] == expected
    mean = (3 * rows[0].loss + 5 * rows[1].loss) / 8
    assert mean == pytest.approx(load_run(callback.log_dir).scalars.loc[1, "train/loss"], rel=1e-4)


@needs_saved_tensors
def test_a_pretrained_model_ranks_a_garbled_row_worst_and_push_to_hub_would_skip_the_samples():
    require_model("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    lines = [
        "The weather is nice today, so we will go for a walk.",
        "<b>zq</b> =vx ÿ jjk 7 wub",
        "It is one of the best.",
    ]
    callback = DeepSeedCallback(**DEFAULTS)
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        transformers.TrainingArguments(**ARGUMENTS | {"max_steps": 1, "per_device_train_batch_size": 3}),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [tokenizer(line) for line in lines],
        callbacks=[callback],
    )
    trainer.train()
    table = load_run(callback.log_dir).samples(1)
    assert table["text"][0] == lines[1] and sorted(table["text"]) == sorted(lines)

    from huggingface_hub.utils import filter_repo_objects

    files = [path.relative_to("out").as_posix() for path in Path("out").rglob("*") if path.is_file()]
    uploaded = list(filter_repo_objects(files, ignore_patterns=["_*", "checkpoint-*"]))
    assert len(fnmatch.filter(files, "*step-1-rank-0.*")) == 2 and fnmatch.filter(uploaded, "*.jsonl")
    assert not fnmatch.filter(uploaded, "*step-1-rank-0.*")
    assert not any(b"wub" in Path("out", name).read_bytes() for name in uploaded)


def test_a_non_finite_input_row_comes_first():
    points, labels = _points()
    points[4, 6, 0] = math.nan
    batches = list(zip(points, labels, strict=True))[:8]
    run = watched(_classifier(), batches, lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]))
    assert run.samples(5)["row"][0] == 6 and samples.saved_steps(run.path) == [1, 5]


@pytest.mark.parametrize(
    "loss",
    [
        lambda out: out.abs().mean(),
        lambda out: (out.sigmoid() - 1).square().mean(),
        lambda out: out.logsumexp(1).mean(),
    ],
)
def test_an_unknown_loss_gives_rows_without_losses_and_a_reason(loss):
    run = watched(_classifier(), [_points()[0][0]], lambda model, batch: loss(model(batch)))
    assert len(run.samples(1)) == 8 and run.samples(1)["loss"].isna().all()
    assert "cross-entropy" in run.meta["unavailable"]["samples.loss"]


class _Returns(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.net, self.finish = _classifier(), finish

    def forward(self, points):
        return self.finish(self.net(points))


def _masked(logits):
    mask = (torch.arange(8) < 4).float()
    return (functional.cross_entropy(logits, torch.arange(8) % 2, reduction="none") * mask).sum() / mask.sum()


@pytest.mark.parametrize(
    ("inside", "outside"),
    [(_masked, torch.clone), (torch.clone, lambda out: functional.mse_loss(out, torch.ones(8, 2), reduction="sum"))],
    ids=["masked", "summed"],
)
def test_a_loss_whose_rows_would_be_misread_gives_none(inside, outside):
    run = watched(_Returns(inside), [_points()[0][0]], lambda model, batch: outside(model(batch)))
    assert len(run.samples(1)) == 8 and run.samples(1)["loss"].isna().all()


def test_a_kept_view_does_not_keep_its_storage_alive():
    whole = torch.zeros(4, 1 << 20)
    storage = weakref.ref(whole.untyped_storage())
    kept = kept_batches.KeptTensor(whole[0])
    del whole
    assert storage() is None and kept.on_host().shape == (1 << 20,)


def test_an_encoder_decoders_target_follows_its_source_and_upload_folder_would_skip_an_accelerators_samples():
    from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

    sizes = dict(vocab_size=50, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
    arguments, callback = transformers.TrainingArguments(**ARGUMENTS | {"max_steps": 1}), DeepSeedCallback(**EXACT)
    data = [{"input_ids": [3, 4], "labels": [5, 6]}]
    transformers.Trainer(
        model, arguments, train_dataset=data, processing_class=_tokenizer(), callbacks=[callback]
    ).train()
    assert samples.read(callback.log_dir, 1)[0].rows[0].pieces == [("3 4", False), ("\n", False), ("5 6", True)]

    run = watched(llama(), [collate(text(2))], accelerator=accelerate.Accelerator(cpu=True, project_dir="project"))
    files = [path.as_posix() for path in Path("project").rglob("step-1-*")]
    assert len(files) == len(run.samples(1)) == 2
    assert not list(filter_repo_objects(files, ignore_patterns=DEFAULT_IGNORE_PATTERNS))


def test_keep_samples_false_keeps_none():
    run = watched(llama(), [collate(text(2))], keep_samples=False)
    assert run.samples(1).empty and not list(Path().rglob("*samples*"))


def test_a_restart_sets_aside_the_samples_of_the_steps_that_it_replaces():
    points = _points()[0][:3].clone()
    points[2, 0, 0] = math.nan
    assert samples.saved_steps(watched(_classifier(), points, log_dir="run").path) == [1, 3]
    assert samples.saved_steps(watched(_classifier(), points[:2], log_dir="run", start_step=1).path) == [1, 2]
    assert len(list(Path("run").rglob("replaced-*/step-3-*"))) == 2


def test_image_batches_stay_within_the_bounds_on_memory_and_disk(monkeypatch):
    monkeypatch.setattr(writer, "_MAX_TENSOR_BYTES", 30 << 20)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    optimizer, alive, most = torch.optim.SGD(model.parameters(), lr=0.0), torch.utils.weak.WeakIdKeyDictionary(), []
    with watch(model, optimizer, **DEFAULTS) as monitor:
        for step in range(1, 41):
            images = torch.full((32, 3, 224, 224), 10.0 ** (step - 28) if step > 30 else 1.0)  # 18 MiB
            alive[images.untyped_storage()] = images.nbytes
            loss = functional.cross_entropy(model(images), torch.arange(32) % 2)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step(loss)
            del images, loss
            most.append(sum(alive.values()))
    assert max(most[:30]) < 20 << 20 < max(most) <= kept_batches._MAX_BYTES
    files = {path.name: path for path in (monitor.log_dir / "_samples").iterdir()}
    assert sum(path.stat().st_size for path in files.values()) < 31 << 20
    assert torch.load(files["step-1-rank-0.pt"], weights_only=True)[0]["input"].shape == (5, 3, 224, 224)
    assert torch.load(files["step-31-rank-0.pt"], weights_only=True)[0]["input"].shape == (32, 3, 224, 224)


def test_a_tensor_that_the_loop_has_overwritten_is_left_out():
    kept = kept_batches.KeptTensor(buffer := torch.zeros(1 << 20))
    assert torch.equal(kept.on_host(), buffer)
    buffer += 1
    assert kept.on_host() is None
