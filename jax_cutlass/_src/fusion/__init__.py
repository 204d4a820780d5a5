"""From an epilogue's jaxpr to the part of it that a kernel can run."""
