"""From a traced product to a custom call, or to XLA's own product."""
