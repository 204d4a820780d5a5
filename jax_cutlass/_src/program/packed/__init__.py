"""Runs a traced program on quantised arrays, and keeps them packed wherever it can."""
