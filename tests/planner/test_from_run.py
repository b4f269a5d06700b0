import lightning
import peft
import pytest
import torch
import transformers

from deepseed_callbacks import DeepSeedCallback, DeepSeedLightningCallback, load_run, plan, watch
from deepseed_callbacks.cli import main
from deepseed_callbacks.planner import PlanError, config_from_run
from tests.planner.jobs import tiny
from tests.prerequisites import HAS_SAVED_TENSORS
from tests.support import mlp, train_step

OPTIONS = {"log_dir": "run", "sinks": [], "every": 1, "strict": True}


def batch(rows=2, length=64):
    ids = torch.arange(rows * length).reshape(rows, length) % 256
    return {"input_ids": ids, "labels": ids}


def train(model, batches=None, kind=torch.optim.AdamW, autocast=False):
    optimizer = kind([each for each in model.parameters() if each.requires_grad])

    def loss(model, inputs):
        with torch.autocast("cpu", enabled=autocast):
            return model(**inputs).loss

    with watch(model, optimizer, **OPTIONS) as monitor:
        for inputs in batches or [batch()] * 2:
            train_step(model, optimizer, monitor, inputs, loss)
    return load_run("run")


def adapted(kind, targets):
    settings = peft.LoraConfig(r=4, target_modules=targets, lora_dropout=0.1, fan_in_fan_out=kind == "gpt2")
    return peft.get_peft_model(tiny(kind, num_hidden_layers=8), settings)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny, {}),
        (tiny, {"autocast": True}),
        (tiny, {"kind": torch.optim.SGD}),
        (lambda: tiny("gpt2"), {"autocast": True}),
        (lambda: tiny("bert"), {}),
        (lambda: adapted("llama", "all-linear"), {}),
        (lambda: adapted("gpt2", ["c_attn", "mlp.c_proj"]), {}),
    ],
)
def test_a_cpu_runs_plan_is_what_the_monitor_measured(make, options):
    run = train(make(), **options)
    result, measured = plan(config_from_run(run.meta)), run.scalars.iloc[-1]
    assert result.step_s is None
    activations = {"activations": 0.05} if HAS_SAVED_TENSORS else {}
    for part, tolerance in {"parameters": 0, "gradients": 0, "optimizer": 0.005, **activations}.items():
        planned = getattr(result.memory, f"{part}_bytes")
        assert planned == pytest.approx(measured[f"memory/{part}_bytes"], rel=tolerance), part


def test_the_largest_micro_batch_is_the_one_that_is_planned():
    run = train(tiny(), [batch(2, 8), batch(2, 40), batch(1, 64)])
    assert config_from_run(run.meta)["data"] == {"gbs": 2, "seqlen": 40, "microbatch_sz": 2}


def test_the_trainers_settings_are_recorded():
    settings = dict(
        per_device_train_batch_size=2, gradient_accumulation_steps=3, gradient_checkpointing=True, bf16=True
    )
    arguments = transformers.TrainingArguments(
        "out", max_steps=1, use_cpu=True, save_strategy="no", report_to="none", **settings
    )
    rows = [{name: ids[0] for name, ids in batch(1, 16).items()}] * 6
    transformers.Trainer(tiny(), arguments, train_dataset=rows, callbacks=[DeepSeedCallback(**OPTIONS)]).train()
    config = config_from_run(load_run("run").meta)
    assert config["data"] == {"gbs": 6, "seqlen": 16, "microbatch_sz": 2}
    assert config["performance"]["activation_checkpointing_type"] == "full"
    precision = plan(config).spec.precision
    assert (precision.compute, precision.params, precision.autocast) == ("bf16", "fp32", True)


@pytest.mark.parametrize("make", [tiny, lambda: adapted("llama", "all-linear")])
def test_a_change_to_a_run_gives_the_same_plan_as_those_settings_typed_by_hand(make):
    config = config_from_run(train(make()).meta, {"hardware.device": "L4", "num_devices": 2, "gbs": 4, "zero_level": 2})
    by_hand = {
        "model": config["model"],
        "data": {"seqlen": 64, "microbatch_sz": 2},
        "hardware": {"device": "L4", "num_devices": 2},
        "precision": "fp32",
        "parallelism": {"zero_level": 2},
    }
    assert plan(config).memory == plan(by_hand).memory and plan(config).memory.at_peak["buffers"] == 4 * 500_000_000


class Shell(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny()

    def training_step(self, inputs):
        return self.model(**inputs).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), momentum=0.9)


def test_lightnings_settings_are_recorded():
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(
        max_steps=1, accelerator="cpu", callbacks=[DeepSeedLightningCallback(**OPTIONS)], **quiet
    )
    trainer.fit(Shell(), torch.utils.data.DataLoader([batch(2, 16)], batch_size=None))
    config = config_from_run(load_run("run").meta)
    assert (config["data"]["seqlen"], config["optimizer"]["optimizer_type"]) == (16, "sgd")


@pytest.mark.parametrize(("name", "device"), [("Tesla T4", "T4"), ("NVIDIA RTX 9999", "other")])
def test_a_gpu_is_found_by_its_drivers_name_and_has_its_own_memory(name, device):
    meta = train(tiny()).meta | {"hardware": {"device": "cuda:0", "name": name, "memory_bytes": 10 * 2**30}}
    result = plan(config_from_run(meta)).to_dict()
    assert [result["config"]["hardware"][key] for key in ("device", "memory_gb")] == [device, 10]
    assert (result["step_s"] is None) == (device == "other")
    assert plan(config_from_run(meta, {"hardware.device": "H100"})).spec.hardware.memory_gb == 80


def test_a_run_that_cannot_be_planned_says_why():
    frozen = tiny()
    frozen.model.layers[0].requires_grad_(False)
    with pytest.raises(PlanError, match="parameters train"):
        config_from_run(train(frozen).meta)
    with pytest.raises(PlanError, match="no figures for the Adagrad optimizer"):
        config_from_run(train(tiny(), kind=torch.optim.Adagrad).meta)
    with pytest.raises(PlanError, match="an adapter on lm_head"):
        config_from_run(train(adapted("llama", ["q_proj", "lm_head"])).meta)
    with pytest.raises(PlanError, match="it has no settings"):
        config_from_run({"state": "running"})


def test_a_model_that_is_not_a_transformer_is_watched_and_not_planned(capsys):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with watch(model, optimizer, **OPTIONS) as monitor:
        train_step(model, optimizer, monitor, torch.ones(2, 8))
    assert main(["plan", "--from-run", "run"]) == 2
    assert "not a Hugging Face transformer" in capsys.readouterr().err


def test_the_command_sets_the_measurements_beside_the_plan_until_a_setting_is_changed(capsys):
    train(tiny())
    assert main(["plan", "--from-run", "run"]) == 0
    shown = capsys.readouterr().out
    assert "measured" in shown and "No step time" in shown and "Measured: a median step" in shown
    assert main(["plan", "--from-run", "run", "--device", "T4", "--seq-len", "2k"]) == 0
    shown = capsys.readouterr().out
    assert "measured" not in shown.lower() and "2,048 tokens" in shown and "MFU" in shown
