// mma.sync: one warp multiplies 16 rows of A with 8 columns of B, from its registers.
#pragma once

#include "jax_cutlass/arch/types.h"

#define JC_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

namespace jc {

// 16 deep. With g = lane / 4 and q = lane % 4, a word holds the values at 2 q and 2 q + 1 along K.
// a[i] is in row g + 8 (i % 2) and 8 (i / 2) deeper, and b[i] in column g and 8 i deeper. sums[i]
// is at row g + 8 (i / 2) and column 2 q + i % 2.
template <class T>
JC_DEVICE void multiply_warp(float (&sums)[4], const Vector<unsigned, 4>& a,
                             const Vector<unsigned, 2>& b) {
  if constexpr (kIsSame<T, BFloat16>) {
    JC_MMA("bf16");
  } else {
    JC_MMA("f16");
  }
}

// Four deep, and rounded as fused multiply-adds are. a[i] is in row g + 8 i and b in column g, both
// q deep.
JC_DEVICE void multiply_warp(double (&sums)[4], const double (&a)[2], double b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6},"
      " {%0, %1, %2, %3};"
      : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
      : "d"(a[0]), "d"(a[1]), "d"(b));
#else
  JC_UNROLL
  for (int i = 0; i < 4; i += 2) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sums[i]), "+d"(sums[i + 1])
        : "d"(a[i / 2]), "d"(b));
  }
#endif
}

}  // namespace jc
