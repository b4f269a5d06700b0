"""Where records go: the run log, the console, TensorBoard, experiment trackers and `deepseed serve`."""
