import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, MODEL_MAPPING, BertConfig, BertModel

from deepseed_callbacks.nn import add_attention_gates
from deepseed_callbacks.nn.gate import Gate
from deepseed_callbacks.nn.layouts import SUPPORTED

from .models import MASK, TOKENS, WIDTH, gates, output, randomize_gates, tiny


def blend(block, x, a):
    g = torch.sigmoid((a * block.deepseed_gate.weight).sum(-1, keepdim=True))
    return g * a + (1 - g) * x


# Each of these works out a block's output from its input x and from what its stock attention module returned.
def bert(block, x, attended):
    h = blend(block, x, attended)  # BERT's attention module includes the residual and the norm
    return block.output(block.intermediate(h), h)


def distilbert(block, x, attended):
    h = blend(block, x, block.sa_layer_norm(x + attended))
    return block.output_layer_norm(h + block.ffn(h))


def gpt2(block, x, attended):
    h = blend(block, x, x + attended)
    return h + block.mlp(block.ln_2(h))


def llama(block, x, attended):
    h = blend(block, x, x + attended)
    mlp = block.mlp if hasattr(block, "mlp") else block.block_sparse_moe  # Mixtral's, in transformers 4
    output = mlp(block.post_attention_layernorm(h))
    return h + (output[0] if isinstance(output, tuple) else output)


def gemma2(block, x, attended):
    h = blend(block, x, x + block.post_attention_layernorm(attended))
    return h + block.post_feedforward_layernorm(block.mlp(block.pre_feedforward_layernorm(h)))


def olmo2(block, x, attended):
    h = blend(block, x, x + block.post_attention_layernorm(attended))
    return h + block.post_feedforward_layernorm(block.mlp(h))


BY_HAND = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "electra"], bert),
    "distilbert": distilbert,
    "gpt2": gpt2,
    **dict.fromkeys(["llama", "mistral", "ministral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"], llama),
    **dict.fromkeys(["gemma", "olmo", "olmoe", "smollm3", "starcoder2", "phi3"], llama),
    **dict.fromkeys(["gemma2", "gemma3_text"], gemma2),
    **dict.fromkeys(["olmo2", "olmo3"], olmo2),
}


def in_place_of(result, output):
    """In transformers 4, some blocks return a tuple."""
    return (output, *result[1:]) if isinstance(result, tuple) else output


def has_sdpa(model_type):
    """Gemma 2 has no SDPA implementation, and neither has ELECTRA in transformers 4."""
    return model_type != "gemma2" and MODEL_MAPPING[CONFIG_MAPPING[model_type]]._supports_sdpa


def test_every_supported_family_is_checked_by_hand():
    assert len(BY_HAND) == len(SUPPORTED)


@pytest.mark.parametrize(
    ("model_type", "implementation"),
    [(model_type, "eager") for model_type in BY_HAND]
    + [(model_type, "sdpa") for model_type in BY_HAND if has_sdpa(model_type)],
)
def test_a_gated_model_computes_the_blend(model_type, implementation):
    gated = randomize_gates(add_attention_gates(tiny(model_type, attn_implementation=implementation)))
    stock, attended = tiny(model_type, attn_implementation=implementation), []
    blocks = {name: module for name, module in gated.named_modules() if hasattr(module, "deepseed_gate")}
    for name, weights in blocks.items():
        block = stock.get_submodule(name)
        attention = next(getattr(block, child) for child in ("attention", "attn", "self_attn") if hasattr(block, child))
        attention.register_forward_hook(lambda module, args, result: attended.append(result[0]))
        block.register_forward_hook(
            lambda module, args, result, weights=weights: in_place_of(
                result, BY_HAND[model_type](weights, args[0], attended.pop())
            )
        )
    assert len(blocks) == 2
    assert_close(output(gated), output(stock))


def test_bert_large_gains_24576_parameters():
    with torch.device("meta"):
        model = BertModel(BertConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16))
    before = model.num_parameters()
    assert add_attention_gates(model).num_parameters() - before == 24_576
    assert all(gate.is_meta for gate in gates(model))


def test_the_only_change_to_the_state_is_one_zero_vector_per_layer():
    model = tiny("llama", dtype=torch.bfloat16)
    before, random_state = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    assert add_attention_gates(model) is model
    new = {f"layers.{layer}.deepseed_gate.weight": torch.zeros(1, WIDTH, dtype=torch.bfloat16) for layer in (0, 1)}
    assert_close(dict(model.state_dict()), before | new, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("storage", [torch.int8, torch.float8_e4m3fn])
def test_a_quantized_layer_gets_a_float_gate(storage):
    model = tiny("llama", dtype=torch.float16)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(module.weight.detach().to(storage), requires_grad=False)
    assert [gate.dtype for gate in gates(add_attention_gates(model))] == [torch.float16] * 2


def test_a_second_call_changes_nothing():
    model = randomize_gates(add_attention_gates(tiny("gpt2")))
    before = output(model)
    assert torch.equal(output(add_attention_gates(model)), before)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "gpt2", "llama"])
def test_each_gate_is_called_once_and_returns_its_values(model_type):
    model, seen = add_attention_gates(tiny(model_type)), []
    for module in model.modules():
        if isinstance(module, Gate):
            module.register_forward_hook(lambda gate, args, g: seen.append(g))
    output(model)
    assert_close(seen, [torch.full((2, 6, 1), 0.5)] * 2)


def test_attentions_and_hidden_states_are_still_returned():
    model = add_attention_gates(tiny("bert", attn_implementation="eager"))
    result = model(TOKENS, MASK, output_attentions=True, output_hidden_states=True)
    assert (len(result.attentions), len(result.hidden_states)) == (2, 3)


@pytest.mark.parametrize("model_type", ["phi", "cohere", "granite"])
def test_a_block_that_only_looks_like_llama_is_refused_and_untouched(model_type):
    model = tiny(model_type)
    before, config = output(model), model.config.to_dict()
    with pytest.raises(ValueError, match=rf"{type(model).__name__}.*BERT.*GPT-2.*Llama.*GatedSelfAttention"):
        add_attention_gates(model)
    assert torch.equal(output(model), before)
    assert not gates(model) and model.config.to_dict() == config


def test_a_block_with_a_replaced_forward_is_refused_before_any_change():
    model = tiny("llama")
    model.layers[1].forward = lambda hidden_states, **options: hidden_states
    with pytest.raises(ValueError, match=r"layers\.1 has been replaced"):
        add_attention_gates(model)
    assert not gates(model)


def test_a_model_name_is_not_a_model():
    with pytest.raises(TypeError, match="not str"):
        add_attention_gates("bert-base-uncased")


def test_importing_loads_no_framework():
    code = "import sys, deepseed_callbacks.nn; sys.exit(bool({'transformers', 'peft'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
