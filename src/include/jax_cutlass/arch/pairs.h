// These operate on two 16-bit floats packed into one word (f16x2 or bf16x2). They need sm_80.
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

// Returns a * b + c in bfloat16, rounded once.
JC_DEVICE unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Before sm_90, bfloat16 has only that instruction, so it also subtracts and multiplies.
template <class T>
JC_DEVICE unsigned subtract_pairs(unsigned a, unsigned b) {
  if constexpr (kIsSame<T, BFloat16>) {
#if JC_ARCH >= 900
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
    constexpr unsigned kMinusOnes = 0xbf80bf80U;
    a = multiply_add_pairs(b, kMinusOnes, a);
#endif
  } else {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// It keeps subnormal values.
template <class T>
JC_DEVICE unsigned multiply_pairs(unsigned a, unsigned b) {
  if constexpr (kIsSame<T, BFloat16>) {
#if JC_ARCH >= 900
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
    constexpr unsigned kMinusZeros = 0x80008000U;
    a = multiply_add_pairs(a, b, kMinusZeros);
#endif
  } else {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// Converts two fp8 values, which is exact.
template <int kExponentBits>
JC_DEVICE Vector<Float16, 2> to_float16(const Vector<Float8<kExponentBits>, 2>& codes) {
  unsigned result = 0;
#if JC_ARCH >= 890
  if constexpr (kExponentBits == 4) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(reinterpreted<Uint16>(codes)));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(result) : "h"(reinterpreted<Uint16>(codes)));
  }
#else
  // An e5m2 code is the upper byte of its float16.
  asm("prmt.b32 %0, %1, 0, 0x1404;" : "=r"(result) : "r"(unsigned{reinterpreted<Uint16>(codes)}));
  if constexpr (kExponentBits == 4) {
    constexpr unsigned kBoth = 0x10001U;
    const unsigned magnitudes = result >> 1 & 0x3f80U * kBoth;
    // Only NaN's seven ones carry into the first bit of the exponent, which then is all ones.
    const unsigned nans = (magnitudes + 0x80U * kBoth) & 0x4000U * kBoth;
    // The factor 2^8 makes up for the difference in exponent bias.
    result =
        multiply_pairs<Float16>((result & 0x8000U * kBoth) | magnitudes | nans, 0x5c00U * kBoth);
  }
#endif
  return reinterpreted<Vector<Float16, 2>>(result);
}

}  // namespace jc
