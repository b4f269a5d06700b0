import pandas as pd

LIGHT = {"every": "auto", "strict": True, "sinks": []}
NEVER_LIGHT = LIGHT | {"every": 16}
COUNTED = ["train/loss", "progress/tokens", "throughput/padding_fraction"]


def light_steps(run):
    return run.scalars.index[run.scalars["time/backward_ms"].isna()].tolist()


def assert_same(run, reference, keys):
    """On every step, of which some must have been light."""
    assert light_steps(run) and not light_steps(reference)
    pd.testing.assert_frame_equal(run.scalars[keys], reference.scalars[keys], rtol=1e-6)


def found(run):
    return [(alert.kind, alert.step, alert.layer) for alert in run.alerts]
