"""The launch of kernel/row_sum.h, which sums each token's experts."""

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import VECTOR_BYTES, WARP
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.kernels.buffers import Argument, Result
from jax_cutlass._src.kernels.params import NULL, divisor
from jax_cutlass._src.kernels.source import CXX_TYPES, SHORT_TYPES, Launch, type_names

_THREADS = 4 * WARP
_MAX_TERMS = 8  # So many loads in flight keep the memory busy.


def launch(
    table: Argument, terms: Argument, weights: Argument | None, starts: Argument | None, dtype: str
) -> Launch:
    """Without `starts`, `terms` has a row for each row of the result."""
    table_rows, columns = table.shape
    rows = terms.shape[0] if starts is None else starts.size - 1
    usual_terms = ceil_div(terms.size, rows)
    width = VECTOR_BYTES // max(table.dtype.itemsize, ELEMENT_BYTES[dtype])
    row_vectors = ceil_div(columns, width)
    return Launch(
        name=f"jc_row_sum_{type_names(SHORT_TYPES[table.dtype.name], SHORT_TYPES[dtype])}",
        template="RowSum<Config>",
        headers=["kernel/row_sum.h"],
        config={
            "Element": CXX_TYPES[table.dtype.name],
            "Weight": CXX_TYPES[weights.dtype.name if weights else "float32"],
            "Output": CXX_TYPES[dtype],
            "kThreads": _THREADS,
            "kWeighted": weights is not None,
            "kHasStarts": starts is not None,
            "kTerms": min(1 << (usual_terms - 1).bit_length(), _MAX_TERMS),
        },
        params={
            "table": table,
            "terms": {"entries": terms, "table_rows": table_rows},
            "weights": weights or NULL,
            "starts": starts or NULL,
            "result": Result(0),
            "row_terms": usual_terms,
            "columns": columns,
            "vectors": rows * row_vectors,
            "row_vectors": divisor(row_vectors),
        },
        grid=(ceil_div(rows * row_vectors, _THREADS), 1, 1),
        threads=_THREADS,
    )
