"""Quantised arrays: their codes, their scales, and the checkpoints that they come from."""
