"""`python -m jax_cutlass` checks and times the kernels on this machine's GPU."""

from jax_cutlass._src.check.command import main

if __name__ == "__main__":
    main()
