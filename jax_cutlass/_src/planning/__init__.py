"""From a contraction to a plan: pure functions of the problem and the card."""
