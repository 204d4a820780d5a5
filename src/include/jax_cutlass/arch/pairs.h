// These operate on two 16-bit floats packed into one word (f16x2 or bf16x2). They need sm_90.
#pragma once

#include "jax_cutlass/arch/types.h"

namespace jc {

// Returns (word & mask) ^ flip in one lop3. The compiler would spend an instruction on each
// constant.
JC_DEVICE unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flip) {
  unsigned result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(flip));
  return result;
}

template <class T>
JC_DEVICE unsigned subtract_pairs(unsigned a, unsigned b) {
  if constexpr (kIsSame<T, BFloat16>) {
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// It keeps subnormal values.
template <class T>
JC_DEVICE unsigned multiply_pairs(unsigned a, unsigned b) {
  if constexpr (kIsSame<T, BFloat16>) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// Returns a * b + c in bfloat16, rounded once.
JC_DEVICE unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Converts two fp8 values, which is exact.
template <int kExponentBits>
JC_DEVICE Vector<Float16, 2> to_float16(const Vector<Float8<kExponentBits>, 2>& codes) {
  unsigned result = 0;
  if constexpr (kExponentBits == 4) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(reinterpreted<Uint16>(codes)));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(result) : "h"(reinterpreted<Uint16>(codes)));
  }
  return reinterpreted<Vector<Float16, 2>>(result);
}

}  // namespace jc
