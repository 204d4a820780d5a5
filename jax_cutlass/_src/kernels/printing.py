"""Prints an elementwise function as C++: an epilogue visitor, or a semiring's term."""

from collections.abc import Sequence

from jax_cutlass._src.ir.dtypes import NARROW_TYPES, accumulator_dtype
from jax_cutlass._src.ir.function import ACCUMULATOR, CONSTANT, INPUT, OPERATIONS, Function, Node
from jax_cutlass._src.kernels.flip import Flip
from jax_cutlass._src.kernels.source import CXX_TYPES

# epilogue/visitor.h states the protocol.
_VISITOR = """\
#include "jax_cutlass/epilogue/elementwise.h"
#include "jax_cutlass/epilogue/reducer.h"
#include "jax_cutlass/epilogue/visitor_inputs.h"
struct FusedVisitor : jc::VisitorBase {{
  using Accumulator = {accumulator};
  static constexpr int kAccumulators = {accumulators};
  {flip}
  static constexpr int kOutputs = {output_count};
  static constexpr int kMatrixInputs = {matrix_inputs};
  static constexpr int kRowStateWords = {state_words[0]};
  static constexpr int kColumnStateWords = {state_words[1]};
  static constexpr int kPrefetchRows = {prefetch_rows};
  {aliases}
  struct Params {{ {params} }};
  {is_skipped}
  // NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): it lives in registers.
  template <int kWidth> struct Inputs {{ {inputs} }};
  template <int kWidth> struct Outputs {{ {outputs} }};
  template <int kCount> struct States {{ {states} }};
  const Params& params;
  {members}
  JC_DEVICE FusedVisitor(const Params& given, const jc::BatchCoord& batch)
      : params(given), {initializers} {{}}
  JC_DEVICE bool takes_vectors([[maybe_unused]] int columns) const {{ return {takes_vectors}; }}
  template <class F, class... Structs>
  JC_DEVICE void for_each_input(F f, Structs&... structs) const {{ {each_input} }}
  template <class F, class... Structs>
  JC_DEVICE void for_each_output(F f, Structs&... structs) const {{ {each_output} }}
  template <class F, class... Structs>
  JC_DEVICE void for_each_reducer(F f, Structs&... structs) const {{ {each_reducer} }}
  template <int kWidth>
  JC_DEVICE Outputs<kWidth> visit(const jc::Vector<Accumulator, kWidth> (&accum)[{accum_count}],
                                  [[maybe_unused]] const Inputs<kWidth>& inputs) const {{
    {held}
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) {{
      {body}
    }}
    return {{{narrowed}}};
  }}
}};"""

_FLIP = """\
static constexpr int kFlipDistance = {};
  static constexpr int kTablePeriod = {};
  static constexpr bool kTablesRepeat = {};"""

_IS_SKIPPED = """\
static JC_DEVICE bool is_skipped(const Params& given) {
    return !jc::load_global<1>(given.needed)[0];
  }"""

# mainloop/semiring_warp_op.h calls it.
_TERM = """\
#include "jax_cutlass/epilogue/elementwise.h"
template <class Tile>
struct SemiringTerm {{
  {aliases}
  struct Params {{ {params} }};
  const Params& params;
  {members}
  JC_DEVICE SemiringTerm(const Params& given, [[maybe_unused]] const jc::Work& work,
                         [[maybe_unused]] jc::ThreadPosition position)
      : params(given){initializers} {{}}
  JC_DEVICE void move_to([[maybe_unused]] int k) {{ {moves} }}
  template <class A, class B>
  JC_DEVICE auto operator()(A value0, B value1, [[maybe_unused]] int i,
                            [[maybe_unused]] int j) const {{
    {values}
    {body}
    return v{result};
  }}
}};"""


def visitor_source(
    function: Function,
    input_types: Sequence[str],
    reducer_types: Sequence[str],
    *,
    matrix_inputs: int,
    flip: Flip | None,
    prefetch_rows: int,
    may_skip: bool,
    state_words: tuple[int, int],
) -> str:
    """Returns the definition of `FusedVisitor`, given its inputs' and its reducers' C++ types."""
    ins = {f"in{i}": spelling for i, spelling in enumerate(input_types)}
    reducers = {f"reducer{i}": spelling for i, spelling in enumerate(reducer_types)}
    outs = {f"out{i}": CXX_TYPES[dtype] for i, dtype in enumerate(function.result_dtypes)}
    arrays = {name: f"jc::OutputMatrix<{dtype}>" for name, dtype in outs.items()} | ins
    types = arrays | reducers
    made = outs | dict(zip(reducers, map(CXX_TYPES.get, function.reduced_dtypes), strict=True))
    body, held = _statements(function, "accum[{}][i]", "inputs.in{}[i]"), []
    for name, result in zip(made, function.results + function.reduced, strict=True):
        value, dtype = _before_rounding(function, result)
        held.append(f"jc::Vector<{CXX_TYPES[dtype]}, kWidth> {name}_values;")
        body.append(f"{name}_values[i] = v{value};")
    params = [*(f"{name}_t::Params {name};" for name in types), *_constants(function)]
    return _VISITOR.format(
        accumulators=function.accumulators,
        accum_count=function.accumulators + bool(flip),
        flip=_FLIP.format(flip.distance, flip.period, int(flip.repeats)) if flip else "",
        accumulator=CXX_TYPES[accumulator_dtype(function.nodes[0].dtype)],
        output_count=len(outs),
        matrix_inputs=matrix_inputs,
        prefetch_rows=prefetch_rows,
        state_words=state_words,
        states=" ".join(f"{name}_t::State {name}[kCount];" for name in reducers),
        aliases="\n  ".join(f"using {name}_t = {text};" for name, text in types.items()),
        params=" ".join(params + ["const bool* needed;"] * may_skip),
        is_skipped=_IS_SKIPPED * may_skip,
        inputs=" ".join(f"{name}_t::Values<kWidth> {name};" for name in ins),
        members=" ".join(f"{name}_t {name};" for name in types),
        initializers=", ".join(f"{name}(given.{name}, batch)" for name in types),
        takes_vectors=" && ".join(f"{name}.takes_vectors(columns)" for name in arrays) or "true",
        outputs=" ".join(f"jc::Vector<{t}, kWidth> {name};" for name, t in made.items()),
        held=" ".join(held),
        body="\n      ".join(body),
        narrowed=", ".join(f"jc::narrowed<{t}>({name}_values)" for name, t in made.items()),
        each_input=" ".join(f"f({name}, structs.{name}...);" for name in ins),
        each_output=" ".join(f"f({name}, structs.{name}...);" for name in outs),
        each_reducer=" ".join(f"f({name}, structs.{name}...);" for name in reducers),
    )


def term_source(function: Function, operand_types: Sequence[str]) -> str:
    """Returns the definition of `SemiringTerm`, given its further operands' C++ types."""
    scalars = list(enumerate(CXX_TYPES[dtype] for dtype in function.dtypes(INPUT)))
    operands = dict(enumerate(operand_types, 2))
    params = [*(f"const {t}* in{i};" for i, t in scalars), *_constants(function)]
    members = [f"{t} in{i} = jc::load_global<1>(params.in{i})[0];" for i, t in scalars]
    return _TERM.format(
        aliases=" ".join(f"using operand{i}_t = {t};" for i, t in operands.items()),
        params=" ".join(params + [f"typename operand{i}_t::Params operand{i};" for i in operands]),
        members=" ".join(members + [f"operand{i}_t operand{i};" for i in operands]),
        initializers="".join(f", operand{i}(given.operand{i}, work, position)" for i in operands),
        moves=" ".join(f"operand{i}.move_to(k);" for i in operands),
        values=" ".join(
            f"const auto value{i} = jc::op::widen(operand{i}(i, j));" for i in operands
        ),
        body="\n    ".join(_statements(function, "value{}", "in{}")),
        result=function.results[0],
    )


def _constants(function: Function) -> list[str]:
    return [f"{CXX_TYPES[x]} constant{i};" for i, x in enumerate(function.dtypes(CONSTANT))]


def _statements(function: Function, accumulator: str, read_input: str) -> list[str]:
    """Returns the definitions of v0, v1 and so on. The strings spell a value, given its number."""

    def expression(node: Node) -> str:
        first, dtype = node.arguments[0], CXX_TYPES[node.dtype]
        if node.operation == ACCUMULATOR:
            held = "float" if node.dtype in NARROW_TYPES else dtype
            return f"static_cast<{held}>({accumulator.format(first)})"
        if node.operation == INPUT:
            return f"jc::op::widen({read_input.format(first)})"
        if node.operation == CONSTANT:
            return f"jc::op::widen(params.constant{first})"
        if node.operation not in OPERATIONS:
            raise ValueError(f"kernels have no operation {node.operation!r}")
        arguments = ", ".join(f"v{argument}" for argument in node.arguments)
        if node.operation in ("bitcast", "convert"):
            return f"jc::op::{node.operation}<{dtype}>({arguments})"
        return f"jc::op::rounded<{dtype}>(jc::op::{node.operation}({arguments}))"

    return [
        f"[[maybe_unused]] const auto v{i} = {expression(node)};"
        for i, node in enumerate(function.nodes)
    ]


def _before_rounding(function: Function, result: int) -> tuple[int, str]:
    """Returns a result's node and its type. 16-bit results are rounded later, two at a time."""
    node = function.nodes[result]
    if node.dtype not in NARROW_TYPES:
        return result, node.dtype
    rounds = node.operation == "convert" and function.nodes[node.arguments[0]].dtype == "float32"
    return node.arguments[0] if rounds else result, "float32"
