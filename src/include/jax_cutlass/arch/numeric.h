// These are the arithmetic operations whose rounding or width an instruction fixes.
#pragma once

#include "jax_cutlass/arch/types.h"

namespace jc {

JC_DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
JC_DEVICE double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }

JC_DEVICE unsigned multiply_high(unsigned a, unsigned b) { return __umulhi(a, b); }

JC_DEVICE float to_float(float value) { return value; }

JC_DEVICE float to_float(Float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

// Written as a shift, this takes two instructions for the upper half of a word.
JC_DEVICE float to_float(BFloat16 value) {
  float result;
  asm("mov.b32 %0, {0, %1};" : "=f"(result) : "h"(value.bits));
  return result;
}

// Rounds to the nearest T, ties to even.
template <class T>
JC_DEVICE T from_float(float value) {
  T result;
  if constexpr (kIsSame<T, float>) {
    result = value;
  } else if constexpr (kIsSame<T, Float16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else {
#if JC_ARCH >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
    const unsigned bits = __float_as_uint(value);
    const unsigned rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
    result.bits = static_cast<unsigned short>(value == value ? rounded : 0x7fffU);
#endif
  }
  return result;
}

// Rounds two values to a 16-bit T, in one instruction where the architecture has it.
template <class T>
JC_DEVICE Vector<T, 2> from_floats(float first, float second) {
#if JC_ARCH >= 800
  unsigned bits = 0;
  if constexpr (kIsSame<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  }
  return reinterpreted<Vector<T, 2>>(bits);
#else
  return {{from_float<T>(first), from_float<T>(second)}};
#endif
}

// Rounds to the nearest TF32 value, ties to even, as TMA does. It needs sm_90.
JC_DEVICE float round_to_tf32(float value) {
  unsigned bits = 0;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

}  // namespace jc
