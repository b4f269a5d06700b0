"""Lists the ``transformers`` blocks that can be gated, and where the gate goes in each.

Blocks are listed by class, because attribute names are ambiguous: Llama, Gemma 2 and OLMo 2 all have a
``post_attention_layernorm``, and it does a different job in each. To add a model family, read its forward, add its
block here and add its model type to the tests.
"""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Layout:
    """Where a block's self-attention sub-layer ends."""

    last_child: str  # the last child module that the sub-layer calls
    adds_input: bool  # whether the block then adds its input to that child's output (pre-norm)


_FAMILIES = {
    Layout("attention", adds_input=False): {
        "BERT": "BertLayer",
        "RoBERTa": "RobertaLayer",
        "XLM-RoBERTa": "XLMRobertaLayer",
        "CamemBERT": "CamembertLayer",
        "ELECTRA": "ElectraLayer",
    },
    Layout("sa_layer_norm", adds_input=False): {"DistilBERT": "distilbert.TransformerBlock"},
    Layout("attn", adds_input=True): {"GPT-2": "GPT2Block"},
    Layout("self_attn", adds_input=True): {
        "Llama": "LlamaDecoderLayer",
        "Mistral": "MistralDecoderLayer",
        "Ministral": "MinistralDecoderLayer",
        "Mixtral": "MixtralDecoderLayer",
        "Qwen2": "Qwen2DecoderLayer",
        "Qwen2-MoE": "Qwen2MoeDecoderLayer",
        "Qwen3": "Qwen3DecoderLayer",
        "Qwen3-MoE": "Qwen3MoeDecoderLayer",
        "Gemma": "GemmaDecoderLayer",
        "OLMo": "OlmoDecoderLayer",
        "OLMoE": "OlmoeDecoderLayer",
        "SmolLM3": "SmolLM3DecoderLayer",
        "StarCoder2": "Starcoder2DecoderLayer",
    },
    Layout("post_attention_layernorm", adds_input=True): {
        "Gemma 2": "Gemma2DecoderLayer",
        "Gemma 3": "Gemma3DecoderLayer",
        "OLMo 2": "Olmo2DecoderLayer",
        "OLMo 3": "Olmo3DecoderLayer",
    },
    Layout("resid_attn_dropout", adds_input=True): {"Phi-3": "Phi3DecoderLayer"},
}
_LAYOUTS = {block: layout for layout, families in _FAMILIES.items() for block in families.values()}

SUPPORTED = tuple(family for families in _FAMILIES.values() for family in families)


def layout_of(block_class: type[nn.Module]) -> Layout | None:
    """Return the layout of a supported block class, or None. Subclasses get None, since their forward may differ."""
    if not block_class.__module__.startswith("transformers.models."):
        return None
    package = block_class.__module__.split(".")[2]
    return _LAYOUTS.get(block_class.__name__) or _LAYOUTS.get(f"{package}.{block_class.__name__}")
