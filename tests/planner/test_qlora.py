"""QLoRA, TRL's chunked loss and device maps, against real bitsandbytes, TRL and transformers."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from transformers.quantizers import AutoHfQuantizer

from deepseed_callbacks import DeepSeedCallback, load_run, plan
from deepseed_callbacks.planner import PlanError, config_from_run
from deepseed_callbacks.planner.config import read_spec
from deepseed_callbacks.planner.device_map import auto_device_map
from deepseed_callbacks.planner.presets import PRESETS
from tests.planner.jobs import LLAMA_8B_LAYER, LLAMA_8B_PARAMETERS, LLAMA_8B_TABLE, build, job, memory, planned, tiny
from tests.planner.test_from_run import OPTIONS, train
from tests.prerequisites import HAS_SAVED_TENSORS, IS_TRANSFORMERS_4, needs_a_fused_head, require_model

QLORA = job(device="T4", seqlen=2560, lora={"rank": 16, "quantize": "nf4"}, activation_checkpointing_type="full")
MATRICES = 32 * (LLAMA_8B_LAYER - 2 * 4096)


def quantized(kind, prepare, model_settings, **settings):
    tiny(kind, **{"hidden_size": 128, "num_hidden_layers": 8} | model_settings).save_pretrained("base")
    config = transformers.BitsAndBytesConfig(
        bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16, **settings
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "base", quantization_config=config, dtype=torch.bfloat16, device_map={"": "cpu"}
    )
    if prepare:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])).train()


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize(
    ("kind", "model_settings", "quantize", "double_quant", "upcast"),
    [
        ("llama", {}, "nf4", False, True),  # the defaults
        ("llama", {"tie_word_embeddings": True}, "nf4", True, True),
        ("llama", {}, "nf4", True, False),
        ("qwen2", {}, "nf4", False, True),  # with biases
        ("mixtral", {"num_local_experts": 4}, "nf4", False, False),  # the experts stay in bf16
        ("llama", {}, "int8", False, True),
    ],
)
def test_the_state_is_what_the_monitor_measures_with_bitsandbytes(kind, model_settings, quantize, double_quant, upcast):
    if IS_TRANSFORMERS_4 and kind == "mixtral":
        pytest.skip("The planner leaves experts in bf16, as transformers 5 does. Upgrade transformers.")
    bits = {"load_in_4bit": True} if quantize == "nf4" else {"load_in_8bit": True}
    model = quantized(kind, upcast, model_settings, bnb_4bit_use_double_quant=double_quant, **bits)
    run = train(model, autocast=upcast)
    measured = run.scalars.iloc[-1]
    lora = {"rank": 4, "targets": "q, v", "quantize": quantize}
    lora |= {"double_quant": True} if double_quant else {}
    lora |= {} if upcast else {"upcast": False}
    by_hand = job(hf="base", device="cpu", memory_gb=8, seqlen=64, microbatch_sz=2, lora=lora)
    for result in (plan(by_hand), plan(config_from_run(run.meta))):
        assert result.parameters == run.meta["model"]["parameters"]
        assert result.memory.parameters_bytes == measured["memory/parameters_bytes"]
        assert result.memory.gradients_bytes == measured["memory/gradients_bytes"]
        step_counters = 4 * 8 * 4  # a float for each of a layer's four adapter matrices
        assert result.memory.optimizer_bytes + step_counters == measured["memory/optimizer_bytes"]
        if quantize == "nf4" and kind != "mixtral" and HAS_SAVED_TENSORS:
            assert result.memory.activations_bytes == pytest.approx(measured["memory/activations_bytes"], rel=0.05)


def test_the_usual_recipe_has_fp32_embeddings_and_scales_and_does_not_fit_2560_tokens_on_a_t4():
    result = planned(QLORA)
    adapters = result["trainable_parameters"]
    expected = 4 * (LLAMA_8B_PARAMETERS - MATRICES + adapters) + MATRICES * (0.5 + 4 / 64) + 32 * 7 * 64
    assert result["memory"]["parameters_bytes"] == expected and not result["fits"]
    assert planned(QLORA, **{"lora.upcast": False, "lora.double_quant": True})["fits"]


def test_dequantizing_costs_the_time_to_write_each_matrix_three_times_a_micro_batch():
    plain = job(QLORA, device="A100-SXM-80GB", **{"lora.upcast": False})
    extra = planned(plain)["step_s"] - planned(plain, **{"lora.quantize": "none"})["step_s"]
    assert extra == pytest.approx(3 * MATRICES * (0.5 + 2) / 2039e9, rel=0.01)


def test_a_model_that_was_saved_quantized_is_planned_quantized():
    quantized("llama", False, {}, load_in_4bit=True, bnb_4bit_use_double_quant=True).config.save_pretrained("saved")
    lora = plan(job(hf="saved", lora={"rank": 4})).spec.model.lora
    assert (lora.quantize, lora.double_quant) == ("nf4", True)


def test_a_run_from_before_the_scales_were_recorded_is_still_planned():
    meta = train(quantized("llama", False, {}, load_in_4bit=True)).meta
    before = plan(config_from_run(meta)).memory
    for key in ("upcast", "double_quant"):
        del meta["setup"]["model"]["lora"][key]
    meta["model"]["parameters"] -= 8 * 128 * (2 * 128 + 2 * 64 + 3 * 192) // 2  # it counted pairs of weights
    assert plan(config_from_run(meta)).memory == before


def test_trls_loss_holds_one_tile_of_logits_and_no_fp32_copy_of_them():
    result = memory(QLORA, framework="trl", seqlen=8192, hidden_sz=64, head_dim=2, inter_sz=64, device="L4")
    tile, hidden_gradient = 4096 * 32768 * 2, 8192 * 64 * 4
    assert (result["peak_phase"], result["at_peak"]["working"]) == ("loss", tile + hidden_gradient)
    assert planned(QLORA, framework="trl")["largest"]["seqlen"] > planned(QLORA)["largest"]["seqlen"]


@needs_a_fused_head
def test_an_sft_trainers_run_is_planned_with_its_chunked_loss():
    require_model("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    rows = datasets.Dataset.from_dict({"input_ids": [list(range(64))] * 4})
    settings = trl.SFTConfig("out", max_steps=2, per_device_train_batch_size=2, use_cpu=True, save_strategy="no")
    trainer = trl.SFTTrainer(
        tiny(vocab_size=len(tokenizer)),
        settings,
        train_dataset=rows,
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4),
        callbacks=[DeepSeedCallback(**OPTIONS)],
    )
    trainer.train()
    run = load_run("run")
    result = plan(config_from_run(run.meta))
    assert result.spec.performance.framework == "trl" and result.spec.performance.chunked_loss
    fp32_logits = 2 * 64 * len(tokenizer) * 4
    assert max(result.memory.activations_bytes, run.scalars["memory/activations_bytes"].max()) < fp32_logits / 100


def test_fsdp1_inside_reentrant_checkpointing_is_planned_with_a_gradient_for_each_layers_input():
    config = job(lora={"rank": 16}, num_devices=2, zero_level=3, deepspeed=False, vocab_sz=8, microbatch_sz=4)
    kept, freed = (
        memory(config, activation_checkpointing_type="full", fsdp_keeps_input_grads=flag) for flag in (True, False)
    )
    assert kept["at_peak"]["activations"] == 2 * freed["at_peak"]["activations"] == 2 * 32 * 4 * 4096 * 4096 * 2


@pytest.mark.parametrize(
    ("preset", "quantize", "devices"),
    [("llama3-8b", "nf4", 2), ("llama3-8b", "none", 2), ("llama3-8b", "none", 4), ("llama3.2-3b", "nf4", 2)],
)
def test_a_device_map_is_the_one_that_transformers_computes(preset, quantize, devices, monkeypatch):
    if IS_TRANSFORMERS_4:
        pytest.skip("needs the function with which transformers 5 computes a device map. Upgrade transformers.")
    from transformers.integrations.accelerate import _get_device_map

    spec = read_spec(job(QLORA, preset=preset, num_devices=devices, device_map="auto", **{"lora.quantize": quantize}))
    fields, quantizer = dict(PRESETS[preset]), None
    with torch.device("meta"):
        model = build(fields.pop("model_type"), **fields).half()
        model.tie_weights()
    if quantize == "nf4":
        quantizer = AutoHfQuantizer.from_config(transformers.BitsAndBytesConfig(load_in_4bit=True), pre_quantized=False)
        quantizer.preprocess_model(model, dtype=torch.float16, device_map="auto")
    free = dict.fromkeys(range(devices), plan(QLORA).memory.capacity_bytes) | {"cpu": 2**40}
    monkeypatch.setattr("transformers.integrations.accelerate.get_max_memory", lambda given: dict(given))  # no GPU here
    real = _get_device_map(model, "auto", free, quantizer)
    layers = [real[f"model.layers.{index}"] for index in range(spec.model.n_layers)]
    assert auto_device_map(spec) == (tuple(map(layers.count, range(devices))), real["lm_head"])


def test_a_device_map_splits_the_memory_and_not_the_time():
    one, two = planned(QLORA), planned(QLORA, num_devices=2, device_map="auto")
    assert two["step_s"] == pytest.approx(one["step_s"], rel=0.01) and two["config"]["data"]["gbs"] == 1
    layers, head = auto_device_map(read_spec(two["config"]))
    assert (two["memory"]["stage"], head) == (1, 1) and two["fits"]
    per_layer = (one["memory"]["parameters_bytes"] - 4 * (2 * LLAMA_8B_TABLE + 4096)) / 32
    assert two["memory"]["parameters_bytes"] == layers[1] * per_layer + 4 * (LLAMA_8B_TABLE + 4096)
    with pytest.raises(PlanError, match=r"zero_level is 3, but with device_map auto"):
        planned(QLORA, num_devices=2, device_map="auto", zero_level=3)
