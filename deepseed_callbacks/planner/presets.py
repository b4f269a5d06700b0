"""Well-known models, given as the fields of their Hugging Face ``config.json`` that affect memory and FLOPs."""

from __future__ import annotations

from typing import Any


def _hf_config(
    model_type: str, layers: int, hidden: int, inter: int, heads: int, vocab: int, **rest: Any
) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inter}
    return {"model_type": model_type, **sizes, "num_attention_heads": heads, "vocab_size": vocab, **rest}


def _gpt2(layers: int, hidden: int, heads: int) -> dict[str, Any]:
    sizes = {"n_layer": layers, "n_embd": hidden, "n_head": heads, "n_positions": 1024, "vocab_size": 50257}
    return {"model_type": "gpt2", **sizes, "activation_function": "gelu_new", "resid_pdrop": 0.1, "attn_pdrop": 0.1}


def _llama(layers: int, hidden: int, inter: int, heads: int, tied: bool = False) -> dict[str, Any]:
    return _hf_config("llama", layers, hidden, inter, heads, 128256, num_key_value_heads=8, tie_word_embeddings=tied)


_BERT = {
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}
_PHI = {"hidden_act": "gelu_new", "resid_pdrop": 0.1, "partial_rotary_factor": 0.4}
_MIXTRAL = {"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN3_MOE = {"num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}

PRESETS: dict[str, dict[str, Any]] = {
    "bert-base": _hf_config("bert", 12, 768, 3072, 12, 30522, **_BERT),
    "bert-large": _hf_config("bert", 24, 1024, 4096, 16, 30522, **_BERT),
    "gpt2": _gpt2(12, 768, 12),
    "gpt2-medium": _gpt2(24, 1024, 16),
    "gpt2-large": _gpt2(36, 1280, 20),
    "gpt2-xl": _gpt2(48, 1600, 25),
    "phi-2": _hf_config("phi", 32, 2560, 10240, 32, 51200, **_PHI),
    "llama3.2-1b": _llama(16, 2048, 8192, 32, tied=True),
    "llama3.2-3b": _llama(28, 3072, 8192, 24, tied=True),
    "llama3-8b": _llama(32, 4096, 14336, 32),
    "llama3-70b": _llama(80, 8192, 28672, 64),
    "llama3-405b": _llama(126, 16384, 53248, 128),
    "mixtral-8x7b": _hf_config("mixtral", 32, 4096, 14336, 32, 32000, **_MIXTRAL),
    "qwen3-30b-a3b": _hf_config("qwen3_moe", 48, 2048, 6144, 32, 151936, moe_intermediate_size=768, **_QWEN3_MOE),
}

ALIASES = {
    "mixtral": "mixtral-8x7b",
    "bert-base-uncased": "bert-base",
    "bert-large-uncased": "bert-large",
    **{f"llama3.1-{size}": f"llama3-{size}" for size in ("8b", "70b", "405b")},
}
