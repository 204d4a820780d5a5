"""Prints a fused function as an output operator, which epilogue/output_op.h describes."""

from jax_cutlass._src.kernels.statements import CXX_TYPES, statements
from jax_cutlass._src.model.function import (
    CONSTANT,
    NARROW_TYPES,
    OPERAND,
    Access,
    Function,
    FusedOutput,
)
from jax_cutlass._src.model.problem import accumulator_dtype

_TEMPLATE = """\
#include "jax_cutlass/epilogue/elementwise.h"
#include "jax_cutlass/epilogue/fused_operand.h"
struct FusedOutput {{
  using Sum = {sum};
  static constexpr int kAccumulators = {accumulators};
  static constexpr int kResults = {result_count};
  static constexpr int kMatrices = {matrices};
  static constexpr int kFetchAhead = {fetch_ahead};
  static constexpr bool kTakesRuns = false;
  {aliases}
  struct Params {{ {params} }};
  template <int kWidth> struct Fetched {{ {fetched} }};
  template <int kWidth> struct Results {{ {results} }};
  const Params& params;
  {members}
  JC_DEVICE FusedOutput(const Params& given, const jc::BatchCoord& batch)
      : params(given), {initializers} {{}}
  JC_DEVICE bool takes_vectors(int columns) const {{ return {takes_vectors}; }}
  template <int kWidth>
  JC_DEVICE Fetched<kWidth> fetch_column([[maybe_unused]] int column) const {{
    Fetched<kWidth> fetched{{}};
    {column_fetches}
    return fetched;
  }}
  template <int kWidth>
  JC_DEVICE Fetched<kWidth> fetch_row(int row, int column, Fetched<kWidth> fetched) const {{
    {row_fetches}
    return fetched;
  }}
  template <int kWidth>
  JC_DEVICE Results<kWidth> compute(const jc::Vector<Sum, kWidth> (&sums)[kAccumulators],
                                    const Fetched<kWidth>& fetched) const {{
    {held}
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) {{
      {body}
    }}
    return {{{narrowed}}};
  }}
  template <int kWidth>
  JC_DEVICE void apply(int row, int column, const jc::Vector<Sum, kWidth> (&sums)[kAccumulators],
                       const Fetched<kWidth>& fetched) const {{
    const Results<kWidth> results = compute(sums, fetched);
    {stores}
  }}
  template <class Visit, class... Lists>
  JC_DEVICE void for_each_operand(Visit visit, Lists&... lists) const {{ {operand_visits} }}
  template <class Visit, class... Lists>
  JC_DEVICE void for_each_result(Visit visit, Lists&... lists) const {{ {result_visits} }}
}};"""


def output_op_source(output: FusedOutput) -> str:
    function = output.function
    operands = zip(function.dtypes(OPERAND), output.accesses, strict=True)
    ins = {f"in{i}": _operand_type(*operand) for i, operand in enumerate(operands)}
    outs = {f"out{i}": CXX_TYPES[dtype] for i, dtype in enumerate(function.result_dtypes)}
    types = {name: f"jc::ResultMatrix<{dtype}>" for name, dtype in outs.items()} | ins
    constants = [CXX_TYPES[dtype] for dtype in function.dtypes(CONSTANT)]

    def fetches(row: str, *, by_row: bool) -> str:
        named = zip(ins, output.accesses, strict=True)
        names = [name for name, access in named if bool(access.rows.runs) == by_row]
        return " ".join(f"fetched.{name} = {name}.load<kWidth>({row}, column);" for name in names)

    body = statements(function, "sums[{}][i]", "fetched.in{}[i]")
    held = []
    for name, result in zip(outs, function.results, strict=True):
        value, dtype = _before_rounding(function, result)
        held.append(f"jc::Vector<{CXX_TYPES[dtype]}, kWidth> {name}_values;")
        body.append(f"{name}_values[i] = v{value};")
    params = [f"{name}_t::Params {name};" for name in types]
    params += [f"{dtype} constant{i};" for i, dtype in enumerate(constants)]
    return _TEMPLATE.format(
        accumulators=function.accumulators,
        sum=CXX_TYPES[accumulator_dtype(output)],
        result_count=len(outs),
        matrices=len(output.matrix_operands),
        fetch_ahead=_fetch_ahead(output),
        aliases="\n  ".join(f"using {name}_t = {text};" for name, text in types.items()),
        params=" ".join(params),
        fetched=" ".join(f"{name}_t::Values<kWidth> {name};" for name in ins),
        members=" ".join(f"{name}_t {name};" for name in types),
        initializers=", ".join(f"{name}(given.{name}, batch)" for name in types),
        takes_vectors=" && ".join(f"{name}.takes_vectors(columns)" for name in types),
        column_fetches=fetches("0", by_row=False),
        row_fetches=fetches("row", by_row=True),
        results=" ".join(f"jc::Vector<{t}, kWidth> {name};" for name, t in outs.items()),
        held=" ".join(held),
        body="\n      ".join(body),
        narrowed=", ".join(f"jc::narrowed<{t}>({name}_values)" for name, t in outs.items()),
        stores=" ".join(f"{name}.store(row, column, results.{name});" for name in outs),
        operand_visits=" ".join(f"visit({name}, lists.{name}...);" for name in ins),
        result_visits=" ".join(f"visit({name}, lists.{name}...);" for name in outs),
    )


def _before_rounding(function: Function, result: int) -> tuple[int, str]:
    """A result's node and the type that holds it. 16-bit ones are rounded later, two at a time."""
    node = function.nodes[result]
    if node.dtype not in NARROW_TYPES:
        return result, node.dtype
    rounds = node.operation == "convert" and function.nodes[node.arguments[0]].dtype == "float32"
    return node.arguments[0] if rounds else result, "float32"


def _fetch_ahead(output: FusedOutput) -> int:
    """More hides the latency of what changes from row to row, and costs registers and code."""
    by_row = sum(access.in_memory and access.rows.runs > 0 for access in output.accesses)
    if by_row == 0 or len(output.accesses) > 4 or len(output.function.nodes) > 48:
        return 1
    return 4 if by_row <= 2 else 2


def _operand_type(dtype: str, access: Access) -> str:
    maps = (access.batch, access.rows, access.columns)
    axes = ", ".join(
        "jc::IndexedAxisMap" if indexed else f"jc::AxisMap<{runs}, {str(unit).lower()}>"
        for runs, unit, indexed in maps
    )
    kind = f"CapturedArray<{CXX_TYPES[dtype]}, " if access.in_memory else "AxisIndex<"
    return f"jc::{kind}jc::ElementMap<{axes}>>"
