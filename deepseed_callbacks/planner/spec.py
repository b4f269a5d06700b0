"""A configuration with every field filled in. The names are those of the configuration file."""

from __future__ import annotations

from dataclasses import dataclass

DTYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1}  # bytes

OPTIONS: dict[str, tuple[str, ...]] = {
    "model.norm": ("rms", "layer"),
    "model.bias": ("none", "qkv", "attention", "all"),
    "model.activation": ("silu", "gelu", "gelu_new", "relu"),
    "model.qk_norm": ("none", "head", "full"),
    "model.head": ("lm", "masked_lm", "classifier"),
    "model.lora.dtype": ("fp32", "fp16", "bf16"),
    "model.lora.quantize": ("none", "int8", "nf4"),
    "precision.compute": tuple(DTYPE_BYTES),
    "precision.params": tuple(DTYPE_BYTES),
    "precision.grads": tuple(DTYPE_BYTES),
    "precision.reduce": tuple(DTYPE_BYTES),
    "performance.activation_checkpointing_type": ("none", "selective", "selective_op", "full"),
    "performance.attention": ("flash", "eager"),
    "performance.framework": ("transformers", "torchtitan", "megatron", "nanotron"),
    "optimizer.optimizer_type": ("adam", "adam8bit", "sgd", "sgd_no_momentum", "muon"),
}


@dataclass(frozen=True, slots=True)
class Moe:
    n_experts: int
    experts_per_token: int
    expert_inter_sz: int
    capacity_factor: float  # the tokens that an expert has room for, over its even share
    moe_frequency: float  # the share of layers that have experts
    shared_inter_sz: int  # of the dense MLP that every token also passes through


@dataclass(frozen=True, slots=True)
class Lora:
    rank: int
    targets: tuple[str, ...]
    dropout: bool
    dtype: str  # of the adapters
    quantize: str  # how the blocks' frozen matrices are stored


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    n_layers: int
    hidden_sz: int
    inter_sz: int
    n_q_heads: int
    n_kv_heads: int
    head_dim: int
    vocab_sz: int
    glu: bool
    rotary_embeds: bool
    dropout: bool  # on the output of attention and of the MLP
    tie_embeddings: bool
    attention_dropout: bool
    causal: bool
    norm: str
    norms_per_layer: int  # 1 where attention and the MLP run side by side
    qk_norm: str
    bias: str
    activation: str  # gelu_new is the tanh formula, written out as eight operations
    fused_qkv: bool
    n_positions: int  # the rows of learned tables of positions and token types
    sliding_window: int
    sliding_layers: int
    head: str
    head_bias: bool
    moe: Moe | None
    lora: Lora | None

    @property
    def q_width(self) -> int:
        return self.n_q_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.n_kv_heads * self.head_dim

    @property
    def moe_share(self) -> float:
        """The share of layers with experts, as a whole number of layers makes it."""
        return max(1, round(self.n_layers * self.moe.moe_frequency)) / self.n_layers if self.moe else 0.0


@dataclass(frozen=True, slots=True)
class Data:
    gbs: int  # sequences in a step, over all devices
    seqlen: int
    microbatch_sz: int


@dataclass(frozen=True, slots=True)
class Hardware:
    node_type: str | None
    device: str
    num_devices: int
    devices_per_node: int
    inter_node_gbit_s_per_device: float
    intra_node_gbyte_s: float
    memory_gb: float
    memory_bw_gbyte_s: float | None


@dataclass(frozen=True, slots=True)
class Precision:
    compute: str
    params: str
    grads: str
    reduce: str
    master_weights: bool
    autocast: bool

    @property
    def width(self) -> int:
        """The bytes of an activation. With fp8 only the matmuls' inputs are narrower."""
        return max(DTYPE_BYTES[self.compute], 2)


@dataclass(frozen=True, slots=True)
class Performance:
    activation_checkpointing_type: str
    attention: str
    compile: bool
    chunked_loss: bool
    offload_activations: bool
    framework: str
    deepspeed: bool | None  # None leaves it to `frameworks.uses_deepspeed`


@dataclass(frozen=True, slots=True)
class Optimizer:
    optimizer_type: str
    offload: bool
    offload_params: bool
    fused: bool


@dataclass(frozen=True, slots=True)
class Parallelism:
    tp: int
    pp: int
    cp: int
    dp: int
    ep: int
    etp: int
    vpp: int
    sp: bool
    zero_level: int
    n_param_buckets: int
    bucket_sz: int | None  # DeepSpeed's reduce_bucket_size, in elements
    layers_per_stage: tuple[int, ...] | None

    @property
    def replicas(self) -> int:
        """The devices that hold the same dense weights, which ZeRO shards them over."""
        return self.dp * self.cp

    @property
    def expert_replicas(self) -> int:
        return self.dp * self.cp * self.tp // (self.ep * self.etp)


@dataclass(frozen=True, slots=True)
class Spec:
    model: Model
    data: Data
    hardware: Hardware
    precision: Precision
    performance: Performance
    optimizer: Optimizer
    parallelism: Parallelism

    @property
    def micro_batches(self) -> int:
        return self.data.gbs // (self.parallelism.dp * self.data.microbatch_sz)

    @property
    def tokens(self) -> float:
        """In one micro-batch on one device."""
        return self.data.microbatch_sz * self.data.seqlen / self.parallelism.cp
