"""Prints a semiring's multiplication as the Term of mainloop/semiring_warp_op.h."""

from jax_cutlass._src.kernels.statements import CXX_TYPES, statements
from jax_cutlass._src.model.function import CONSTANT, OPERAND, Function

_TEMPLATE = """\
#include "jax_cutlass/epilogue/elementwise.h"
struct SemiringTerm {{
  struct Params {{ {params} }};
  const Params& params;
  {scalars}
  JC_DEVICE explicit SemiringTerm(const Params& given) : params(given) {{}}
  template <class A, class B>
  JC_DEVICE auto operator()(A value0, B value1) const {{
    {body}
    return v{result};
  }}
}};"""


def term_source(function: Function) -> str:
    scalars, constants = (
        list(enumerate(CXX_TYPES[dtype] for dtype in function.dtypes(kind)))
        for kind in (OPERAND, CONSTANT)
    )
    params = [f"const {dtype}* in{i};" for i, dtype in scalars]
    params += [f"{dtype} constant{i};" for i, dtype in constants]
    return _TEMPLATE.format(
        params=" ".join(params),
        scalars=" ".join(f"{t} in{i} = jc::load_global<1>(params.in{i})[0];" for i, t in scalars),
        body="\n    ".join(statements(function, "value{}", "in{}")),
        result=function.results[0],
    )
