"""What the probes share: the step's buffer and timeline, the layer tracer, and the graph and batch readers."""
