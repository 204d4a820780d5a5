"""The benchmark's rows, by table. Run as a program, it writes saved results into the docs."""

import argparse
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.alternatives import PADDED, PALLAS, TRANSPOSED
from benchmarks.chart import Run, alternative_speedup, machines, read_run
from benchmarks.distribution import figures
from benchmarks.quantized import fp8_blocks, integers, published, weight_only
from benchmarks.ragged import ragged
from benchmarks.rows import BFLOAT16, FLOAT32, TF32, Epilogue, Matmul, Row, fused, plain
from benchmarks.science import THREE_PASSES, semiring, semiring_step, typed

_GELU = Epilogue("bias and exact GELU", lambda acc, bias: jax.nn.gelu(acc + bias, False), ("n",))
_GELU_TANH = Epilogue("bias and tanh GELU", lambda acc, bias: jax.nn.gelu(acc + bias), ("n",))
_SWIGLU = Epilogue("silu(g) * u", lambda gate, up: jax.nn.silu(gate) * up, weights=2)
_SOFTCAP = Epilogue("30 * tanh(acc / 30)", lambda acc: 30 * jnp.tanh(acc / 30))
_RESIDUAL = Epilogue(
    "r + gate * (acc + bias)", lambda acc, r, gate, bias: r + gate * (acc + bias), ("mn", "n", "n")
)
EPILOGUES = (_GELU, _GELU_TANH, _SWIGLU, _SOFTCAP, _RESIDUAL)


def _rbf(matmul: Matmul, a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
    gamma, p, q = jnp.abs(scale) / 64, jnp.sum(a * a, 1, keepdims=True), jnp.sum(b * b, 1)
    return matmul(a, b.T, epilogue=lambda acc: jnp.exp(-gamma * (p + q - 2 * acc)))


def _mlp_step(matmul: Matmul, cotangent: jax.Array, *inputs: jax.Array) -> Any:
    def mlp(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        return matmul(matmul(x, (gate, up), epilogue=_SWIGLU.function), down)

    result, pull_back = jax.vjp(mlp, *inputs)
    return result, pull_back(cotangent)


def _scan(matmul: Matmul, x: jax.Array, weights: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda x, weight: (matmul(x, weight), None), x, weights)[0]


def _scan_step(matmul: Matmul, cotangent: jax.Array, *inputs: jax.Array) -> Any:
    def layer(x: jax.Array, parameters: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        up, up_bias, down, down_bias = parameters
        hidden = matmul(x, up, epilogue=lambda acc: jax.nn.gelu(acc + up_bias))
        return matmul(hidden, down, epilogue=lambda acc: x + (acc + down_bias)), None

    result, pull_back = jax.vjp(lambda x, *stacks: jax.lax.scan(layer, x, stacks)[0], *inputs)
    return result, pull_back(cotangent)


TABLES = {
    "simt": [
        plain(FLOAT32, "simt-8192", (8192, 8192, 8192), 0.96),
        plain(FLOAT32, "simt-4096", (4096, 4096, 4096), 0.93),
        plain(FLOAT32, "simt-2048", (2048, 2048, 2048), 0.93),
        plain(FLOAT32, "simt-1024", (1024, 1024, 1024), 1.02),
        plain(FLOAT32, "simt-odd", (4097, 4095, 4093), 0.94),
        plain(FLOAT32, "simt-long-k", (256, 256, 65536), 0.96),
        plain(FLOAT32, "simt-short-k", (8192, 8192, 64), 1.17),
        plain(FLOAT32, "simt-tall", (262144, 32, 32), 1.08),
        plain(FLOAT32, "simt-rows-16", (16, 4096, 4096), 1.04),
        plain(FLOAT32, "simt-rows-narrow", (64, 1024, 4096)),
        plain(FLOAT32, "simt-batch-128", (128, 128, 128), 1.08, batch=256),
        plain(FLOAT32, "simt-batch-50", (50, 50, 50), 1.18, batch=2048),
        plain(FLOAT32, "simt-batch-32", (32, 32, 32), 1.22, batch=4096),
        plain(FLOAT32, "simt-batch-16", (16, 16, 16), 1.21, batch=16384),
        plain(FLOAT32, "simt-batch-8", (8, 8, 8), 3.96, batch=65536),
        plain(FLOAT32, "simt-batch-3", (3, 3, 3), 1.05, batch=262144),
    ],
    "epilogue": [
        fused(FLOAT32, "epilogue-gelu", _GELU, (8192, 3072, 256), 1.13),
        Row(
            "epilogue-rbf",
            "RBF matrix with its norms, 8192x8192x32",
            2.27,
            FLOAT32,
            ((8192, 32), (8192, 32), ()),
            2 * 8192 * 8192 * 32,
            _rbf,
        ),
        fused(FLOAT32, "epilogue-residual", _RESIDUAL, (8192, 3072, 256)),
        fused(FLOAT32, "epilogue-swiglu", _SWIGLU, (8192, 3072, 256)),
    ],
    "dense": [
        plain(BFLOAT16, "dense-8192", (8192, 8192, 8192), 0.98, alternatives=PALLAS),
        plain(BFLOAT16, "dense-4096", (4096, 4096, 4096), 0.98, alternatives=PALLAS),
        plain(BFLOAT16, "dense-2048", (2048, 2048, 2048), 1.07),
        plain(BFLOAT16, "dense-1024", (1024, 1024, 1024), 1.50),
        plain(BFLOAT16, "dense-up", (8192, 14336, 4096), 0.97),
        plain(BFLOAT16, "dense-dx", (8192, 4096, 14336), 0.95, transposed="B"),
        plain(BFLOAT16, "dense-dw", (4096, 14336, 8192), 0.95, transposed="A"),
        plain(BFLOAT16, "dense-small", (8192, 768, 768), 1.12),
        plain(BFLOAT16, "dense-long-k", (512, 512, 65536), 0.97),
        plain(BFLOAT16, "dense-last-wave", (1280, 4096, 14336)),
        plain(BFLOAT16, "dense-vocab", (8192, 50257, 768), 2.44, alternatives=TRANSPOSED),
        plain(BFLOAT16, "dense-odd", (4097, 4095, 4093), 3.45, alternatives=PADDED),
        plain(BFLOAT16, "dense-scores", (2048, 2048, 128), 0.96, batch=64, transposed="B"),
        plain(BFLOAT16, "dense-batch-64", (64, 64, 64), 0.97, batch=4096),
        plain(TF32, "dense-tf32", (4096, 4096, 4096), 0.97),
        plain(TF32, "dense-tf32-dw", (4096, 4096, 4096), 1.47, transposed="A"),
        plain(BFLOAT16, "dense-rows-1", (1, 4096, 4096), 1.00),
        plain(BFLOAT16, "dense-rows-16", (16, 14336, 4096), 0.98),
        plain(BFLOAT16, "dense-rows-64", (64, 4096, 4096), 1.41),
        plain(BFLOAT16, "dense-rows-narrow", (16, 1024, 4096)),
        plain(BFLOAT16, "dense-rows-128", (128, 4096, 14336), 1.07),
        Row(
            "dense-scan",
            "scan over 8 stacked weights, 256x4096x4096",
            1.0,
            BFLOAT16,
            ((256, 4096), (8, 4096, 4096)),
            8 * 2 * 256 * 4096 * 4096,
            _scan,
            scales=(1, 4096**-0.5),
        ),
    ],
    "fused": [
        fused(BFLOAT16, "fused-gelu-tanh", _GELU_TANH, (8192, 3072, 768), 1.43),
        fused(BFLOAT16, "fused-gelu", _GELU, (8192, 3072, 768), 1.93),
        fused(BFLOAT16, "fused-gelu-large", _GELU, (8192, 14336, 4096), 1.29),
        fused(BFLOAT16, "fused-swiglu", _SWIGLU, (8192, 3072, 768), 1.49),
        fused(BFLOAT16, "fused-swiglu-large", _SWIGLU, (8192, 14336, 4096), 1.03),
        fused(BFLOAT16, "fused-residual", _RESIDUAL, (16384, 1152, 1152), 1.46),
        fused(BFLOAT16, "fused-softcap", _SOFTCAP, (4096, 32768, 2304), 1.19),
        Row(
            "fused-mlp-step",
            "SwiGLU MLP forward and backward, 16384x2816x1024",
            1.07,
            BFLOAT16,
            ((16384, 1024), (16384, 1024), (1024, 2816), (1024, 2816), (2816, 1024)),
            18 * 16384 * 2816 * 1024,
            _mlp_step,
        ),
        Row(
            "fused-scan-step",
            "scan over 4 residual GELU MLPs, forward and backward, 8192x3072x768",
            1.0,
            # Roundings add up through the layers, and XLA may sum a bias's gradient in bfloat16.
            dataclasses.replace(BFLOAT16, tolerance=0.2),
            ((8192, 768), (8192, 768), (4, 768, 3072), (4, 3072), (4, 3072, 768), (4, 768)),
            4 * 12 * 8192 * 3072 * 768,
            _scan_step,
            scales=(1, 1, 768**-0.5, 0.1, 0.5 * 3072**-0.5, 0.1),
        ),
    ],
    "ragged": [
        ragged("ragged-8", (16384, 8, 14336, 4096), 7.5),
        ragged("ragged-128", (32768, 128, 1536, 2048), 86),
        ragged("ragged-decode", (256, 128, 1536, 2048), 1.81),
        ragged("ragged-backward", (32768, 128, 1536, 2048), 105, backward=True),
        ragged("ragged-tf32", (16384, 16, 1536, 2048), numerics=TF32),
        ragged("ragged-tf32-backward", (16384, 16, 1536, 2048), numerics=TF32, backward=True),
        ragged("ragged-float32", (16384, 16, 1536, 2048), numerics=FLOAT32),
    ],
    "quantized": [
        weight_only("quantized-int4-1", (1, 14336, 4096), 2.73, "int4", 128, few_rows=True),
        weight_only("quantized-int4-16", (16, 14336, 4096), 2.97, "int4", 128, few_rows=True),
        weight_only("quantized-int4-128", (128, 14336, 4096), 1.54, "int4", 128),
        weight_only("quantized-int4-4096", (4096, 14336, 4096), 0.95, "int4", 128),
        weight_only("quantized-int8-16", (16, 14336, 4096), 1.83, "int8", -1, few_rows=True),
        integers("quantized-int8", (8192, 8192, 8192), 0.95, transposed="B"),
        fp8_blocks("quantized-fp8-block", (4096, 4096, 7168), 1.90),
        weight_only("quantized-uint4-16", (16, 14336, 4096), None, "uint4", 32),
        published("quantized-mxfp4-16", (16, 14336, 4096), 2.4, "MXFP4"),
        published("quantized-nvfp4-16", (16, 14336, 4096), 2.4, "NVFP4"),
        published("quantized-nf4-16", (16, 14336, 4096), 2.4, "NF4"),
        published(
            "quantized-gptq-16",
            (16, 14336, 4096),
            2.4,
            "uint4 in groups of 128 with float16 scales",
        ),
        published(
            "quantized-transposed-16",
            (16, 14336, 4096),
            2.4,
            "int4 in groups of 128 outputs, transposed",
        ),
        published("quantized-fp8-block-16", (16, 14336, 4096), None, "fp8 in blocks of 128x128"),
        weight_only("quantized-int4-narrow", (1, 4096, 4096), None, "int4", 128),
        weight_only("quantized-fp8-16", (16, 14336, 4096), None, "float8_e4m3fn", -1),
        weight_only("quantized-int8-4096", (4096, 14336, 4096), None, "int8", -1),
        integers("quantized-int8-rows", (4096, 4096, 4096), None),
    ],
    "science": [
        semiring("science-min-plus", jnp.add, "min", (2048, 2048, 2048), 4.1),
        typed("science-int32", "int32", (2048, 2048, 2048), 10.3),
        typed("science-complex64", "complex64", (2048, 2048, 2048), 0.97),
        typed("science-float64", "float64", (4096, 4096, 4096), 0.95),
        plain(THREE_PASSES, "science-tf32x3", (4096, 4096, 4096), 1.24),
        semiring("science-l1", lambda x, y: abs(x - y), "sum", (2048, 2048, 2048)),
        semiring("science-bottleneck", jnp.minimum, "max", (2048, 2048, 2048)),
        semiring_step("science-min-plus-step", jnp.add, FLOAT32, 1.0),
        semiring_step("science-min-plus-bf16-step", jnp.add, BFLOAT16, 1.0),
        semiring_step("science-logaddexp-step", jnp.logaddexp, FLOAT32, 1.0),
        typed("science-bool", "bool", (2048, 2048, 2048)),
        typed("science-uint8", "uint8", (2048, 2048, 2048)),
        typed("science-int64", "int64", (2048, 2048, 2048)),
        typed("science-complex128", "complex128", (2048, 2048, 2048)),
    ],
    "layouts": [
        plain(FLOAT32, "layouts-a", (4096, 4096, 4096), transposed="A"),
        plain(FLOAT32, "layouts-b", (4096, 4096, 4096), transposed="B"),
    ],
    "vectors": [
        plain(FLOAT32, "vectors-row", (1, 4096, 4096)),
        plain(FLOAT32, "vectors-column", (4096, 1, 4096)),
        plain(FLOAT32, "vectors-dot", (1, 1, 2**23)),
        plain(FLOAT32, "vectors-outer", (4096, 4096, 1)),
        plain(FLOAT32, "vectors-batch-row", (1, 64, 64), batch=4096),
        plain(FLOAT32, "vectors-batch-column", (64, 1, 64), batch=4096),
        plain(FLOAT32, "vectors-batch-dot", (1, 1, 128), batch=65536),
    ],
}

# `batch_invariant=True` fixes the splits of K, rules out the largest tiles, and keeps GELU exact.
TABLES["invariant"] = [
    dataclasses.replace(row, name=f"invariant-{row.name}", floor=None, batch_invariant=True)
    for row in TABLES["simt"] + TABLES["dense"] + TABLES["fused"]
    if row.name.endswith(("-long-k", "-gelu-tanh", "-up")) or "-rows-" in row.name
]


def select(names: list[str]) -> list[Row]:
    """Each name is a table's or a row's. No name selects everything."""
    rows = {row.name: [row] for table in TABLES.values() for row in table}
    known = TABLES | rows
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"no table or row is named {unknown[0]!r}; choose from {', '.join(known)}")
    return [row for name in names or TABLES for row in known[name]]


_ROOT = Path(__file__).parents[1]
PAGES = (_ROOT / "README.md", _ROOT / "docs/performance.md")


def _cells(run: Run) -> dict[str, dict[str, str]]:
    """Returns the text of a run's table cells, by benchmark name and then by column heading."""
    if "seed" in run:
        return {"sweep": {name: f"{x:.2f}" for name, x in figures(run["rows"]).items()}}
    cells = {}
    for row in run["rows"]:
        alternative = alternative_speedup(row)
        cells[row["name"]] = {
            "Work": row["work"],
            "Time, µs": f"{row['ours']['microseconds']:.1f}",
            "TFLOP/s": f"{row['ours']['teraflops']:.1f}",
            "Speedup": f"{row['speed']:.2f}" + (f" ({alternative:.2f})" if alternative else ""),
        }
    return cells


def with_results(page: str, runs: Sequence[Run]) -> str:
    """Returns a Markdown page with the figures of `runs` in its tables.

    The page chooses the rows and columns. A table is updated if it has a "Benchmark" column, which
    names each row's result. Columns that `_cells` does not know keep their text.
    """
    results = {name: cells for run in runs for name, cells in _cells(run).items()}

    def updated(row: Mapping[str, str]) -> str:
        if (name := row["Benchmark"]) not in results:
            raise ValueError(f"no file has a result for {name}; pass the files of a complete run")
        return f"| {' | '.join(results[name].get(column, text) for column, text in row.items())} |"

    def table(match: re.Match[str]) -> str:
        lines = match[0].splitlines()
        headings, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in lines)
        if "Benchmark" in headings:
            lines[2:] = (updated(dict(zip(headings, row, strict=True))) for row in rows)
        return "\n".join(lines)

    page = re.sub(r"^\|.*(?:\n\|.*)+", table, page, flags=re.M)
    return re.sub(r"(?<=^Measured on: ).*", lambda _: machines(runs), page, flags=re.M)


def main() -> None:
    description = "Writes saved results into the tables of the README and docs/performance.md."
    parser = argparse.ArgumentParser("python -m benchmarks.tables", description=description)
    parser.add_argument("results", type=Path, nargs="+", help="speed.json and sweep.json")
    args = parser.parse_args()
    try:
        runs = [read_run(path) for path in args.results]
        texts = [with_results(page.read_text(encoding="utf-8"), runs) for page in PAGES]
    except ValueError as error:
        parser.error(str(error))
    for page, text in zip(PAGES, texts, strict=True):
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
