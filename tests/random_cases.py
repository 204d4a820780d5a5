"""Draws a product from a seed.

Neighbouring seeds share a form: all but the exact sizes, the offsets and the data. So they share
most kernels, and compiling does not outweigh running.
"""

import dataclasses
import math
import random

from tests.quantized import E4M3, E5M2

CASES_OF_A_FORM = 16

# Each kind of work, as often as it is drawn. The first few differ, for the sake of short runs.
_KINDS = """floats ragged weights semiring axes codes general floats three_pass axes floats ragged
weights floats general axes floats codes semiring floats""".split()  # noqa: SIM905

# The least and the most of the batch, M, N and K. A form draws its sizes between them.
_SCALES = {
    "small": ((1, 4), (2, 100), (2, 100), (2, 200)),
    "medium": ((1, 3), (100, 700), (100, 700), (30, 1000)),
    "few rows": ((1, 1), (1, 64), (300, 3000), (200, 2000)),
    "few columns": ((1, 1), (1000, 9000), (2, 40), (8, 300)),
    "deep": ((1, 2), (8, 200), (8, 200), (3000, 16000)),
    "many": ((300, 9000), (2, 16), (2, 16), (2, 16)),
    "large": ((1, 1), (1400, 3000), (1400, 2500), (500, 1500)),
    "cube": ((1, 1), (2300, 2400), (2300, 2400), (2300, 2400)),
}
_USUAL_SCALES = {"small": 5, "medium": 7, "few rows": 2, "few columns": 2, "deep": 3, "many": 3}
_EMULATOR_EXPONENT = 0.66

_FLOATS = ("bfloat16", "bfloat16", "float32", "float32", "float16")
_GENERAL = "float64 int32 complex64 uint8 complex128 int64 bool float64 int16 uint32".split()  # noqa: SIM905
_WEIGHTS = ("int4", "int8", "uint4", "int4", "uint8", E4M3, E5M2)
_CODES = (E4M3, "int8", E5M2)
_TERMS = ("add", "minimum", "distance", "not_equal", "multiply")
_ACTIVATIONS = ("relu", "tanh", "silu", "gelu")


@dataclasses.dataclass(frozen=True)
class Case:
    """Axes are letters, as in einsum. `v` is `vmap`'s, and a capital has size 1 and broadcasts."""

    seed: int
    function: str = "matmul"
    lhs: str = "mk"
    rhs: str = "kn"
    out: str = "mn"
    sizes: dict = dataclasses.field(default_factory=dict)
    stored: tuple = ()  # Each operand's axes as they lie in memory.
    starts: tuple = (0, 0)  # Of each operand in a longer array.
    dtypes: tuple = ()
    preferred: str | None = None
    precision: str | None = None
    codes: tuple = (None, None)  # A quantised operand's type and block.
    semiring: tuple = ()
    # ("add" or "multiply", a captured array's axes), (an activation, ""), or ("gate", "").
    epilogue: tuple = ()
    captured_dtype: str | None = None
    gradient: bool = False
    batch_invariant: bool = False
    whole_numbers: bool = True  # Their sums are exact.
    group_offset: int | None = None
    few_sms: bool = False  # Small products then take large tiles, and several for each block.

    def __str__(self):
        fields = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return " ".join(f"{f.name}={value}" for f, value in fields if value != f.default)

    def shape(self, axes):
        return tuple(self.sizes.get(axis, 1) for axis in axes)

    @property
    def summed(self):
        return [axis for axis in self.lhs if axis.islower() and axis not in self.out]

    @property
    def pair(self):
        return ("gate", "") in self.epilogue


def draw(seed, full_size):
    """Sizes suit a GPU if `full_size`, and else the emulator."""
    number = seed // CASES_OF_A_FORM
    form, own = random.Random(f"form {number}"), random.Random(f"case {seed}")
    kind = _KINDS[number % len(_KINDS)]
    turn = number // len(_KINDS) * _KINDS.count(kind) + _KINDS[: number % len(_KINDS)].count(kind)
    scale = _scale(form, kind, turn)
    case = Case(seed, **_types(form, kind, turn))
    case = dataclasses.replace(case, **_axes(form, case, kind, scale))
    case = dataclasses.replace(case, **_uses(form, case, kind, scale))
    rounds = "float" in case.dtypes[0] and kind not in ("semiring", "weights", "codes")
    return dataclasses.replace(
        case,
        sizes=_sizes(form, own, case, scale, full_size),
        starts=tuple(
            0 if codes or own.random() < 0.85 else own.randint(1, 9) for codes in case.codes
        ),
        whole_numbers=not rounds or own.random() < 0.5,
        group_offset=own.choice([None, None, own.randint(0, 4)]) if kind == "ragged" else None,
    )


def _scale(form, kind, turn):
    if kind == "three_pass" and turn % 16 == 3:
        return "cube"
    if kind in ("floats", "ragged", "weights", "codes") and turn % 11 == 5:
        return "large"
    if kind == "floats" and turn % 4 == 2:
        return "many"
    if kind == "semiring":  # NumPy takes its terms one by one.
        return form.choice(["small", "small", "medium", "few columns", "deep", "many"])
    scales = {
        name: odds
        for name, odds in _USUAL_SCALES.items()
        if name != "many" or kind in ("floats", "axes", "general")
    }
    return form.choices(list(scales), list(scales.values()))[0]


def _types(form, kind, turn):
    narrow = form.choice(["bfloat16", "bfloat16", "float16"])
    match kind:
        case "floats" | "axes" | "ragged":
            first = form.choice(_FLOATS)
            return {
                "dtypes": (first, form.choice(_FLOATS) if form.random() < 0.12 else first),
                "preferred": form.choice([None] * 5 + ["float32"]),
                "precision": form.choice(
                    [None, None, None, "high", "highest", "highest", "F32_F32_F32"]
                ),
            }
        case "three_pass":
            return {"dtypes": ("float32",) * 2, "precision": "TF32_TF32_F32_X3"}
        case "general":
            return {"dtypes": (_GENERAL[turn % len(_GENERAL)],) * 2, "precision": "highest"}
        case "semiring":
            dtype = form.choice(["float32", "float32", "int32", "float64", "int8", narrow])
            reduce = ("min", "sum", "max")[turn % 3]
            return {"dtypes": (dtype,) * 2, "semiring": (_TERMS[turn % len(_TERMS)], reduce)}
        case "weights":
            block = (form.choice([32, 64, 128, 128, 256, -1]), form.choice([1, 1, 1, 128]))
            codes = _WEIGHTS[turn % len(_WEIGHTS)]
            return {"dtypes": (narrow,) * 2, "codes": (None, (codes, block))}
    codes = _CODES[turn % len(_CODES)]
    if turn % 4 == 3:
        return {"dtypes": (codes,) * 2, "preferred": "int32" if codes == "int8" else narrow}
    by_blocks = codes != "int8" and form.random() < 0.7
    blocks = ((1, 128), (128, 128)) if by_blocks else ((1, -1), (-1, 1))
    return {"dtypes": (narrow,) * 2, "codes": tuple((codes, block) for block in blocks)}


def _axes(form, case, kind, scale):
    def shuffled(axes):
        return "".join(form.sample(axes, len(axes)))

    function, lhs, rhs, out = "matmul", "mk", "kn", "mn"
    batched = scale == "many" or (_SCALES[scale][0][1] > 1 and form.random() < 0.4)
    if kind == "ragged":
        function, rhs = "ragged_dot", "gkn"
    elif kind == "axes":
        batch = form.choice(["b", "bc"]) * batched
        rows, columns, summed = (form.choice([x, x, x + y]) for x, y in ("mp", "nq", "kl"))
        lhs, rhs = shuffled(batch + rows + summed), shuffled(batch + columns + summed)
        free = (axis for axis in lhs + rhs if axis in rows + columns)
        function, out = "dot_general", batch + "".join(free)
    elif batched:
        pairs = [("b", "b"), ("b", "b"), ("b", "")]
        pairs += [("", "b"), ("bc", "Bc"), ("bC", "c")] * (not any(case.codes))
        left, right = form.choice(pairs)
        lhs, rhs, out = left + lhs, right + rhs, max(left, right, key=len).lower() + out
    elif not any(case.codes) and scale in _USUAL_SCALES and form.random() < 0.1:
        lhs, rhs, out = form.choice([("k", "kn", "n"), ("mk", "k", "m")])
    if scale in ("small", "medium", "deep") and form.random() < 0.25:
        sides = "l" if kind == "ragged" or any(case.codes) else form.choice(["l", "r", "lr"])
        places = [0 if any(case.codes) else form.randint(0, len(axes) - 1) for axes in (lhs, rhs)]
        lhs, rhs = (
            axes[:place] + "v" * (side in sides) + axes[place:]
            for side, axes, place in zip("lr", (lhs, rhs), places, strict=True)
        )
        out = "v" + out

    def stored(axes, codes):
        turned = axes[:-2] + axes[-2:][::-1]
        return axes if codes else form.choice([axes] * 4 + [turned] * 2 + [shuffled(axes)])

    orders = tuple(map(stored, (lhs, rhs), case.codes))
    function = "semiring_matmul" if kind == "semiring" else function
    return {"function": function, "lhs": lhs, "rhs": rhs, "out": out, "stored": orders}


def _uses(form, case, kind, scale):
    dtype, axes = case.dtypes[0], case.out.replace("v", "")
    floats = "float" in dtype and kind != "semiring"
    in_turn = kind == "ragged" and "v" in case.out  # XLA would run its epilogue.
    slow = scale in ("large", "cube")  # For the oracle.
    steps = []
    if form.random() < 0.4 and not (
        in_turn or scale == "cube" or dtype.startswith(("bool", "complex"))
    ):
        for _ in range(1 if slow else form.randint(1, 3)):
            some = "".join(axis for axis in axes if form.random() < 0.5)
            captured = form.choice([axes[-1:], axes[-1:], axes[-2:-1], axes, "", some])
            steps.append((form.choice(["add", "multiply"]), captured))
        if form.random() < 0.6 and not slow:
            activation = form.choice(_ACTIVATIONS) if floats else "relu"
            steps.insert(form.randint(0, len(steps)), (activation, ""))
        if form.random() < 0.25 and floats and not slow:
            steps.append(("gate", ""))
    differentiable = floats and kind != "codes" and not (in_turn or slow)
    may_insist = kind not in ("ragged", "semiring") and case.dtypes[0] == case.dtypes[1]
    return {
        "epilogue": tuple(steps),
        "captured_dtype": form.choice([dtype, "float32"] if floats else ["int32"])
        if steps
        else None,
        "gradient": differentiable and form.random() < (0.5 if kind == "ragged" else 0.2),
        "batch_invariant": may_insist and form.random() < 0.12,
        "few_sms": scale in ("medium", "large") and form.random() < 0.6,
    }


def _sizes(form, own, case, scale, full_size):
    exponent = (1 if full_size else _EMULATOR_EXPONENT) * (0.85 if case.semiring else 1)
    sizes = {}
    for axes, (least, most) in zip(("bc", "mp", "nq", "kl"), _SCALES[scale], strict=True):
        size = (least * (most / least) ** form.random()) ** exponent
        if axes[1] in case.lhs + case.rhs:
            sizes[axes[1]] = form.randint(2, 5)
            size /= sizes[axes[1]]
        size = math.ceil(size * own.uniform(0.9, 1))
        # Vectors, TMA's lines and tiles end at these.
        step = form.choice([1, 8, 16, 64])
        near = size // step * step + own.choice([0, 0, 0, -1, 1])
        sizes[axes[0]] = near if size > 4 * step > 4 else size
    sizes |= {"v": form.randint(2, 3), "g": round(own.choice([1, 3, 4, 7, 8, 20]) ** exponent)}
    sizes = {axis: size for axis, size in sizes.items() if axis in case.lhs + case.rhs}
    if scale == "small" and own.random() < 0.15:
        # An empty minimum has no value, and an empty array no scales.
        # XLA fills an empty product, and on the CPU it knows no algorithm in TF32.
        in_tf32 = case.precision == "TF32_TF32_F32_X3" and not full_size
        least = 1 if case.semiring or any(case.codes) or in_tf32 else own.randint(0, 1)
        sizes[own.choice(sorted(sizes.keys() - {"g"}))] = least
    return sizes
