"""The JAX primitives, and their rules for differentiation and batching."""
