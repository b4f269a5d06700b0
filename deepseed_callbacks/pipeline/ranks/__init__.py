"""Carries each rank's metrics to rank 0 through the job's c10d store, with no collective."""
