"""Times tracing and compiling with and without `accelerate`, each in a fresh process."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax

from benchmarks.programs import PROGRAMS
from benchmarks.whole import compile_program, contenders

CEILING = 1.25


def cold_seconds(name: str, contender: int) -> float:
    """Returns the time from the function to its executable, with no kernel in any cache."""
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own.
    jax.devices()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAX_CUTLASS_CACHE_DIR"] = directory
        start = time.perf_counter()
        compile_program(name, contenders(name)[contender])
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(PROGRAMS)}")
    names = parser.parse_args().names or list(PROGRAMS)
    if unknown := set(names) - PROGRAMS.keys():
        parser.error(f"no program is named {min(unknown)!r}")
    print("| Program | Ours, s | XLA, s | Ratio |", "|---|--:|--:|--:|", sep="\n")
    ratios = {}
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        # A first process brings the compilers' libraries from the disk into memory.
        pool.submit(cold_seconds, "program-encoder", 0).result()
        for name in names:
            ours, theirs = pool.map(cold_seconds, [name] * 2, range(2))
            ratios[name] = ours / theirs
            print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ratios[name]:.2f} |", flush=True)
    if slow := [name for name, ratio in ratios.items() if ratio > CEILING]:
        raise SystemExit(f"over {CEILING} times XLA's time: {', '.join(slow)}")


if __name__ == "__main__":
    main()
