"""From a kernel spec to a cubin. The build imports this layer too, so it must not need JAX."""
