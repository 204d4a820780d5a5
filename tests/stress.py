"""The programs of test_stress.py. Each needs a process of its own."""

import collections
import functools
import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass._src.kernels.families import simt
from jax_cutlass._src.kernels.families.hopper import TILES as HOPPER_TILES
from tests import emulator
from tests.footprint import footprint
from tests.ragged import ragged_dot
from tests.support import (
    ON_GPU,
    assert_equal,
    exact,
    hopper,
    matmul,
    only_plans,
    semiring,
    tiled,
    values,
)

THREADS = 8


def plain(number):
    """Each of these gives a function, its arguments and its result. XLA has nothing to add."""
    a, b = values("bfloat16", 8 + number, 64), values("bfloat16", 64, 72, seed=number)
    return lambda a, b: matmul(a, b), (a, b), exact(a) @ exact(b)


def fused(number):
    _, (a, b), product = plain(number)
    bias = values("float32", 72, seed=number)

    def layer(a, b, bias):
        return matmul(a, b, epilogue=lambda acc: abs(acc + bias) * number)

    return layer, (a, b, bias), abs(product + bias) * number


def ragged(number):
    _, (a, b), product = plain(number)
    sizes, signs = np.int32([5, 3 + number]), np.repeat([[1], [-1]], [5, 3 + number], 0)
    return lambda *args: ragged_dot(*args), (a, np.stack([b, -b]), sizes), product * signs


def shortest(number):
    a, b = values("float32", 8 + number, 8), values("float32", 8, 12, seed=number)
    paths = functools.partial(semiring, multiply=lambda x, y: x + y + number, reduce="min")
    return paths, (a, b), (a[:, :, None] + b).min(1) + number


def deep(number):
    """Its K is split, so it has a workspace."""
    a, b = values("float32", 8, 4096 + number), values("float32", 4096 + number, 12)
    return lambda a, b: matmul(a, b), (a, b), a @ b


def check(function, arguments, expected):
    result = np.asarray(function(*arguments))
    assert_equal(result, expected.astype(result.dtype))


def threads(rounds, launches):
    """Eight threads trace, compile and run at once, from before the first kernel is known."""
    kinds, barrier = (plain, fused, ragged, shortest, deep), threading.Barrier(THREADS, timeout=200)
    shared = [jax.jit(kind(0)[0]) for kind in kinds]

    def work(thread):
        barrier.wait()
        for step in range(int(rounds)):
            index = (thread + step) % len(kinds)
            function, *own = kinds[index](1 + thread + THREADS * step)
            _, *common = kinds[index](0)
            check(function, *own)  # Eagerly.
            jitted = jax.jit(function)
            for _ in range(int(launches)):
                check(jitted, *own)
                check(shared[index], *common)

    # jaxlib makes an iterator's type in its first call, and crashes if two threads meet there.
    jax.jit(lambda x: x + 1)(np.ones(3, "float32"))
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(THREADS) as pool:
        print(len(list(pool.map(work, range(THREADS)))), "threads were right")


def many_programs(count):
    """Prints what stays of each program: of ours, and of two controls."""
    kinds, numbers = (plain, fused, ragged, shortest), itertools.count()
    count, kept = int(count), []
    wanted = (hopper(HOPPER_TILES[-1]), tiled(next(iter(simt.TILES[1]))))

    def ours(number):
        function, *rest = kinds[number % len(kinds)](number // len(kinds))
        check(compiled := jax.jit(function).lower(*rest[0]).compile(), *rest)
        return compiled

    def of_xla(number):
        a = values("float32", 8 + number // len(kinds), 8)
        check(jax.jit(lambda a: a + number), (a,), a + number)

    def growth(run, count, keep=0):
        before = footprint()
        kept.append(collections.deque(pool.map(run, itertools.islice(numbers, count)), keep))
        return {name: (size - before[name]) / count for name, size in footprint().items()}

    # The same few kernels serve all sizes. XLA compiles for a GPU slowly, but in parallel.
    with only_plans(lambda plan: any(fits(plan) for fits in wanted)), ThreadPoolExecutor(4) as pool:
        list(pool.map(ours, itertools.islice(numbers, 8 + count // 20)))
        list(pool.map(of_xla, range(8)))
        found = {"dropped": growth(ours, count), "xla": growth(of_xla, count // 5)}
        few = max(8, count // 5)  # Enough to stand out from what XLA frees late.
        found["kept"] = growth(ours, few, keep=few)
    print(json.dumps(found))


def out_of_memory():
    """XLA's pool must be small. The result fits into it, but not beside the other array."""
    size = jax.devices()[0].memory_stats()["bytes_limit"] * 6 // 10
    a, b = jax.device_put([np.ones((size // 2**15, 8), "float32"), np.ones((8, 2**13), "float32")])
    product = jax.jit(lambda a, b: matmul(a, b))
    other = jnp.zeros(size, "uint8").block_until_ready()
    with pytest.raises(Exception, match=r"RESOURCE_EXHAUSTED|Out of memory"):
        product(a, b).block_until_ready()
    check(*fused(3))
    other.delete()
    assert (np.asarray(product(a, b)) == 8).all()
    print("recovered")


if __name__ == "__main__":
    if not ON_GPU:
        emulator.install()
    globals()[sys.argv[1]](*sys.argv[2:])
