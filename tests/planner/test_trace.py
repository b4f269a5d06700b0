import json
from pathlib import Path

import pytest
import torch

from deepseed_callbacks.planner import PlanError
from deepseed_callbacks.planner.trace import trace
from tests.planner.jobs import job, memory, tiny
from tests.prerequisites import IS_TRANSFORMERS_4

PURE = {"master_weights": False}
AUTOCAST = {"compute": "fp16"}
FULL = {"activation_checkpointing_type": "full"}


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("llama3-8b", PURE),
        ("llama3-8b", AUTOCAST | {"attention": "eager"}),
        ("llama3-8b", {"lora": {"rank": 16}}),
        (
            "llama3-8b",
            {"lora": {"rank": 16}, "device": "T4", "vocab_sz": 1024, "seqlen": 4096} | FULL,
        ),  # math attention
        ("llama3-8b", {"seqlen": 128, "microbatch_sz": 1}),  # has master weights, and peaks in the optimizer step
        ("gpt2", PURE | {"attention": "eager"}),
        ("gpt2", AUTOCAST),
        ("gpt2", AUTOCAST | FULL | {"seqlen": 64, "microbatch_sz": 1, "fused": False}),
        ("bert-large", PURE),
        ("bert-large", AUTOCAST | FULL | {"gbs": 8}),
        (
            "phi-2",
            AUTOCAST | FULL | {"lora": {"rank": 16, "targets": "q_proj, k_proj, v_proj, dense", "dropout": 0.05}},
        ),
        ("qwen3-30b-a3b", PURE),
    ],
)
def test_the_formulas_agree_with_a_trace_of_the_real_model(preset, changes):
    config = job(**{"preset": preset, "n_layers": 2, "seqlen": 512, "microbatch_sz": 4} | changes)
    if IS_TRANSFORMERS_4 and preset in ("bert-large", "qwen3-30b-a3b"):
        with pytest.raises(PlanError, match=r"Upgrade transformers from 4\.\d+"):
            trace(config)
        return
    traced, planned = trace(config), memory(config)
    for key in ("parameters_bytes", "gradients_bytes", "optimizer_bytes"):
        assert planned[key] == getattr(traced, key)
    assert planned["activations_bytes"] == pytest.approx(traced.activations_bytes, rel=0.05)
    assert planned["peak_bytes"] - planned["at_peak"]["allocator"] == pytest.approx(traced.peak_bytes, rel=0.05)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_trace_holds_what_autograd_saves_of_real_tensors(kind):
    model, saved = tiny(kind), {}
    model.config.save_pretrained("model")
    ids = torch.zeros(4, 64, dtype=torch.long)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
    for given in (ids, *model.parameters()):
        saved.pop(given.untyped_storage().data_ptr(), None)
    config = job(hf="model", device="cpu", memory_gb=8, compute="fp32", seqlen=64, microbatch_sz=4)
    assert trace(config).activations_bytes == sum(saved.values()) + loss.element_size()


def test_a_model_beyond_the_formulas_and_any_machines_memory_can_be_traced():
    sizes = {"d_model": 2**16, "d_ff": 2**20, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    Path("config.json").write_text(json.dumps({"model_type": "t5", "is_encoder_decoder": True, **sizes}))
    assert trace(job(hf="config.json", seqlen=16)).parameters_bytes > 2 * 4 * 2**36


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (job(num_devices=2, zero_level=3), r"parallelism\.zero_level is 3.*Use 0"),
        (job(glu=False), r"model\.glu cannot be changed"),
        (job() | {"model": {"n_layers": 2}}, r"needs model\.preset or model\.hf"),
    ],
)
def test_what_a_trace_cannot_run_is_refused(config, message):
    with pytest.raises(PlanError, match=message):
        trace(config)
