"""A model's matrices: how many parameters there are, which device holds them, and the FLOPs that they cost."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from ..core.flops import attention_pairs, pair_flops, weight_flops
from .spec import Model


@dataclass(frozen=True, slots=True)
class Matrix:
    name: str
    inputs: int
    outputs: int
    share: float = 1.0  # of the layers, that have it
    copies: int = 1  # one for each expert
    uses: float = 1.0  # by each token
    biased: bool = False
    rank: int = 0  # of its adapter
    expert: bool = False

    @property
    def size(self) -> int:
        return self.inputs * self.outputs

    @property
    def adapter(self) -> int:
        return self.rank * (self.inputs + self.outputs)

    @property
    def by_rows(self) -> bool:
        """Whether tensor parallelism cuts its inputs. The others' outputs are cut."""
        return self.name in ("o", "down")


@lru_cache(maxsize=64)
def matrices(model: Model) -> tuple[Matrix, ...]:
    """Those of an average layer, in the order of the forward."""
    hidden, moe, share, lora = model.hidden_sz, model.moe, model.moe_share, model.lora

    def dense(name: str, inputs: int, outputs: int, biased: bool, share: float = 1.0) -> Matrix:
        rank = lora.rank if lora and ("q" if name == "qkv" else name) in lora.targets else 0
        return Matrix(name, inputs, outputs, share, biased=biased, rank=rank)

    def mlp(inter: int) -> list[tuple[str, int, int]]:
        return [("gate", hidden, inter)] * model.glu + [("up", hidden, inter), ("down", inter, hidden)]

    widths = {"q": model.q_width, "k": model.kv_width, "v": model.kv_width}
    if model.fused_qkv:
        widths = {"qkv": sum(widths.values())}
    found = [dense(name, hidden, width, model.bias != "none") for name, width in widths.items()]
    found.append(dense("o", model.q_width, hidden, model.bias in ("attention", "all")))
    biased = model.bias == "all"
    if share < 1:
        found += [dense(*shape, biased, 1 - share) for shape in mlp(model.inter_sz)]
    if moe:
        found.append(Matrix("router", hidden, moe.n_experts, share, biased=biased))
        found += [
            Matrix(*shape, share, moe.n_experts, moe.experts_per_token, biased, expert=True)
            for shape in mlp(moe.expert_inter_sz)
        ]
        if moe.shared_inter_sz:
            found += [dense(*shape, biased, share) for shape in mlp(moe.shared_inter_sz)]
    return tuple(found)


def split(model: Model, matrix: Matrix, tp: int, etp: int) -> float:
    """Into how many parts tensor parallelism cuts a matrix."""
    if matrix.name == "router":
        return 1
    kv = min(tp, model.n_kv_heads)
    if matrix.name == "qkv":
        return matrix.outputs / (model.q_width / tp + 2 * model.kv_width / kv)
    return etp if matrix.expert else kv if matrix.name in ("k", "v") else tp


@dataclass(frozen=True, slots=True)
class Weights:
    """Parameters on one device, before ZeRO shards them."""

    matrices: float  # of an average layer, apart from the experts
    vectors: float  # its norms and biases
    experts: float
    adapters: float
    embedding: float  # on the first stage
    head: float  # on the last, without `table` where that is tied
    table: float  # the token embeddings
    largest: float  # of any one tensor in a layer

    @property
    def layer(self) -> float:
        return self.matrices + self.vectors + self.experts + self.adapters


@lru_cache(maxsize=1024)
def weights(model: Model, tp: int = 1, ep: int = 1, etp: int = 1) -> Weights:
    hidden = model.hidden_sz
    norm = 2 if model.norm == "layer" and model.bias != "none" else 1  # a scale, and perhaps a bias
    qk_norm = {"none": 0, "head": 2 * model.head_dim, "full": model.q_width + model.kv_width}[model.qk_norm]
    vectors: float = norm * (model.norms_per_layer * hidden + qk_norm)
    dense = experts = adapters = largest = 0.0
    for matrix in matrices(model):
        parts = split(model, matrix, tp, etp)
        bias = matrix.biased * matrix.outputs / (1 if matrix.by_rows else parts)
        if matrix.expert:
            experts += matrix.share * matrix.copies / ep * (matrix.size / parts + bias)
        else:
            dense += matrix.share * matrix.size / parts
            vectors += matrix.share * bias
            adapters += matrix.share * matrix.adapter / parts
        largest = max(largest, matrix.size / parts)
    rows = -(-model.vocab_sz // tp)
    table = rows * hidden
    # An encoder has a norm after its embeddings where a decoder has one before its head.
    embedding = table + model.n_positions * hidden + (0 if model.causal else norm * hidden)
    head = norm * hidden if model.causal else 0
    if model.head != "classifier":
        head += table * (not model.tie_embeddings) + rows * model.head_bias
    if not model.causal:  # the transform before a masked-word head, or the pooler before a classifier
        head += hidden * hidden + hidden + norm * hidden * (model.head == "masked_lm")
    return Weights(dense, vectors, experts, adapters, embedding, head, table, largest)


@dataclass(frozen=True, slots=True)
class Counts:
    total: int
    trainable: int
    active: int  # what one token passes through


@lru_cache(maxsize=64)
def counts(model: Model) -> Counts:
    whole = weights(model)
    total = round(model.n_layers * whole.layer + whole.embedding + whole.head)
    unused = whole.experts * (1 - model.moe.experts_per_token / model.moe.n_experts) if model.moe else 0
    trainable = round(model.n_layers * whole.adapters) if model.lora else total
    return Counts(total, trainable, total - round(model.n_layers * unused))


def head_size(model: Model) -> int:
    """The weights that each position is multiplied by after the last layer."""
    transform = model.hidden_sz if model.head == "masked_lm" else 0
    return 0 if model.head == "classifier" else model.hidden_sz * (model.vocab_sz + transform)


@lru_cache(maxsize=256)
def flops_per_token(model: Model, seqlen: int) -> float:
    """Of one forward and backward, as the monitor counts them."""
    trains = model.lora is None
    flops = size = size_passing_back = 0.0

    def count(weight: float, passes_back: bool, trains: bool) -> None:
        nonlocal flops, size, size_passing_back
        flops += weight_flops(weight, passes_back, trains)
        size += weight
        size_passing_back += weight * passes_back

    passes_back = trains
    for layers in (1, model.n_layers - 1):  # below the first adapter, in the first layer, no gradient flows
        for matrix in matrices(model):
            times = layers * matrix.share * matrix.uses
            count(times * matrix.size, passes_back, trains)
            if matrix.rank:
                count(times * matrix.rank * matrix.inputs, passes_back, True)
                count(times * matrix.rank * matrix.outputs, True, True)
                passes_back = True
    count(head_size(model), True, trains)
    pairs = model.sliding_layers * attention_pairs(seqlen, model.sliding_window)
    pairs += (model.n_layers - model.sliding_layers) * attention_pairs(seqlen, None)
    return flops + pair_flops(2 * model.q_width, size_passing_back / size) * pairs / seqlen
