"""The settings that `zero_cases` runs, in a separate module so that listing them does not import DeepSpeed."""

SHAPE, ACCUMULATION, BUCKET = (2, 32), 2, 20_000

_SETUPS = [
    *((stage, dtype, "plain") for stage in range(4) for dtype in ("bf16", "fp32")),
    *((stage, "bf16", "offload") for stage in (1, 2, 3)),
    (2, "fp16", "offload"),
    (1, "bf16", "fp32-sums"),
]
ENGINES = {f"zero{stage}-{dtype}-{extras}": (stage, dtype, extras) for stage, dtype, extras in _SETUPS}
