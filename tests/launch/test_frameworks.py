"""Scripts that do not import DeepSeed, under `deepseed run`, against the same scripts with the callback."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from deepseed_callbacks import DeepSeedCallback, load_run
from tests.launch import scripts
from tests.prerequisites import HAS_SAVED_TENSORS
from tests.recipes.jobs import call, free_port
from tests.support import ROOT, VOCABULARY, llama, text

DEEPSEED_RUN = [sys.executable, "-m", "deepseed_callbacks", "run", "--every", "1", "--sinks", "none", "--"]
ONE_PROCESS = ("trainer", "lightning", "pytorch_lightning", "accelerate")
TWO_RANKS = ("accelerate", "deepspeed", "accelerate_with_fsdp", "accelerate_with_deepspeed")
_NOT_REPEATABLE = (
    "time/",
    "phase/",
    "host/",
    "monitor/",
    "gpu/",
    "_per_s",
    "eta_s",
    "mfu",
    "runtime",
    "_time",
    "_second",
)


def assert_same_values(attached, explicit):
    """Everything is recorded for the same steps, and all but times and the machine's readings are equal."""
    repeatable = [key for key in explicit.scalars if not any(part in key for part in _NOT_REPEATABLE)]
    assert {"train/loss", "train/lr", "train/grad_norm", "progress/tokens"} <= set(repeatable)
    pd.testing.assert_frame_equal(attached.scalars[repeatable], explicit.scalars[repeatable], check_exact=True)
    saved = ["activation_bytes"] if HAS_SAVED_TENSORS else []
    for key in ("grad_norm", "weight_norm", "update_ratio", "activation_rms", *saved):
        assert not explicit.layers(key).empty
        pd.testing.assert_frame_equal(attached.layers(key), explicit.layers(key), check_exact=True)
    phases = [f"time/{phase}_ms" for phase in ("step", "data", "forward", "backward", "optimizer")]
    pd.testing.assert_frame_equal(attached.scalars[phases].isna(), explicit.scalars[phases].isna())
    for key in ("forward_ms", "backward_ms"):
        pd.testing.assert_frame_equal(attached.layers(key).isna(), explicit.layers(key).isna())
    assert (attached.meta["state"], attached.meta["framework"]) == ("finished", explicit.meta["framework"])


def assert_same_tensors(path, other):
    assert all(torch.equal(one, two) for one, two in zip(torch.load(path), torch.load(other), strict=True))


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-process")
    names = [name + variant for name in ONE_PROCESS for variant in ("", "+deepseed")]
    call(*DEEPSEED_RUN, sys.executable, scripts.__file__, *names, cwd=folder, PYTHONPATH=str(ROOT))
    return folder


@pytest.mark.parametrize("name", ONE_PROCESS)
def test_a_script_gives_the_callbacks_values_and_one_with_the_callback_is_monitored_once(one_process, name):
    attached, explicit = load_run(one_process / name), load_run(one_process / f"{name}+deepseed")  # one run in each
    assert attached.scalars["train/loss"].dropna().index.tolist() == [1, 2, 3, 4]
    assert_same_values(attached, explicit)


@pytest.mark.parametrize("name", ONE_PROCESS)
def test_weights_and_random_numbers_are_as_without_deepseed(one_process, name):
    scripts.run(name, Path("alone"))
    assert_same_tensors(one_process / name / "weights-0.pt", "alone/weights-0.pt")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-ranks")
    names = [name + variant for name in TWO_RANKS for variant in ("", "+deepseed", "+off")]
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    call(*DEEPSEED_RUN, *torchrun, scripts.__file__, *names, cwd=folder, PYTHONPATH=str(ROOT))
    return folder


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks_under_torchrun(two_ranks, name):
    attached = load_run(two_ranks / name)
    assert attached.ranks("time/step_ms").dropna().columns.tolist() == [0, 1]
    assert_same_values(attached, load_run(two_ranks / f"{name}+deepseed"))
    for weights in ("weights-0.pt", "weights-1.pt"):
        assert_same_tensors(two_ranks / name / weights, two_ranks / f"{name}+off" / weights)


def test_trls_own_command():
    import datasets
    import safetensors.torch
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="2", eos_token="2").save_pretrained("model")
    llama(attention_dropout=0.1).save_pretrained("model")
    rows = [{"input_ids": example["input_ids"][example["attention_mask"] == 1].tolist()} for example in text()]
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = dict(max_steps=3, per_device_train_batch_size=2, learning_rate=0.01, use_cpu=True, bf16=False)
    settings["report_to"] = "none"  # transformers 4 would open a run in every installed tracker

    flags = [f"--{name}={value}" for name, value in settings.items()]
    sft = ["trl", "sft", "--model_name_or_path=model", "--dataset_name=data", "--output_dir=attached", *flags]
    call(*DEEPSEED_RUN, *sft, PYTHONPATH=str(ROOT), HF_HUB_OFFLINE="1", HF_DATASETS_CACHE="cache")

    explicit = DeepSeedCallback(every=1, sinks=[], strict=True)
    for output, callbacks in (("explicit", [explicit]), ("alone", [])):
        data = datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer("model", trl.SFTConfig(output, **settings), train_dataset=data, callbacks=callbacks)
        trainer.train()
    assert_same_values(load_run("attached"), load_run(explicit.log_dir))
    saved = safetensors.torch.load_file("attached/model.safetensors")
    assert all(torch.equal(saved[name], weight) for name, weight in trainer.model.state_dict().items())
