"""The derivatives of a semiring product."""
