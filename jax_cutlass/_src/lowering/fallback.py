"""What the caller hears when a product goes to XLA."""

import functools
import warnings


def announce_fallback(reason: str, *, kernel_required: bool, batch_invariant: bool) -> None:
    if kernel_required:
        raise ValueError(
            f'implementation="cuda" has no kernel for this product: {reason}; '
            "leave implementation out to let XLA run it"
        )
    if batch_invariant:
        warn_once(f"this product: {reason}")


@functools.cache
def warn_once(work: str) -> None:
    warnings.warn(f"batch_invariant=True is not guaranteed, because XLA runs {work}", stacklevel=1)
