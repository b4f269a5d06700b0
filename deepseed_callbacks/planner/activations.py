"""The bytes that autograd keeps for each token, tensor by tensor."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from .frameworks import FRAMEWORKS
from .hardware import CPU
from .spec import DTYPE_BYTES, Model, Performance, Precision, Spec
from .weights import Matrix, layer_matrices, tp_shard_count

_LOSS_CHUNKS = 8  # of a chunked loss


@dataclass(frozen=True, slots=True)
class Activations:
    """For each token on one device."""

    layer: float  # what a layer keeps when nothing is recomputed
    saved: float  # what it keeps under the chosen checkpointing
    scores: float  # the part of `layer` that is attention's score matrix
    layer_input: float  # its input
    backward_temporaries: float  # the gradients and gathered inputs that are alive at once in its backward
    embedding: float
    head: float  # with the loss
    logits: float  # beyond `head`, until the forward returns
    loss_temporaries: float  # beyond `head`, as the loss's gradient is formed


def activations_per_token(spec: Spec) -> Activations:
    layout = spec.parallelism
    on_cpu = spec.hardware.device == CPU
    return _cached_activations(
        spec.model, spec.precision, spec.performance, spec.data.seqlen, layout.tp, layout.sp, on_cpu
    )


@lru_cache(maxsize=1024)
def _cached_activations(
    model: Model, precision: Precision, performance: Performance, seqlen: int, tp: int, sp: bool, on_cpu: bool
) -> Activations:
    return _ActivationCounter(model, precision, performance, seqlen, tp, sp, on_cpu).count()


class _ActivationCounter:
    def __init__(
        self, model: Model, precision: Precision, performance: Performance, seqlen: int, tp: int, sp: bool, on_cpu: bool
    ) -> None:
        self.model, self.performance, self.seqlen, self.tp, self.on_cpu = model, performance, seqlen, tp, on_cpu
        self.framework = FRAMEWORKS[performance.framework]
        self.base_trains = model.lora is None  # a frozen matmul or scale keeps no input
        self.autocast = precision.autocast
        self.width = precision.width
        self.residual_width = max(DTYPE_BYTES[precision.params], self.width) if self.autocast else self.width
        self.upcast_width = 4 if self.autocast and not on_cpu else 0  # CUDA runs layer_norm, softmax and pow in fp32
        self.normed_width = (
            max(self.residual_width, self.upcast_width) if model.norm == "layer" else self.residual_width
        )
        if not model.causal:  # an encoder's norms are on the residual stream itself
            self.residual_width = self.normed_width
        self.mask_width = self.width if on_cpu else 1  # of a dropout
        self.local_hidden = model.hidden_sz / (tp if sp else 1)  # the residual stream between the parallel matmuls
        self.matmul_input_size = model.hidden_sz if self.framework.saves_gathered_input else self.local_hidden
        self.q_size = model.q_width / tp
        self.kv_size = model.kv_width / min(tp, model.n_kv_heads)

    def norm(self, size: float, width: int) -> float:
        if self.framework.fused_norms or self.performance.compile:
            return size * width
        if self.model.norm == "layer":
            return size * max(width, self.upcast_width)
        return size * (4 + width * self.base_trains)  # an fp32 copy, and the normalised value for the scale's gradient

    def saved_inputs(self, consumers: list[Matrix], size: float, width: int, already_saved: bool = False) -> float:
        """What the matmuls that read one tensor keep of it. Each cast or dropout makes a copy of its own."""
        lora, total, shared = self.model.lora, 0.0, False
        recast = self.autocast and width != self.width and not self.performance.compile
        if self.base_trains:
            total, shared = (size * self.width * len(consumers), False) if recast else (0.0, bool(consumers))
        for matrix in consumers:
            if lora and matrix.lora_rank:
                adapter_width = self.width if self.autocast else DTYPE_BYTES[lora.dtype]
                copied = recast or DTYPE_BYTES[lora.dtype] != width
                if lora.dropout or (copied and not self.performance.compile):
                    total += size * adapter_width
                else:
                    shared = True
                total += matrix.lora_rank * adapter_width + lora.dropout * size * (
                    DTYPE_BYTES[lora.dtype] if self.on_cpu else 1
                )
        return total + size * self.width * (shared and not already_saved)

    def attention_is_fused(self) -> bool:
        """Whether attention keeps no score matrix. The CPU's fused kernel has no dropout."""
        return self.performance.attention == "flash" and not (self.on_cpu and self.model.attention_dropout)

    def scores(self) -> float:
        if self.attention_is_fused():
            return 0.0
        model, width = self.model, self.width
        if self.performance.attention == "flash":  # the CPU's fallback works in fp32
            return 12 * model.n_q_heads / self.tp * self.seqlen
        upcasts = model.rotary_embeds and not self.framework.fused_norms
        softmax_width = 4 if upcasts else max(width, self.upcast_width)
        after_softmax_width = self.mask_width + width if model.attention_dropout else width * (softmax_width != width)
        return (softmax_width + after_softmax_width) * model.n_q_heads / self.tp * self.seqlen

    def attention(self, output: list[Matrix]) -> float:
        model, width, fused = self.model, self.width, self.attention_is_fused()
        if fused:
            total = width * (2 * self.q_size + 2 * self.kv_size) + 4 * model.n_q_heads / self.tp
            if model.fused_qkv and model.rotary_embeds and not self.framework.fused_norms:
                # the values are a view that keeps the unrotated pair alive
                total += width * (self.q_size + self.kv_size)
        else:
            total = 3 * self.q_size * (4 if self.performance.attention == "flash" else width)
        if model.qk_norm != "none":
            total += self.norm(self.q_size + self.kv_size, width)
        return total + self.saved_inputs(output, self.q_size, width, already_saved=fused)

    def mlp(self, down: Matrix, size: float) -> float:
        """From the first matmul's output to the last one's input."""
        model, width = self.model, self.width
        if self.framework.fused_mlp or self.performance.compile:
            return size * width * (1 + model.glu) + self.saved_inputs([down], size, width)
        output_width, saved_width = width, {"relu": 0}.get(model.activation, width)
        if model.activation == "gelu_new" and not self.framework.fused_norms:
            output_width = max(width, self.upcast_width)
            saved_width = 3 * output_width + width  # x for the cube, the tanh, 1 + tanh, and x / 2
        if model.glu:
            return size * (saved_width + output_width + width) + self.saved_inputs([down], size, output_width)
        relu = model.activation == "relu"  # keeps its output, which is the matmul's input
        return size * (saved_width + width * relu) + self.saved_inputs([down], size, output_width, already_saved=relu)

    def layer(self) -> float:
        model, width, all_matrices = self.model, self.width, layer_matrices(self.model)
        dense = [matrix for matrix in all_matrices if not matrix.is_expert]
        into_attention = [matrix for matrix in dense if matrix.name in ("q", "k", "v", "qkv")]
        into_mlp = [matrix for matrix in dense if matrix.name in ("gate", "up", "router")]
        groups = [into_attention + into_mlp] if model.norms_per_layer == 1 else [into_attention, into_mlp]
        total = model.norms_per_layer * self.norm(self.local_hidden, self.residual_width)
        total += sum(self.saved_inputs(consumers, self.matmul_input_size, self.normed_width) for consumers in groups)
        total += self.attention([matrix for matrix in dense if matrix.name == "o"]) + self.scores()
        total += model.dropout * 2 * self.local_hidden * self.mask_width
        for down in (matrix for matrix in all_matrices if matrix.name == "down"):
            total += down.layer_fraction * self.rows_per_token(down) * self.mlp(down, down.in_features / self.tp)
        if model.moe:
            # Each token is copied for its experts, and their outputs are kept for the routing weights' gradient.
            outputs = 1 if self.framework.fused_mlp else 2  # sorted by expert, and by token again
            copies = model.moe.experts_per_token * model.moe.capacity_factor * (outputs + self.base_trains)
            total += model.moe_share * (copies * width * self.local_hidden + 4 * model.moe.n_experts / self.tp)
        return total

    def rows_per_token(self, matrix: Matrix) -> float:
        """The rows that a matrix is given for each token."""
        return matrix.uses_per_token * self.model.moe.capacity_factor if matrix.is_expert and self.model.moe else 1.0

    def saved_with_checkpointing(self, layer: float) -> float:
        kind, width = self.performance.activation_checkpointing_type, self.width
        if kind == "full":
            return self.local_hidden * self.residual_width
        if kind == "selective_op":  # the input, attention's output, the reduced output, and every other matmul's
            outputs = sum(
                matrix.layer_fraction * self.rows_per_token(matrix) * self.output_size(matrix)
                for matrix in selective_op_saved_matrices(self.model)
            )
            reduced = 2 * self.local_hidden * (self.tp > 1)
            return min(layer, self.local_hidden * self.residual_width + width * (self.q_size + outputs + reduced))
        return layer - self.scores() if kind == "selective" else layer

    def output_size(self, matrix: Matrix) -> float:
        return (
            self.local_hidden
            if matrix.row_parallel
            else matrix.out_features / tp_shard_count(self.model, matrix, self.tp, self.tp)
        )

    def head(self) -> tuple[float, float]:
        """What the head and the loss keep, and what more they need at their peak."""
        model, width = self.model, self.width
        total = self.norm(self.local_hidden, self.residual_width)
        if model.head == "classifier":
            return total, 0.0
        total += self.base_trains * width * self.matmul_input_size
        if model.head == "masked_lm":  # a transform with its activation, and the embeddings' norm
            total += self.local_hidden * width * (1 + self.base_trains) + self.base_trains * self.norm(
                self.local_hidden, self.residual_width
            )
        logits = model.vocab_sz / self.tp
        loss_width = 4 if model.causal or self.autocast else width  # BERT's loss does not cast to fp32 itself
        peak_width = self.framework.loss_peak_bytes * loss_width / 4
        if self.performance.chunked_loss:  # the logits are formed one chunk at a time, and never kept
            return total, peak_width * logits / _LOSS_CHUNKS
        return total + loss_width * logits, (peak_width - loss_width) * logits

    def count(self) -> Activations:
        model, layer = self.model, self.layer()
        head, loss_temporaries = self.head()
        widest = max(
            self.rows_per_token(matrix) * matrix.in_features
            for matrix in layer_matrices(model)
            if matrix.name == "down"
        )
        mlp_gradients = self.width * widest / self.tp * (1 + model.glu)
        return Activations(
            layer=layer,
            saved=self.saved_with_checkpointing(layer),
            scores=self.scores(),
            layer_input=self.local_hidden * self.residual_width,
            backward_temporaries=max(mlp_gradients, self.scores()) + self.width * (2 * model.hidden_sz),
            embedding=model.dropout
            * self.base_trains
            * self.local_hidden
            * (self.residual_width if self.on_cpu else 1),
            head=head,
            logits=min(loss_temporaries, (self.width + 4 * (self.width < 4)) * model.vocab_sz / self.tp),
            loss_temporaries=loss_temporaries,
        )


def selective_op_saved_matrices(model: Model) -> list[Matrix]:
    """The matmuls whose outputs per-operation checkpointing keeps: every other one, as in torchtitan."""
    names = ("q", "v", "qkv", "gate", "down") if model.glu else ("q", "v", "qkv", "up")
    return [matrix for matrix in layer_matrices(model) if matrix.name in names]
