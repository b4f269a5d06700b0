"""The probes, one measurement each, and their helpers. `base.Probe` lists the events that a probe receives."""
