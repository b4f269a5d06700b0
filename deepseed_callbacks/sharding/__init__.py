"""Finds a rank's weights, gradients and optimizer state under DDP, FSDP and DeepSpeed.

Code that reads those libraries' private state for this purpose belongs here and nowhere else.
"""
