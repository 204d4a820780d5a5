// The functions of CUDA's math library that C++ lacks. The compiler declares the others itself.
#pragma once

#include "jax_cutlass/arch/types.h"

namespace jc {

JC_DEVICE float inverse_erf(float x) { return erfinvf(x); }
JC_DEVICE double inverse_erf(double x) { return erfinv(x); }

JC_DEVICE float inverse_sqrt(float x) { return rsqrtf(x); }
JC_DEVICE double inverse_sqrt(double x) { return rsqrt(x); }

// NaN wins, and -0 is less than +0.
JC_DEVICE double maximum(double x, double y) { return x != x || y != y ? x + y : fmax(x, y); }

JC_DEVICE float maximum(float x, float y) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
#else
  return x != x || y != y ? x + y : fmaxf(x, y);
#endif
}

}  // namespace jc
