"""Reads the tensors of public checkpoints."""
