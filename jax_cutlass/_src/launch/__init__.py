"""From a plan to the launch record that the FFI handler runs."""
