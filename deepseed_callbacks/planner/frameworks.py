"""What each training framework does differently: which tensors it keeps, and which kernels it has."""

from __future__ import annotations

from dataclasses import dataclass

from .spec import Spec


@dataclass(frozen=True)
class Framework:
    loss_peak_bytes: int  # for each logit, while the loss's gradient is formed
    fused_norms: bool = False  # one kernel, which keeps no fp32 copy
    fused_mlp: bool = False  # one kernel for the activation and the gate's product
    saves_gathered_input: bool = False  # under sequence parallelism a matmul's whole input is kept, not gathered again
    persistent_grad_buffer: bool = False  # one buffer that is zeroed, never freed
    keeps_16bit_grads: bool = False  # 16-bit gradients stay beside their fp32 sums
    uses_record_stream: bool = False  # a collective's buffer is not reused until the device has caught up with the host
    balances_stages_by_flops: bool = False  # pipeline stages are cut by FLOPs, the head's included
    transformer_engine: bool = False  # Transformer Engine: cuDNN attention, and collectives that overlap the matmuls


FRAMEWORKS = {
    # The fp32 log-probabilities, their gradient, and the logits' gradient.
    "transformers": Framework(loss_peak_bytes=12),
    # The same, and the 16-bit logits.
    "torchtitan": Framework(loss_peak_bytes=14, saves_gathered_input=True),
    # One fp32 copy, which turns into the gradient in place, and its 16-bit cast.
    "megatron": Framework(6, fused_norms=True, fused_mlp=True, persistent_grad_buffer=True, transformer_engine=True),
    # The 16-bit logits, their fp32 cast, and its shifted copy.
    "nanotron": Framework(
        10,
        fused_norms=True,
        persistent_grad_buffer=True,
        keeps_16bit_grads=True,
        uses_record_stream=True,
        balances_stages_by_flops=True,
    ),
}


def uses_deepspeed(spec: Spec) -> bool:
    """Unless the configuration says: the Trainer gets offload, master weights, ZeRO-1 and ZeRO-2 from DeepSpeed.

    Sharded fp32 weights with narrower compute, and sharded 16-bit weights with no masters, are FSDP's.
    """
    precision, stage = spec.precision, spec.parallelism.zero_level
    if spec.performance.deepspeed is not None or spec.performance.framework != "transformers":
        return bool(spec.performance.deepspeed)
    if precision.params != "fp32":
        return precision.master_weights or spec.optimizer.offload
    return spec.optimizer.offload or stage in (1, 2) or (stage == 3 and precision.compute == "fp32")
