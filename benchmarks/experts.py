"""Times expert layers, router included. docs/performance.md describes the method."""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

import jax_cutlass as jc
from benchmarks import command
from benchmarks.programs import bf16, experts, f32
from benchmarks.timeline import busy_seconds, record
from benchmarks.timing import PROFILE_SECONDS, WORKING_BYTES, floor_here
from benchmarks.whole import Runner, difference

_TOLERANCE = 0.02
_SAMPLES = 5
HEADER = """\
| Layer | Tokens, width, expert width | Ours, µs | TFLOP/s | Speedup | Temporaries, MB |
|---|---|--:|--:|--:|--:|"""


class Layer(NamedTuple):
    tokens: int
    width: int
    hidden: int
    floor: float
    is_step: bool = False  # It also computes all gradients.
    experts: int = 128
    top: int = 8
    codes: str | None = None  # Our experts are quantised to these, in groups of 128.

    @property
    def flops(self) -> int:
        return (18 if self.is_step else 6) * self.tokens * self.top * self.width * self.hidden

    @property
    def sets(self) -> int:
        """Returns how many sets of arrays one call works through, so that L2 cannot keep them."""
        used = min(self.tokens * self.top, self.experts)
        share = jnp.iinfo(self.codes).bits / 16 if self.codes else 1
        each = 6 * self.width * (share * used * self.hidden + self.tokens)
        return math.ceil(WORKING_BYTES / each)


LAYERS = {
    "experts-fine": Layer(24576, 1536, 256, 1.30),
    "experts-fine-step": Layer(24576, 1536, 256, 2.0, is_step=True),
    "experts-mid": Layer(8192, 2048, 768, 1.12),
    "experts-mid-step": Layer(8192, 2048, 768, 1.40, is_step=True),
    "experts-wide": Layer(16384, 4096, 1024, 1.10),
    "experts-wide-step": Layer(16384, 4096, 1024, 1.35, is_step=True),
    "experts-decode-1": Layer(1, 2048, 768, 1.40),
    "experts-decode-16": Layer(16, 2048, 768, 1.02),
    "serving-experts-1": Layer(1, 2048, 768, 1.9, codes="int4"),
    "serving-experts-16": Layer(16, 2048, 768, 2.4, codes="int4"),
}


def _with_moe(p: Any, x: jax.Array, top: int) -> jax.Array:
    weights, chosen = jax.lax.top_k(jax.nn.softmax((x @ p["router"]).astype(f32)), top)
    return jc.moe(x, chosen, weights, (p["gate"], p["up"]), p["down"])


def contenders(layer: Layer) -> list[Callable[..., Any]]:
    """Returns plain JAX under `accelerate`, `jc.moe`, and the baseline with `jc.ragged_dot`."""

    def on_each_set(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
        def run(p: Any, x: jax.Array, cotangent: jax.Array) -> Any:
            if not layer.is_step:
                return fn(p, x, layer.top)
            y, pull_back = jax.vjp(lambda p, x: fn(p, x, layer.top), p, x)
            return y, pull_back(cotangent)

        return lambda sets: [run(*own) for own in sets]

    baseline = functools.partial(experts, ragged_dot=jc.ragged_dot)
    return [jc.accelerate(on_each_set(experts)), on_each_set(_with_moe), on_each_set(baseline)]


@functools.partial(jax.jit, static_argnums=0)
def _random_set(layer: Layer, key: jax.Array) -> Any:
    count, d, h = layer.experts, layer.width, layer.hidden
    shapes = {"router": (d, count), "gate": (count, d, h), "up": (count, d, h)}
    shapes["down"] = (count, h, d)
    *keys, first, second = jax.random.split(key, len(shapes) + 2)
    p = {
        name: jax.random.normal(own, shape, bf16) * shape[-2] ** -0.5
        for own, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    if layer.codes:
        p = jc.quantize_tree(p, layer.codes, (128, 1), where=lambda _, matrices: matrices.ndim > 2)
    return p, *(jax.random.normal(own, (layer.tokens, d), bf16) for own in (first, second))


def random_sets(layer: Layer) -> list[Any]:
    like = layer._replace(floor=0, is_step=False)
    return [_random_set(like, jax.random.key(seed)) for seed in range(layer.sets)]


def arguments(sets: Sequence[Any]) -> list[Any]:
    """Returns each contender's sets. The baseline has quantised experts' values in bfloat16."""

    def is_quantized(node: Any) -> bool:
        return isinstance(node, jc.QuantizedArray)

    def values(node: Any) -> Any:
        return node.dequantize() if is_quantized(node) else node

    return [sets, sets, jax.tree.map(values, sets, is_leaf=is_quantized)]


def with_types(layer: Layer) -> list[tuple[Callable[..., Any], Any]]:
    """Returns each contender with the types of its sets."""
    types = jax.eval_shape(lambda: arguments(random_sets(layer)))
    return list(zip(contenders(layer), types, strict=True))


def check(name: str, programs: Sequence[Compiled], sets: Sequence[Any]) -> None:
    """A near tie may change an expert, so here the router's scores are exact in bfloat16."""
    router = jnp.eye(LAYERS[name].width, LAYERS[name].experts, dtype=bf16)
    exact = [[(p | {"router": router}, *xs) for p, *xs in own] for own in sets]
    expected = jax.tree.leaves(programs[-1](exact[-1]))
    for program, own in zip(programs[:-1], exact, strict=False):
        worst = float(np.max([*map(difference, jax.tree.leaves(program(own)), expected)]))
        if not worst < _TOLERANCE:
            raise RuntimeError(f"{name}: a result differs from the baseline's by {worst:.2g}")


def measure(
    name: str, programs: Sequence[Compiled], seconds: float, *, profiles: bool = False
) -> dict[str, Any]:
    """Returns the contenders' figures, from samples that take so many seconds."""
    sets = arguments(random_sets(LAYERS[name]))
    check(name, programs, sets)
    runner, calls = Runner([]), list(map(functools.partial, programs, sets))
    times = runner.median_seconds(calls, seconds, _SAMPLES, warm_up=4)
    on_device = [busy_seconds(record(functools.partial(runner.seconds, x, 8))) / 8 for x in calls]
    wall, device = ([1e6 * x / LAYERS[name].sets for x in own] for own in (times, on_device))
    memories: list[Any] = [program.memory_analysis() for program in programs]
    return {
        "name": name,
        "microseconds": device if device[0] < 1e6 * PROFILE_SECONDS else wall,
        "wall_microseconds": wall,
        "temporary_bytes": [memory.temp_size_in_bytes for memory in memories],
        "kernels": list(map(runner.kernel_milliseconds, calls)) if profiles else [],
    }


def table_line(figures: dict[str, Any]) -> str:
    """Brackets hold the baseline's time and memory, and the speedup of `jc.moe`."""
    layer, (ours, moe, baseline) = LAYERS[figures["name"]], figures["microseconds"]
    own_bytes, _, baseline_bytes = (size / 1e6 for size in figures["temporary_bytes"])
    cells = (
        f"{layer.tokens}, {layer.width}, {layer.hidden}",
        f"{ours:.0f} ({baseline:.0f})",
        f"{layer.flops / ours / 1e6:.0f}",
        f"{baseline / ours:.2f} ({baseline / moe:.2f})",
        f"{own_bytes:.1f} ({baseline_bytes:.1f})",
    )
    return f"| {figures['name']} | {' | '.join(cells)} |"


def misses_its_floor(figures: dict[str, Any]) -> bool:
    name, times, sizes = figures["name"], figures["microseconds"], figures["temporary_bytes"]
    is_slow = round(times[-1] / times[0], 2) < (floor_here(name, LAYERS[name].floor) or 0)
    return bool(is_slow or sizes[0] > sizes[-1])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.25, help="of each sample")
    rows = command.run(
        parser,
        kind="layer",
        names=LAYERS,
        output=Path("build/experts.json"),
        header=HEADER,
        contenders=lambda name: with_types(LAYERS[name]),
        compile_contender=lambda _, own: jax.jit(own[0]).lower(own[1]).compile(),
        measure=lambda name, own, args: measure(name, own, args.seconds, profiles=args.profile),
        table_line=table_line,
    )
    if missed := [row["name"] for row in rows if misses_its_floor(row)]:
        raise SystemExit(f"under their floors, or over the baseline's memory: {', '.join(missed)}")


if __name__ == "__main__":
    main()
