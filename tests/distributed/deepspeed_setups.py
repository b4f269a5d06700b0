"""The set-ups that `deepspeed_cases` runs, apart from it so that naming them does not import DeepSpeed."""

from importlib.metadata import version

IS_0_16 = version("deepspeed").startswith("0.16.")  # the oldest that is supported
FP32_ACCUMULATION = {"data_types": {"grad_accum_dtype": "fp32"}}

ENGINES = {
    f"zero{stage}-{dtype or 'fp32'}{'-offload' * offload}": {"stage": stage, "offload": offload}
    | ({"dtype": dtype} if dtype else {})
    for stage in range(4)
    for dtype in (None, "bf16", "fp16")
    for offload in (False, True)
    if stage or not offload
} | {
    "zero2-round-robin": {"stage": 2, "zero": {"round_robin_gradients": True}},
    "zero2-round-robin-offload": {"stage": 2, "offload": True, "zero": {"round_robin_gradients": True}},
    "zero2-overlap": {"stage": 2, "zero": {"overlap_comm": True, "contiguous_gradients": False}},
    "zero2-unmanaged": {"stage": 2, "managed_gradient_accumulation": False},
    "zero3-sub-groups": {"stage": 3, "zero": {"sub_group_size": 300}},
    "zero1-bf16-fp32-accumulation": {"stage": 1, "dtype": "bf16", **FP32_ACCUMULATION},
    "zero2-bf16-fp32-accumulation": {"stage": 2, "dtype": "bf16", **FP32_ACCUMULATION},
}

# Bytes per parameter on each of two ranks: parameters, gradients, and masters + Adam + staging.
MEMORY = {
    "memory-bf16-0": ({"stage": 0, "dtype": "bf16"}, (2, 2, 4 + 8)),
    "memory-bf16-1": ({"stage": 1, "dtype": "bf16"}, (2, 1, 2 + 4)),
    "memory-bf16-2": ({"stage": 2, "dtype": "bf16"}, (2, 1, 2 + 4)),
    "memory-bf16-3": ({"stage": 3, "dtype": "bf16"}, (1, 1, 2 + 4)),
    "memory-bf16-1-fp32-accumulation": ({"stage": 1, "dtype": "bf16", **FP32_ACCUMULATION}, (2, 6, 2 + 4)),
    "memory-bf16-1-offload": ({"stage": 1, "dtype": "bf16", "offload": True}, (2, 2, 2 + 4 + 1.5)),
    "memory-bf16-2-offload": ({"stage": 2, "dtype": "bf16", "offload": True}, (2, 3, 2 + 4 + 1.5)),
    "memory-bf16-3-offload": ({"stage": 3, "dtype": "bf16", "offload": True}, (1, 3, 2 + 4)),
    "memory-fp32-0": ({"stage": 0}, (4, 4, 8)),
    "memory-fp32-1": ({"stage": 1}, (4, 2, 2 + 4)),
    "memory-fp32-2": ({"stage": 2}, (4, 2, 2 + 4)),
    "memory-fp32-3": ({"stage": 3}, (2, 2, 4)),
}
if IS_0_16:
    _HELD_BY_0_16 = {
        "memory-bf16-0": (2, 2 + 4, 2 + 4),  # it accumulates in fp32, and partitions the masters and Adam's state
        "memory-bf16-1-offload": (2, 3, 2 + 4 + 0.5),  # no 16-bit buffer for copying the updated weights to the device
        "memory-bf16-2-offload": (2, 3, 2 + 4 + 0.5),
        "memory-bf16-3": (1 + 2 / 8, 1, 2 + 4),  # the first of the 8 layers stays gathered until the update
        "memory-bf16-3-offload": (1 + 2 / 8, 3, 2 + 4),
        "memory-fp32-3": (2 + 4 / 8, 2, 2 + 4),  # and its masters are a copy even in fp32
    }
    MEMORY |= {name: (MEMORY[name][0], held) for name, held in _HELD_BY_0_16.items()}

FRAMEWORKS = {
    f"{driver}-{'ddp' if stage is None else f'zero{stage}'}": (driver, stage)
    for driver in ("accelerate", "trainer", "lightning")
    for stage in (None, 0, 1, 2, 3)
}
