"""Small `transformers` models, and their attention statistics worked out from eager attention's own maps."""

import copy
from unittest import mock

import numpy as np
import torch
import transformers as hf
from torch import nn

from tests.prerequisites import IS_TRANSFORMERS_4
from tests.support import VOCABULARY

KEYS = ("head_sink", "head_entropy", "head_max_logit")
_SIZES = dict(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.3)
_DECODER = _SIZES | dict(intermediate_size=32, num_key_value_heads=2, head_dim=8, use_cache=False, pad_token_id=0)
CONFIGS = {
    "gpt2": lambda: hf.GPT2Config(  # in transformers 4, only eager attention scales by the layer's index
        **_SIZES, scale_attn_by_inverse_layer_idx=not IS_TRANSFORMERS_4, attn_pdrop=0, use_cache=False
    ),
    "bert": lambda: hf.BertConfig(**_SIZES, intermediate_size=32, attention_probs_dropout_prob=0),
    "llama": lambda: hf.LlamaConfig(**_DECODER),
    "mistral": lambda: hf.MistralConfig(**_DECODER, sliding_window=5),
    "gemma2": lambda: hf.Gemma2Config(
        **_DECODER, sliding_window=5, attn_logit_softcapping=2.0, query_pre_attn_scalar=3
    ),
    "gpt_oss": lambda: hf.GptOssConfig(**_DECODER, sliding_window=5, num_local_experts=2, num_experts_per_tok=1),
    "bloom": lambda: hf.BloomConfig(**_SIZES, use_cache=False),
}


def build(family, implementation):
    """The base model without dropout. Any implementation is accepted, since a test may simulate its kernel."""
    torch.manual_seed(0)
    model = hf.AutoModel.from_config(CONFIGS[family](), attn_implementation="eager")
    model.config._attn_implementation = implementation
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model.train()


def padded(lengths, side="right"):
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask if side == "right" else mask.flip(1)}


def hidden_loss(model, batch):
    return model(**batch).last_hidden_state.square().mean()


def from_maps(maps, logits, mask):
    """The statistics by head, from (rows, heads, queries, keys) maps and logits, one query at a time in float64."""
    sinks, entropies, largest = [], [], []
    for row, is_token in enumerate(mask):
        first, *queries = is_token.nonzero()[:, 0].tolist()
        for query in queries:
            attention = maps[row, :, query].detach().double()
            sinks.append(attention[:, first])
            entropies.append(torch.special.entr(attention).sum(1))
            largest.append(logits[row, :, query].detach().amax(1))
    values = (torch.stack(sinks).mean(0), torch.stack(entropies).mean(0), torch.stack(largest).amax(0))
    return {key: value.numpy() for key, value in zip(KEYS, values, strict=True)}


def from_eager(model, batch):
    """For each key, a layer × head array. The logits are what an eager copy of the model passes to its softmax."""
    eager, inputs = copy.deepcopy(model), []
    eager.config._attn_implementation = "eager"
    softmax, cat = nn.functional.softmax, torch.cat

    def spy(function, is_attention):
        def call(first, *args, **kwargs):
            if (logits := is_attention(first)) is not None:
                inputs.append(logits)
            return function(first, *args, **kwargs)

        return call

    length = batch["input_ids"].shape[1]
    square = lambda tensor: tensor if tensor.dim() == 4 and tensor.shape[2:] == (length, length) else None  # noqa: E731
    with (
        torch.no_grad(),
        mock.patch("torch.nn.functional.softmax", spy(softmax, square)),
        mock.patch("torch.cat", spy(cat, lambda parts: square(parts[0]))),  # GPT-OSS, before its learned sinks join
    ):
        maps = eager(**batch, output_attentions=True).attentions
    layers = [from_maps(*pair, batch["attention_mask"]) for pair in zip(maps, inputs, strict=True)]
    return {key: np.stack([layer[key] for layer in layers]) for key in KEYS}


def assert_matches(run, expected, tolerance=1e-4):
    """Step 1 has the expected values by head, and their mean or largest by layer."""
    for key, by_head in expected.items():
        by_head = np.atleast_2d(by_head)
        assert key not in run.meta["unavailable"], run.meta["unavailable"][key]
        np.testing.assert_allclose(run.bins(key).loc[1], by_head, atol=tolerance, rtol=0, err_msg=key)
        by_layer = by_head.max(1) if key == "head_max_logit" else by_head.mean(1)
        measured = run.layers(key.replace("head", "attention")).loc[1]
        np.testing.assert_allclose(measured, by_layer, atol=tolerance, rtol=0, err_msg=key)
