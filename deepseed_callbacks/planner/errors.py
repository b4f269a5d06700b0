"""The planner's only exception type."""


class PlanError(ValueError):
    """A configuration that cannot be planned. The message names the field and the fix."""
