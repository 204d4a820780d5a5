"""The family for the tensor cores of every GPU from sm_80 on but Hopper (multistage_gemm.h).

It takes 16-bit, TF32 and int8 operands, and quantised weights. cp.async copies whole vectors, so
XLA pads the same operands as for TMA. A tile has as many stages as the GPU has room for.
"""

from collections.abc import Iterator

from jax_cutlass._src.ir.dtypes import DOUBLE_TYPES, FP8_TYPES
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels import packed
from jax_cutlass._src.kernels.families.multistage import dequantizing, operands
from jax_cutlass._src.kernels.families.multistage.plan import MultistagePlan
from jax_cutlass._src.kernels.problem import Problem


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    a, gemm = problem.a.dtype, problem.gemm
    if not problem.tensor_cores or a in DOUBLE_TYPES:
        return "its types or its precision rule out the multistage kernel"
    if gpu.has_wgmma:
        return "Hopper has faster kernels"
    if not gpu.has_cp_async:
        return f"our kernels for tensor cores need sm_80 or later, not {gpu.arch}"
    if a in FP8_TYPES:
        return f"our kernel for two fp8 operands needs Hopper, not {gpu.arch}"
    if a == "int8" and gemm.dtype.name != "int32":
        return f"kernels do not make {gemm.dtype.name} from int8"
    if gemm.quantization and packed.is_too_large(problem):
        return "our kernels do not take quantised matrices so large"
    if a != problem.b.dtype and not gemm.quantization:
        return "our kernels for tensor cores do not take operands of two types"
    return None


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    """No other family comes close on int8 or ragged products, or rounds as this one does."""
    gemm = problem.gemm
    if gemm.quantization or problem.a.dtype in FP8_TYPES:
        return not gpu.has_wgmma
    is_special = problem.a.dtype == "int8" or gemm.groups or gemm.batch_invariant
    return bool(is_special) and why_not(problem, gpu) is None


def plans(problem: Problem, gpu: Gpu) -> Iterator[MultistagePlan]:
    """Every tile adds a row's terms in the same order."""
    expands = problem.gemm.quantization and problem.gemm.quantization.dtype
    for plan in (dequantizing if expands else operands).plans(problem, gpu):
        yield from plan.variants()
