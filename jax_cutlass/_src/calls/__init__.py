"""From the arguments of a public function to the operands and parameters of a primitive."""
