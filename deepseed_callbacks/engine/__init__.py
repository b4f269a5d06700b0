"""The code on the training thread that takes each step through its life cycle."""
