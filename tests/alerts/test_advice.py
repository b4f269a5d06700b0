import pytest
import torch

from deepseed_callbacks import load_run, watch
from deepseed_callbacks.alerts.advice import Advisor
from deepseed_callbacks.core.metadata import RunMetadata
from deepseed_callbacks.core.schema import Record
from deepseed_callbacks.core.signals import Signals
from tests.frameworks.test_trainer import make
from tests.frameworks.test_trl import _delay
from tests.prerequisites import IS_TRANSFORMERS_4
from tests.support import Block, llama, text, train_step

GIB = 1 << 30
T4 = {"device": "cuda:0", "name": "Tesla T4", "memory_bytes": 15 * GIB, "world_size": 1}
HALF = {"autocast": "float16", "parameter_dtypes": ["float32"], "micro_batches": 1}


def _advice(scalars=(), phases=(0, 30, 60, 10, 0), replay_ms=None, **meta):
    """The advice by topic, after 20 steps with these data, forward, backward, optimizer and other times."""
    metadata = RunMetadata(**{"framework": "trainer", "hardware": T4, "workload": HALF, "layers": ["a"]} | meta)
    times = {
        f"time/{name}_ms": ms
        for name, ms in zip(("data", "forward", "backward", "optimizer", "other"), phases, strict=True)
    }
    advisor = Advisor(metadata)
    for step in range(1, 21):
        advisor.add(
            Record(step, 0.0, {"time/step_ms": sum(phases), **times, **dict(scalars)}), Signals(replay_ms=replay_ms)
        )
    return {each["topic"]: each for each in metadata.snapshot().get("advice", ())}


def _setup(checkpointing="none", rows=1, accumulation=1, length=256):
    return {
        "model": {"preset": "gpt2"},
        "precision": {"compute": "fp16"},
        "performance": {"activation_checkpointing_type": checkpointing},
        "data": {"gbs": rows * accumulation, "microbatch_sz": rows, "seqlen": length},
    }


def test_nothing_under_a_tenth_is_said_and_at_most_the_best_three():
    assert _advice({"throughput/padding_fraction": 0.11}) == {}
    assert _advice({"throughput/padding_fraction": 0.5})["padding"]["gain"] == 0.45
    found = _advice(
        {"throughput/padding_fraction": 0.3},
        (27, 15, 25, 33, 0),
        workload=HALF | {"autocast": "off"},
        hyperparameters={"optimizer": {"class": "AdamW", "fused": None}},
    )
    assert {topic: each["gain"] for topic, each in found.items()} == {
        "data_wait": 0.25,
        "precision": 0.2,
        "optimizer": 0.198,
    }


@pytest.mark.parametrize(
    ("framework", "card", "change"),
    [
        ("trainer", "Tesla T4", "Set fp16=True"),
        ("lightning", "Tesla T4", 'Set precision="16-mixed"'),
        ("lightning", "NVIDIA L4", 'Set precision="bf16-mixed"'),
        ("loop", "Tesla T4", "with a GradScaler"),
    ],
)
def test_the_precision_is_one_that_the_card_has_in_the_frameworks_own_words(framework, card, change):
    advice = _advice(framework=framework, hardware=T4 | {"name": card}, workload=HALF | {"autocast": "off"})[
        "precision"
    ]
    assert change in advice["hint"] and "save about 45%" in advice["hint"]


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"train_sampling_strategy": "random"}, 'Set train_sampling_strategy="group_by_length"'),
        ({"train_sampling_strategy": "group_by_length"}, "Pad each batch"),
        ({"packing": False, "max_length": 1024}, "Set packing=True"),
        ({"beta": 0.1, "max_length": 1024}, "Batch texts of similar length"),
    ],
)
def test_the_remedy_for_padding_is_one_that_this_trainer_has(settings, change):
    found = _advice({"throughput/padding_fraction": 0.5}, hyperparameters={"trainer": settings})
    assert found["padding"]["hint"].startswith(change)


def test_a_host_bound_job_is_not_told_to_give_the_device_less_work():
    scalars = {"throughput/padding_fraction": 0.5, "gpu/host_bound_fraction": 0.9, "gpu/utilization": 35}
    found = _advice(scalars, workload=HALF | {"autocast": "off"})
    assert {topic: each["gain"] for topic, each in found.items()} == {"host_bound": 0.65}


@pytest.mark.parametrize(("peak_gib", "gains"), [(3, [0.25]), (12, [])])
def test_checkpointing_is_named_only_while_memory_is_to_spare(peak_gib, gains):
    found = _advice(
        {"memory/peak_since_start_bytes": peak_gib * GIB}, replay_ms=25, setup=_setup("full", 8, length=1024)
    )
    assert [each["gain"] for each in found.values()] == gains


def test_the_largest_micro_batch_that_fits_keeps_the_same_update():
    job = dict(setup=_setup(accumulation=12, length=64), workload=HALF | {"micro_batches": 12})
    hint = _advice({"memory/peak_since_start_bytes": 2 * GIB}, **job)["micro_batch"]["hint"]
    assert "by 12, and set gradient_accumulation_steps=1" in hint
    assert _advice({"memory/peak_since_start_bytes": 12.75 * GIB}, **job) == {}


def test_a_trainer_job_gets_its_measured_replay_time_and_padding_in_the_verdict(clock, capsys):
    model = llama()
    for layer in model.model.layers:
        _delay(layer.mlp, clock, 0.1)
    data = text(64, length=40)
    options = {"sinks": ["console"], "strict": True}
    setting = "gradient_checkpointing" if IS_TRANSFORMERS_4 else "activation_checkpointing"
    trainer, callback = make(model, options, data, max_steps=20, **{setting: True})
    trainer.train()
    run = load_run(callback.log_dir)
    advice = {each["topic"]: each for each in run.meta["advice"]}
    assert advice["checkpointing"]["gain"] == 0.5 and f"{setting}=False" in advice["checkpointing"]["hint"]
    assert advice["padding"]["gain"] == pytest.approx(run.scalars["throughput/padding_fraction"].mean(), abs=0.05)
    assert "group_by_length" in advice["padding"]["hint"]
    assert f"Set {setting}=False" in " ".join(capsys.readouterr().err.split())


def test_advice_is_withdrawn_once_it_no_longer_holds(clock):
    def run_with(slow_steps):
        model = torch.nn.Sequential(Block(clock.sleep, 0.02, 0.04))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with watch(model, optimizer, sinks=[], strict=True) as monitor:
            for step in range(260):
                clock.sleep(0.04 * (step < slow_steps))
                train_step(model, optimizer, monitor, torch.randn(4, 8))
        return load_run(monitor.log_dir).meta["advice"]

    assert [(each["topic"], each["gain"]) for each in run_with(260)] == [("data_wait", 0.38)]
    assert run_with(40) == []
