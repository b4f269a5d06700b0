"""Carrying each rank's readings to rank 0, with no collective."""
