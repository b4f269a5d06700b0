"""The bytes per rank that the ZeRO paper predicts (Rajbhandari et al., 2020, section 5), to compare with ours."""

from __future__ import annotations

from collections.abc import Sequence


def predicted_bytes(
    sizes: Sequence[tuple[int, bool]], stage: int, ranks: int, element_bytes: int, has_masters: bool, optimizer: object
) -> dict[str, float]:
    """The bytes of parameters, gradients and optimizer state on each rank, at a ZeRO stage.

    ``sizes`` has each parameter's element count and whether it is trainable. With ``has_masters``, the optimizer keeps
    an fp32 master weight and two fp32 moments, which make 12 bytes for each element.
    """
    total, trained = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
    predicted = {
        "parameters_bytes": element_bytes * total / (ranks if stage >= 3 else 1),
        "gradients_bytes": element_bytes * trained / (ranks if stage >= 2 else 1),
    }
    name = type(optimizer).__name__
    if name in ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"):  # the paper's figure is for Adam's two moments
        predicted["optimizer_bytes"] = (
            (12 if has_masters else 2 * element_bytes) * trained / (ranks if stage >= 1 else 1)
        )
    return predicted
