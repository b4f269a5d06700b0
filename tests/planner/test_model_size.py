"""A model's size is the real model's, or the model is refused."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from deepseed_callbacks import plan
from deepseed_callbacks.cli import main
from deepseed_callbacks.planner import PlanError, model_check
from deepseed_callbacks.planner.presets import PRESETS
from tests.planner.jobs import LLAMA_8B_PARAMETERS, build, job, load_benchmark, planned
from tests.prerequisites import IS_TRANSFORMERS_4, require_model

GEMMA_3_4B = {  # as published, with every field that is at its default left out
    "model_type": "gemma3",
    "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240},
}
QWEN3_VL = {
    "model_type": "qwen3_vl",
    "tie_word_embeddings": True,
    "text_config": {"model_type": "qwen3_vl_text", "hidden_size": 2048, "num_hidden_layers": 3},
    "vision_config": {"depth": 2, "out_hidden_size": 2048},
}


def saved(config):
    Path("config.json").write_text(json.dumps(config))
    return job(hf="config.json")


def test_every_causal_model_type_is_within_1_percent_or_refused_with_a_way_out(monkeypatch):
    outcomes = load_benchmark("planner_sizes", monkeypatch).check_all()
    assert [each for each in outcomes if not each.acceptable] == []
    planned_types = {each.model_type for each in outcomes if each.error is not None}
    assert {"llama", "gemma3", "qwen3_moe", "gpt_oss", "olmo3", "cohere", "stablelm", "biogpt"} <= planned_types
    assert not {"nemotron_h", "mamba", "xlstm", "rwkv"} & planned_types


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_has_the_real_models_size(name):
    fields = dict(PRESETS[name])
    with torch.device("meta"):
        real = build(fields.pop("model_type"), **fields).num_parameters()
    assert plan(job(preset=name)).parameters == real


def test_a_published_model_has_the_size_of_its_class():
    require_model(hub_id := "distilbert/distilgpt2")
    config = transformers.AutoConfig.from_pretrained(hub_id)
    with torch.device("meta"):
        real = getattr(transformers, config.architectures[0])(config).num_parameters()
    assert plan(job(hf=hub_id, seqlen=128)).parameters == real


@pytest.mark.parametrize("config", [GEMMA_3_4B, QWEN3_VL])
def test_a_multimodal_model_is_planned_without_its_tower_and_says_so(config, capsys):
    if IS_TRANSFORMERS_4 and config is QWEN3_VL:
        spelled_out = {"rope_scaling": {"rope_type": "default"}, "tie_word_embeddings": True}
        config = config | {"text_config": config["text_config"] | spelled_out}
    result = plan(saved(config))
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained("."))
    language = model.model.language_model.num_parameters()  # the head is tied
    assert result.parameters == pytest.approx(language, rel=1e-5)
    assert main(["plan", "--model", "config.json", "--device", "L4", "--seq-len", "2k"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert f"tower is left out: {model.num_parameters() - language:,} parameters" in shown


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "nemotron_h"}, "state-space layers.*--trace"),
        ({"model_type": "gemma4_text"}, "layers of different sizes.*--trace"),
        ({"model_type": "llama4_text"}, "107,769,861,120 parameters, where.*--trace"),
        (PRESETS["llama3-8b"] | {"model_type": "my_llama"}, "'my_llama', which transformers .* does not know.*by hand"),
        (PRESETS["llama3-8b"] | {"hidden_size": "4096"}, "hidden_size is '4096'.*with no quotes"),
        (
            PRESETS["llama3-8b"] | {"num_attention_heads": 0},
            "num_attention_heads is 0. It must be a whole number from 1",
        ),
        (PRESETS["gpt2"] | {"resid_pdrop": float("nan")}, "resid_pdrop is nan. It must be a number from 0 to 1"),
        (GEMMA_3_4B | {"text_config": {"num_hidden_layers": 10**9}}, r"text_config\.num_hidden_layers.*to 4,096"),
    ],
)
def test_a_refusal_names_the_cause_and_the_way_out(config, message):
    if IS_TRANSFORMERS_4 and config["model_type"] in ("nemotron_h", "gemma4_text"):
        message = "which transformers 4.* does not know.*Upgrade transformers"
    with pytest.raises(PlanError, match=message):
        plan(saved(config))


def test_without_transformers_only_a_complete_config_of_a_known_family_is_planned(monkeypatch):
    monkeypatch.setattr(model_check, "find_spec", lambda name: None)
    assert (
        planned(saved(PRESETS["llama3-8b"] | {"transformers_version": "4.40.0"}))["parameters"] == LLAMA_8B_PARAMETERS
    )
    with pytest.raises(PlanError, match="pip install transformers"):
        plan(saved(GEMMA_3_4B))
