"""The attention statistics of `transformers` models, against eager attention's own maps."""

import itertools

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import modeling_flash_attention_utils as flash
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from deepseed_callbacks import DeepSeedCallback, load_run, watch
from tests.prerequisites import IS_TRANSFORMERS_4
from tests.probes.attention.reference import KEYS, assert_matches, build, from_eager, from_maps, hidden_loss, padded
from tests.support import EXACT, VOCABULARY, llama, watched

LENGTHS = [12, 7, 2, 1]


def _flash(q, k, v, causal, softmax_scale, dropout_p=0.0, window_size=(-1, -1), softcap=0.0, s_aux=None):
    """Stands in for `flash_attn_func`, which needs a GPU."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[3] ** -0.5)
    weights = (softcap * (logits / softcap).tanh() if softcap else logits).exp()
    if window_size[0] >= 0:
        weights = weights.triu(-window_size[0]).tril(window_size[1])
    weights = weights.tril() if causal else weights
    total = weights.sum(3, keepdim=True) + (0 if s_aux is None else s_aux.exp()[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", weights / total, v)


def _flash_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, causal, softmax_scale, window_size=(-1, -1), softcap=0.0, s_aux=None, **sizes
):
    """Stands in for `flash_attn_varlen_func`."""
    assert set(sizes) <= {"max_seqlen_q", "max_seqlen_k"}
    settings = (causal, softmax_scale, 0.0, window_size, softcap, s_aux)
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    return torch.cat([_flash(q[None, a:b], k[None, a:b], v[None, a:b], *settings)[0] for a, b in spans])


@pytest.fixture(autouse=True)
def _simulated_flash_kernels(monkeypatch):
    """Only the kernels are replaced. Unpadding, packing and windows go through `transformers`' own code."""
    arguments = flash._lazy_define_process_function(_flash_varlen)
    if IS_TRANSFORMERS_4:
        kernels = (_flash, _flash_varlen, flash._pad_input, flash._unpad_input)
        monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_: (kernels, arguments))
        return
    kernels = (_flash, _flash_varlen, None, flash._pad_input, flash._unpad_input)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_: (kernels, (arguments, None)))
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)  # fp32 is fine


CASES = [
    *itertools.product(["gpt2", "bert", "llama", "mistral"], ["eager", "sdpa", "flash_attention_2"]),
    *itertools.product(["gemma2", "gpt_oss"], ["eager", "flash_attention_2"]),
    ("bloom", "eager"),
]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("family", "implementation"), CASES)
def test_values_equal_those_of_eager_attentions_maps(family, implementation, side):
    if IS_TRANSFORMERS_4 and (family, implementation) == ("gpt2", "flash_attention_2"):
        pytest.skip("needs transformers 5 to run GPT-2's flash attention in fp32. Upgrade transformers.")
    model, batch = build(family, implementation), padded(LENGTHS, side)
    expected, functions = from_eager(model, batch), dict(ALL_ATTENTION_FUNCTIONS)
    run = watched(model, [batch] * 2, hidden_loss)
    assert_matches(run, expected)
    assert run.layers("attention_sink").index.tolist() == [1, 2] and "head_sink" not in run.meta["estimated"]
    assert dict(ALL_ATTENTION_FUNCTIONS) == functions and not ALL_ATTENTION_FUNCTIONS._local_mapping


@pytest.mark.parametrize("implementation", ["sdpa", "flash_attention_2"])
def test_without_padding_the_kernel_gets_no_mask_and_is_causal_by_itself(implementation):
    model, batch = build("llama", implementation), padded([9, 9])
    expected = from_eager(model, batch)
    assert_matches(watched(model, [{"input_ids": batch["input_ids"]}], hidden_loss), expected)


def test_flex_attentions_block_mask_and_soft_cap_are_followed(monkeypatch):
    # The same functions without the compiler, which would take a minute. On a CPU there is no backward.
    uncompiled = lambda *args, training, **kwargs: flex_attention(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr("transformers.integrations.flex_attention.compile_friendly_flex_attention", uncompiled)
    block_mask = lambda *args, _compile, **kwargs: create_block_mask(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr("transformers.masking_utils.create_block_mask", block_mask)
    model, batch = build("gemma2", "flex_attention").requires_grad_(False), padded(LENGTHS, "left")
    model.norm.requires_grad_()
    expected = from_eager(model, batch)
    assert_matches(watched(model, [batch], hidden_loss), expected)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("how", ["eager", "sdpa", "flash_attention_2", "cu_seq_lens"])
def test_a_packed_row_gives_the_values_of_its_sequences_in_rows_of_their_own(family, how):
    model, batch = build(family, "flash_attention_2" if how == "cu_seq_lens" else how), padded(LENGTHS)
    examples = [{"input_ids": ids[:length].tolist()} for ids, length in zip(batch["input_ids"], LENGTHS, strict=True)]
    packed = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=how == "cu_seq_lens")(examples)
    del packed["labels"]
    expected = from_eager(model, batch)
    assert_matches(watched(model, [packed], hidden_loss), expected)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize("elements", [1, 1500, 4000])
def test_chunks_of_rows_and_heads_give_the_same_values(monkeypatch, family, elements):
    monkeypatch.setattr("deepseed_callbacks.probes.attention.stats._CHUNK_ELEMENTS", elements)
    model, batch = build(family, "flash_attention_2"), padded([12, 7, 9])
    expected = from_eager(model, batch)
    assert_matches(watched(model, [batch], hidden_loss), expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_micro_batches_are_pooled_without_replays_or_evaluation(reentrant):
    model, batch = build("llama", "sdpa"), padded([12, 7, 3, 2])
    expected = from_eager(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer, **EXACT) as monitor:
        with torch.no_grad():
            model(**padded([5, 5]))
        for rows in (slice(0, 1), slice(1, 4)):
            loss = hidden_loss(model, {key: value[rows] for key, value in batch.items()})
            loss.backward()
            if rows.start:
                optimizer.step()
            monitor.step(loss)
    assert_matches(load_run(monitor.log_dir), expected)


def test_under_the_trainer_generation_in_a_named_phase_is_not_measured():
    model, batch, callback = llama(initializer_range=0.3), padded(LENGTHS[:3]), DeepSeedCallback(**EXACT)
    expected = from_eager(model, batch)

    class Generating(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            with callback.phase("generate"):
                model.generate(torch.ones(2, 6, dtype=torch.long), max_new_tokens=2, use_cache=True)
            return super().compute_loss(model, inputs, **kwargs)

    arguments = hf.TrainingArguments("out", max_steps=1, use_cpu=True, report_to=[], save_strategy="no")
    examples = [
        {"input_ids": ids, "attention_mask": mask, "labels": ids} for ids, mask in zip(*batch.values(), strict=True)
    ]
    Generating(model, arguments, train_dataset=examples, callbacks=[callback]).train()
    assert_matches(load_run(callback.log_dir), expected)


def test_up_to_64_queries_of_a_row_are_all_read_and_more_are_marked_as_estimated():
    model = build("llama", "sdpa")
    batch = padded([65, 40], "left")
    batch = {key: torch.nn.functional.pad(value, (0, 100)) for key, value in batch.items()}
    expected = from_eager(model, batch)
    run = watched(model, [batch], hidden_loss)
    assert_matches(run, expected)
    assert "head_sink" not in run.meta["estimated"]

    batch = padded([400, 66, 20])
    expected = from_eager(model, batch)
    run = watched(model, [batch], hidden_loss)
    assert_matches(run, {"head_sink": expected["head_sink"]}, tolerance=0.02)
    assert_matches(run, {"head_entropy": expected["head_entropy"]}, tolerance=0.25)
    share = run.bins("head_max_logit").loc[1].to_numpy() / expected["head_max_logit"]
    assert share.min() > 0.5 and share.max() < 1 + 1e-5
    assert run.meta["estimated"]["head_sink"] == run.meta["estimated"]["attention_entropy"] == ["layers.0", "layers.1"]


def test_of_a_large_batch_some_rows_are_read():
    model, batch = build("llama", "sdpa"), padded([65] * 20 + [30] * 20)
    expected = from_eager(model, {key: value[::3] for key, value in batch.items()})
    run = watched(model, [batch], hidden_loss)
    assert_matches(run, expected)
    assert run.meta["estimated"]["head_sink"] == ["layers.0", "layers.1"]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_an_encoder_decoder_has_its_self_attention_with_position_bias_and_no_cross_attention(implementation):
    torch.manual_seed(0)
    config = hf.T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=16, num_layers=2, num_heads=3, dropout_rate=0)
    model = hf.AutoModel.from_config(config, attn_implementation="eager").train()
    source, target = padded([9, 4]), padded([6, 9])
    batch = source | {f"decoder_{key}": value for key, value in target.items()} | {"use_cache": False}
    output = model(**batch, output_attentions=True)
    pairs = [(maps, source) for maps in output.encoder_attentions] + [(m, target) for m in output.decoder_attentions]
    layers = [from_maps(maps, maps, side["attention_mask"]) for maps, side in pairs]
    for part in (model, model.encoder, model.decoder):
        part.config._attn_implementation = implementation
    run = watched(model, [batch] * 2, hidden_loss)
    assert_matches(run, {key: np.stack([layer[key] for layer in layers]) for key in KEYS[:2]})
    assert run.bins("head_sink").loc[2].shape == (4, 3)


def test_under_prefix_tuning_the_sink_is_the_rows_own_first_token():
    torch.manual_seed(0)
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(hf.LlamaForCausalLM(build("llama", "eager").config), config).train()
    batch = padded([9, 5])
    maps = [each[..., 3:] for each in model(**batch, output_attentions=True).attentions]
    expected = np.stack([from_maps(each, each, batch["attention_mask"])["head_sink"] for each in maps])
    model.config._attn_implementation = "sdpa"
    assert_matches(watched(model, [batch | {"labels": batch["input_ids"]}]), {"head_sink": expected})


def test_a_registered_kernel_that_computes_something_else_is_absent_with_a_reason(monkeypatch):
    def sigmoid_attention(module, query, key, value, attention_mask, **kwargs):
        key, value = (x.repeat_interleave(2, dim=1) for x in (key, value))
        return ((query @ key.mT).sigmoid().tril() @ value).transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sigmoid", sigmoid_attention)
    run = watched(build("llama", "sigmoid"), [padded([9, 9])], hidden_loss)
    assert run.bins("head_sink").empty and run.layers("attention_entropy").empty
    assert "layers.0.self_attn runs a kernel whose output is not" in run.meta["unavailable"]["head_sink"]


@pytest.mark.parametrize("implementation", ["eager", "sdpa", "flash_attention_2"])
def test_under_autocast_values_are_close_to_those_in_fp32(implementation):
    model, batch = build("llama", implementation), padded(LENGTHS, "left")
    expected = from_eager(model, batch)
    run = watched(model, [batch], torch.autocast("cpu", torch.bfloat16)(hidden_loss))
    assert_matches(run, {key: expected[key] for key in KEYS[:2]}, tolerance=0.03)
