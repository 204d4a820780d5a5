// These are the mathematical functions that plain C++ lacks or gets wrong. The compiler declares
// the rest itself.
#pragma once

#include "jax_cutlass/arch/types.h"

namespace jc {

JC_DEVICE float inverse_erf(float x) { return erfinvf(x); }
JC_DEVICE double inverse_erf(double x) { return erfinv(x); }

JC_DEVICE float inverse_sqrt(float x) { return rsqrtf(x); }
JC_DEVICE double inverse_sqrt(double x) { return rsqrt(x); }

// Returns 1 / x to within one ulp. Exact division has a branch, which keeps the compiler from
// working on several elements at once.
JC_DEVICE float near_reciprocal(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
JC_DEVICE double near_reciprocal(double x) { return 1 / x; }

// Each of these is one instruction, is accurate to about two ulps, and flushes subnormals to zero.
JC_DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JC_DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// This is one instruction too, with a relative error of 2^-11.
JC_DEVICE float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T>
JC_DEVICE T negated(T x) {
  return -x;
}

// Left to itself the compiler narrows this to neg.s16, which ptxas 13.0 does not wrap at -32768.
JC_DEVICE Uint32 negated(Uint32 x) {
  asm("neg.s32 %0, %0;" : "+r"(x));
  return x;
}

// The maximum and the minimum propagate NaN, and take -0 to be less than +0.
JC_DEVICE double maximum(double x, double y) { return x != x || y != y ? x + y : fmax(x, y); }

JC_DEVICE float maximum(float x, float y) {
#if JC_ARCH >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
#else
  return x != x || y != y ? x + y : fmaxf(x, y);
#endif
}

JC_DEVICE double minimum(double x, double y) { return x != x || y != y ? x + y : fmin(x, y); }

JC_DEVICE float minimum(float x, float y) {
#if JC_ARCH >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
#else
  return x != x || y != y ? x + y : fminf(x, y);
#endif
}

}  // namespace jc
