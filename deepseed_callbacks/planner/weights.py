"""Lists a model's weight matrices, and counts its parameters (in total and per device) and its FLOPs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from ..core.flops import attention_pairs, pair_flops, weight_flops
from .spec import Model


@dataclass(frozen=True, slots=True)
class Matrix:
    """One weight matrix of a transformer layer, before any sharding."""

    name: str
    in_features: int
    out_features: int
    layer_fraction: float = 1.0  # the fraction of layers that have this matrix
    copies: int = 1  # the number of experts, for an expert matrix
    uses_per_token: float = 1.0  # the copies that each token passes through (top-k)
    has_bias: bool = False
    lora_rank: int = 0  # 0 if the matrix has no adapter
    is_expert: bool = False

    @property
    def size(self) -> int:
        return self.in_features * self.out_features

    @property
    def adapter_size(self) -> int:
        return self.lora_rank * (self.in_features + self.out_features)

    @property
    def row_parallel(self) -> bool:
        """Whether tensor parallelism splits the input dimension. Other matrices are split by output dimension."""
        return self.name in ("o", "down")


@lru_cache(maxsize=64)
def layer_matrices(model: Model) -> tuple[Matrix, ...]:
    """The matrices of an average layer, in the order in which the forward uses them."""
    hidden, moe, layer_fraction, lora = model.hidden_sz, model.moe, model.moe_share, model.lora

    def dense(name: str, in_features: int, out_features: int, has_bias: bool, layer_fraction: float = 1.0) -> Matrix:
        lora_rank = lora.rank if lora and ("q" if name == "qkv" else name) in lora.targets else 0
        return Matrix(name, in_features, out_features, layer_fraction, has_bias=has_bias, lora_rank=lora_rank)

    def mlp(inter: int) -> list[tuple[str, int, int]]:
        return [("gate", hidden, inter)] * model.glu + [("up", hidden, inter), ("down", inter, hidden)]

    widths = {"q": model.q_width, "k": model.kv_width, "v": model.kv_width}
    if model.fused_qkv:
        widths = {"qkv": sum(widths.values())}
    found = [dense(name, hidden, width, model.bias != "none") for name, width in widths.items()]
    found.append(dense("o", model.q_width, hidden, model.bias in ("attention", "all")))
    has_bias = model.bias == "all"
    if layer_fraction < 1:
        found += [dense(*shape, has_bias, 1 - layer_fraction) for shape in mlp(model.inter_sz)]
    if moe:
        found.append(Matrix("router", hidden, moe.n_experts, layer_fraction, has_bias=has_bias))
        found += [
            Matrix(*shape, layer_fraction, moe.n_experts, moe.experts_per_token, has_bias, is_expert=True)
            for shape in mlp(moe.expert_inter_sz)
        ]
        if moe.shared_inter_sz:
            found += [dense(*shape, has_bias, layer_fraction) for shape in mlp(moe.shared_inter_sz)]
    return tuple(found)


def tp_shard_count(model: Model, matrix: Matrix, tp: int, etp: int) -> float:
    """The number of shards that tensor parallelism splits a matrix into."""
    if matrix.name == "router":
        return 1
    kv = min(tp, model.n_kv_heads)
    if matrix.name == "qkv":
        return matrix.out_features / (model.q_width / tp + 2 * model.kv_width / kv)
    return etp if matrix.is_expert else kv if matrix.name in ("k", "v") else tp


@dataclass(frozen=True, slots=True)
class DeviceParameters:
    """Parameter counts on one device, after tensor and expert parallelism but before ZeRO sharding."""

    dense_matrices: float  # per average layer, like the next three; excludes experts
    vectors: float  # norms and biases
    experts: float
    adapters: float
    embedding: float  # all embeddings, on the first pipeline stage
    head: float  # on the last pipeline stage; excludes a tied `token_embedding`
    token_embedding: float
    largest: float  # the size of the largest tensor in a layer

    @property
    def layer(self) -> float:
        return self.dense_matrices + self.vectors + self.experts + self.adapters


@lru_cache(maxsize=1024)
def device_parameters(model: Model, tp: int = 1, ep: int = 1, etp: int = 1) -> DeviceParameters:
    hidden = model.hidden_sz
    norm = 2 if model.norm == "layer" and model.bias != "none" else 1  # vectors per norm: a weight, and perhaps a bias
    qk_norm = {"none": 0, "head": 2 * model.head_dim, "full": model.q_width + model.kv_width}[model.qk_norm]
    vectors: float = norm * (model.norms_per_layer * hidden + qk_norm)
    dense = experts = adapters = largest = 0.0
    for matrix in layer_matrices(model):
        parts = tp_shard_count(model, matrix, tp, etp)
        bias = matrix.has_bias * matrix.out_features / (1 if matrix.row_parallel else parts)
        if matrix.is_expert:
            experts += matrix.layer_fraction * matrix.copies / ep * (matrix.size / parts + bias)
        else:
            dense += matrix.layer_fraction * matrix.size / parts
            vectors += matrix.layer_fraction * bias
            adapters += matrix.layer_fraction * matrix.adapter_size / parts
        largest = max(largest, matrix.size / parts)
    rows = -(-model.vocab_sz // tp)
    token_embedding = rows * hidden
    # An encoder has a norm after its embeddings where a decoder has one before its head.
    embedding = token_embedding + model.n_positions * hidden + (0 if model.causal else norm * hidden)
    head = norm * hidden if model.causal else 0
    if model.head != "classifier":
        head += token_embedding * (not model.tie_embeddings) + rows * model.head_bias
    if not model.causal:  # the transform before a masked-word head, or the pooler before a classifier
        head += hidden * hidden + hidden + norm * hidden * (model.head == "masked_lm")
    return DeviceParameters(dense, vectors, experts, adapters, embedding, head, token_embedding, largest)


@dataclass(frozen=True, slots=True)
class ParameterCounts:
    """Parameter counts of the whole model."""

    total: int
    trainable: int
    active: int  # the parameters that one token uses, which excludes the experts that it is not routed to


@lru_cache(maxsize=64)
def parameter_counts(model: Model) -> ParameterCounts:
    unsharded = device_parameters(model)
    total = round(model.n_layers * unsharded.layer + unsharded.embedding + unsharded.head)
    unused = unsharded.experts * (1 - model.moe.experts_per_token / model.moe.n_experts) if model.moe else 0
    trainable = round(model.n_layers * unsharded.adapters) if model.lora else total
    return ParameterCounts(total, trainable, total - round(model.n_layers * unused))


def head_size(model: Model) -> int:
    """The number of weights in the output head that each token is multiplied by."""
    transform = model.hidden_sz if model.head == "masked_lm" else 0
    return 0 if model.head == "classifier" else model.hidden_sz * (model.vocab_sz + transform)


@lru_cache(maxsize=256)
def flops_per_token(model: Model, seqlen: int) -> float:
    """FLOPs per token for forward and backward, by the same convention as the monitor (`core.flops`)."""
    trains = model.lora is None
    flops = size = size_with_input_grad = 0.0

    def count(weight: float, needs_input_grad: bool, trains: bool) -> None:
        nonlocal flops, size, size_with_input_grad
        flops += weight_flops(weight, needs_input_grad, trains)
        size += weight
        size_with_input_grad += weight * needs_input_grad

    needs_input_grad = trains
    # The first layer is counted separately, because no gradient flows below its first adapter.
    for layers in (1, model.n_layers - 1):
        for matrix in layer_matrices(model):
            times = layers * matrix.layer_fraction * matrix.uses_per_token
            count(times * matrix.size, needs_input_grad, trains)
            if matrix.lora_rank:
                count(times * matrix.lora_rank * matrix.in_features, needs_input_grad, True)
                count(times * matrix.lora_rank * matrix.out_features, True, True)
                needs_input_grad = True
    count(head_size(model), True, trains)
    pairs = model.sliding_layers * attention_pairs(seqlen, model.sliding_window)
    pairs += (model.n_layers - model.sliding_layers) * attention_pairs(seqlen, None)
    return flops + pair_flops(2 * model.q_width, size_with_input_grad / size) * pairs / seqlen
