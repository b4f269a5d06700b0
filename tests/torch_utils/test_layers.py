import peft
import pytest
import torch
import transformers as hf
from torch import nn

from deepseed_callbacks.torch_utils.layers import LayerMap
from tests.support import llama, row, watched

SIZES = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
IDS = torch.arange(12).view(2, 6)
TEXT = {"input_ids": IDS, "labels": IDS}
IMAGES = {"pixel_values": torch.linspace(0, 1, 2 * 3 * 32 * 32).view(2, 3, 32, 32), "labels": torch.tensor([0, 1])}
LLAMA = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]


class BasicBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn(self.conv(x))
        out += x
        return self.relu(out)


class ResNet(nn.Module):
    """In torchvision's layout."""

    def __init__(self):
        super().__init__()
        self.conv1, self.relu = nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True)
        self.layer1, self.layer2 = nn.Sequential(BasicBlock()), nn.Sequential(BasicBlock(), BasicBlock())
        self.fc = nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(self.layer2(self.layer1(self.relu(self.conv1(x)))).mean((2, 3)))


def _vit_layers(model):
    blocks = [name for name, module in model.named_modules() if type(module).__name__ == "ViTLayer"]
    return ["vit.embeddings", *blocks, "vit.layernorm", "classifier"]


CASES = {
    "encoder": (
        lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=20, **SIZES)),
        TEXT,
        ["bert.embeddings", "bert.encoder.layer.0", "bert.encoder.layer.1", "cls"],
    ),
    "decoder": (llama, TEXT, LLAMA),
    "tied decoder": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_embd=16, n_layer=2, n_head=2)),
        TEXT,
        [f"transformer.{name}" for name in ("wte", "wpe", "h.0", "h.1", "ln_f")] + ["lm_head"],
    ),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=32, **SIZES)), IMAGES, _vit_layers),
    "hugging face resnet": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])),
        IMAGES,
        ["resnet.embedder"]
        + [f"resnet.encoder.stages.{name}" for name in ("0.layers.0", "1.layers.0", "1.layers.1")]
        + ["classifier.1"],
    ),
    "torchvision resnet": (ResNet, IMAGES["pixel_values"], ["conv1", "layer1.0", "layer2.0", "layer2.1", "fc"]),
    "sequential": (
        lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 1)),
        torch.ones(2, 3, 4),
        ["0", "2"],
    ),
    "one module": (lambda: nn.Linear(4, 1), torch.ones(2, 4), ["model"]),
    "encoder in a sequential": (
        lambda: nn.Sequential(
            nn.Linear(4, 8), nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
        ),
        torch.ones(2, 3, 4),
        ["0", "1.layers.0", "1.layers.1"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_layers_are_found_and_each_is_timed_in_forward_and_backward(case):
    make, batch, expected = CASES[case]
    model = make().train()
    expected = expected(model) if callable(expected) else expected
    run = watched(model, [batch])
    assert run.meta["layers"] == expected
    assert list(row(run, "forward_ms", 1)) == list(row(run, "backward_ms", 1)) == expected
    assert all(LayerMap(model).owner(parameter) in expected for parameter in model.parameters())


def test_an_encoder_decoder_has_both_stacks_and_its_shared_embedding_counts_once():
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=20, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2, decoder_start_token_id=0)
    )
    run = watched(model, [TEXT])
    stacks = [
        f"{stack}.{name}" for stack in ("encoder", "decoder") for name in ("block.0", "block.1", "final_layer_norm")
    ]
    assert list(row(run, "grad_norm", 1)) == ["shared", *stacks]
    assert set(stacks) <= set(row(run, "backward_ms", 1))


def test_lora_layers_keep_the_unwrapped_names_and_only_trained_ones_have_gradients():
    run = watched(peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM")), [TEXT])
    assert run.meta["layers"] == LLAMA
    assert list(row(run, "grad_norm", 1)) == ["model.layers.0", "model.layers.1"]
    assert list(row(run, "backward_ms", 1)) == LLAMA[1:]


def test_what_peft_adds_outside_the_model_is_a_layer():
    model = peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert list(row(watched(model, [TEXT]), "grad_norm", 1)) == ["prompt_encoder.default"]


def test_wrapper_prefixes_are_left_out():
    assert LayerMap(nn.DataParallel(torch.compile(llama(), backend="eager"))).names == LLAMA


def test_a_parameter_outside_every_module_is_a_layer_of_its_own():
    model = ResNet()
    model.position = nn.Parameter(torch.ones(3))
    assert LayerMap(model).owner(model.position) == "position"


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["model.layers.*"], LLAMA[1:3]),
        (["model.layers"], LLAMA[1:3]),
        (["lm_head", "*.mlp"], ["model.layers.0.mlp", "model.layers.1.mlp", "lm_head"]),
    ],
)
def test_patterns_choose_the_outermost_matches_and_leave_the_total_norm_whole(patterns, expected):
    run = watched(llama(), [TEXT], layers=patterns)
    assert list(row(run, "grad_norm", 1)) == list(row(run, "backward_ms", 1)) == expected
    whole = watched(llama(), [TEXT]).scalars.loc[1, "train/grad_norm"]
    assert run.scalars.loc[1, "train/grad_norm"] == pytest.approx(whole)
