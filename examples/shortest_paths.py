"""All-pairs shortest paths, by repeated min-plus squaring, checked against SciPy.

If `d` has the shortest paths of at most n edges, the minimum over k of d[i, k] + d[k, j] has those
of at most 2 n.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csgraph

import jax_cutlass as jc


def squared(distances: jax.Array) -> jax.Array:
    return jc.semiring_matmul(distances, distances, multiply=jnp.add, reduce="min")


@jax.jit
def shortest_paths(lengths: jax.Array) -> jax.Array:
    """`lengths` is infinite where there is no edge, and has no cycle of negative length."""
    start = jnp.fill_diagonal(lengths, 0, inplace=False)
    rounds = (len(lengths) - 1).bit_length()
    distances: jax.Array = jax.lax.fori_loop(0, rounds, lambda _, d: squared(d), start)
    return distances


def main() -> None:
    count, rng = 2048 if jax.default_backend() == "gpu" else 200, np.random.default_rng(0)
    # Three edges leave each node on average, so some pairs have no path.
    has_edge = rng.random((count, count)) < 3 / count
    lengths = np.where(has_edge, rng.uniform(1, 10, has_edge.shape), np.inf).astype(np.float32)
    on_device = jnp.asarray(lengths)
    print(jc.explain(squared, on_device))

    shortest_paths(on_device).block_until_ready()
    start = time.perf_counter()
    ours = np.asarray(shortest_paths(on_device))
    middle = time.perf_counter()
    theirs = csgraph.shortest_path(lengths, method="D")
    end = time.perf_counter()

    joined = np.isfinite(theirs)
    print(f"{count} nodes and {has_edge.sum()} edges. {joined.mean():.0%} of pairs have a path.")
    print(f"Squaring took {middle - start:.3f} s, and SciPy's Dijkstra {end - middle:.3f} s.")
    if (np.isfinite(ours) != joined).any():
        raise SystemExit("SciPy finds paths between other pairs.")
    difference = np.abs(ours[joined] - theirs[joined]).max()
    print(f"The distances differ from SciPy's by at most {difference:.1e}.")


if __name__ == "__main__":
    main()
