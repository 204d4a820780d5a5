"""The reference pages agree with the code: names, signatures and what each GPU runs."""

import dataclasses
import inspect
import re

import jax
import jax.numpy as jnp
import pytest
from jax.nn.initializers import lecun_normal, zeros

import jax_cutlass as jc
from jax_cutlass._src.ir.gpu import GPUS
from tests.pages import ROOT, prose, snippets, table, text

SIGNATURES = dict(re.findall(r"^([\w.]+)\((.*?)\)$", "".join(snippets("api")), re.S | re.M))


@pytest.fixture
def layers():
    return pytest.importorskip("jax_cutlass.flax", exc_type=ImportError)


def test_the_reference_has_the_public_names_and_no_others(layers):
    named = re.findall(r"^(?:### `|\| `jc\.)(\w+)`", prose("api"), re.M)
    assert sorted(named) == sorted([*jc.__all__, *layers.__all__])
    callables = {f"jc.{name}" for name in jc.__all__ if inspect.isfunction(getattr(jc, name))}
    callables |= {name + call for name in layers.__all__ for call in ("", ".__call__")}
    assert all(name.endswith("_saveable") for name in callables - SIGNATURES.keys())


def test_the_reference_has_the_public_members_and_no_others():
    ((_, *rows),) = table("api", "Member")
    named = {name for cell, _ in rows for name in re.findall(r"`(\w+)", cell)}
    named |= set(re.findall(r"^jc\.QuantizedArray\.(\w+)\(", text("api"), re.M))
    members = {name for name in [*dir(jc.QuantizedArray), *dir(jc.Report)] if name[0] != "_"}
    assert named == members
    for method in re.findall(r"`(\w+)\(\)`", "".join(cell for cell, _ in rows)):
        assert list(inspect.signature(getattr(jc.QuantizedArray, method)).parameters) == ["self"]


def test_the_reference_has_the_fields_of_a_row():
    ((_, *rows),) = table("api", "Field")
    (row,) = jc.explain(jnp.matmul, jnp.ones((2, 2)), jnp.ones((2, 2))).rows
    named = {name for cell, _ in rows for name in re.findall(r"`(\w+)", cell)}
    assert named == {field.name for field in dataclasses.fields(row) if field.repr}


def test_the_reference_has_the_environment_variables():
    ((_, *rows),) = table("api", "Variable")
    code = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("jax_cutlass/**/*.py"))
    assert {cell.strip("`") for cell, _ in rows} == set(re.findall(r'"(JAX_CUTLASS_\w+)"', code))


def test_the_references_snippets_are_all_signatures():
    listed = "".join(f"{name}({parameters})\n" for name, parameters in SIGNATURES.items())
    assert listed == "".join(snippets("api"))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_the_real_one(request, name):
    names = {"jax": jax, "jnp": jnp, "jc": jc, "lecun_normal": lecun_normal, "zeros": zeros}
    if not name.startswith("jc."):
        layers = request.getfixturevalue("layers")
        names |= {public: getattr(layers, public) for public in layers.__all__}
        names["dtypes"] = pytest.importorskip("flax.nnx.nn.dtypes")
    real, documented = eval(name, names), eval(f"(lambda {SIGNATURES[name]}: None)", names)

    def parameters(function):
        # Each call of `lecun_normal` makes a new function of the same code.
        return [
            (one.name, one.kind, getattr(one.default, "__code__", one.default))
            for one in inspect.signature(function).parameters.values()
        ]

    actual = parameters(real.__init__)[1:] if inspect.isclass(real) else parameters(real)
    assert parameters(documented) == actual


def dense(a, b=None, precision=None, *, product=jc.matmul):
    shapes = [jax.ShapeDtypeStruct((512, 512), dtype) for dtype in (a, b or a)]
    return lambda *operands, **options: product(*operands, precision=precision, **options), shapes


def ragged(*args):
    def product(a, b, **options):
        return jc.ragged_dot(a, jnp.stack([b, b]), jnp.array([200, 312]), **options)

    return dense(*args, product=product)


def min_plus(a, b, precision, **options):
    return jc.semiring_matmul(a, b, multiply=jnp.add, reduce="min", **options)


def int4(a, b, **options):
    return jc.matmul(a, jc.quantize(b, jnp.int4, (128, 1)), **options)


def few_rows(a, b, **options):
    return int4(a[:128], b, **options)


HIGHEST = (None, "highest")
# The products that stand for each row of the table of GPUs, by how that row starts.
WORK = {
    "Dense bfloat16": [dense(dtype) for dtype in ("bfloat16", "float16", "int8", "float32")],
    "Ragged bfloat16": [ragged("bfloat16"), ragged("float32")],
    "Ragged float16": [ragged("float16")],
    "Ragged float32": [ragged("float32", *HIGHEST)],
    "[Quantised weights]": [dense("bfloat16", product=few_rows)],
    "The same with more": [dense("bfloat16", product=int4)],
    "Two fp8": [dense("float8_e4m3fn")],
    "Dense float32": [
        dense("float32", *HIGHEST),
        dense("complex64", *HIGHEST),
        dense("bfloat16", "float32", "highest"),
    ],
    "Dense complex64": [dense("complex64"), dense("bfloat16", "float32")],
    "float64": [dense("float64"), dense("complex128")],
    "Other integers": [dense("int32"), dense("bool"), dense("float32", product=min_plus)],
}
((GPUS_HEADER, *GPUS_ROWS),) = table("gpus", "Work")


def test_the_tables_of_gpus_have_every_architecture(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "unknown")
    product, shapes = dense("float32")
    with pytest.raises(ValueError, match="unknown") as refusal:  # It lists the valid names.
        jc.explain(product, *shapes)
    supported = sorted(re.findall(r"sm_\w+", str(refusal.value)))
    ((_, *examples),) = table("gpus", "Architecture")
    assert sorted(re.findall(r"sm_\w+", " ".join(row[0] for row in examples))) == supported


def runs(product, shapes, implementation):
    report = str(jc.explain(product, *shapes, implementation=implementation))
    if re.search(r"\bjc_(hopper|mma|multistage)", report):
        return "tensor cores"
    return "SIMT" if re.search(r"\bjc_", report) else None


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("work", "row"), list(zip(WORK, GPUS_ROWS, strict=True)), ids=WORK)
def test_a_gpu_runs_what_the_table_says(monkeypatch, work, row):
    assert row[0].startswith(work)
    for architectures, cell in zip(GPUS_HEADER[1:], row[1:], strict=True):
        others = [gpu.arch for gpu in GPUS.values() if gpu.arch not in GPUS_HEADER]
        for arch in others if architectures == "Others" else [architectures]:
            monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
            for case in WORK[work]:
                found = runs(*case, None) or f"XLA ({runs(*case, 'cuda')})"
                either = (cell.replace(" or SIMT", ""), cell.replace("tensor cores or ", ""))
                assert found.removesuffix(" (None)").lower() in map(str.lower, either), arch
