"""Reading stored runs. Nothing here imports torch."""
