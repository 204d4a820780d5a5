"""Plain values that the other layers pass around. Standard library only."""
