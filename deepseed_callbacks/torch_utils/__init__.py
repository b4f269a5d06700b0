"""Helpers for torch's devices, hooks, tensors and modules."""
