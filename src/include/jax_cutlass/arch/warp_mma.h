// With mma.sync, one warp multiplies 16 rows of A by 8 columns of B, from its registers.
#pragma once

#include "jax_cutlass/arch/types.h"

#define JC_MMA(shape, type)                                                  \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

namespace jc {

// Computes an m16n8k16 tile. With g = lane / 4 and q = lane % 4, a word holds the values at k = 2 q
// and 2 q + 1. a[i] is in row g + 8 (i % 2) with k larger by 8 (i / 2), and b[i] is in column g
// with k larger by 8 i. accum[i] is at row g + 8 (i / 2) and column 2 q + i % 2.
//
// For float the tile is m16n8k8 in TF32. A word then holds the value at k = q, and 4 replaces 8.
template <class T>
JC_DEVICE void mma_sync(float (&accum)[4], const Vector<unsigned, 4>& a,
                        const Vector<unsigned, 2>& b) {
  if constexpr (kIsSame<T, BFloat16>) {
    JC_MMA("m16n8k16", "bf16");
  } else if constexpr (kIsSame<T, Float16>) {
    JC_MMA("m16n8k16", "f16");
  } else {
    JC_MMA("m16n8k8", "tf32");
  }
}

// For Int8 the tile is m16n8k32. A word holds the four values from k = 4 q on, and 16 replaces 8.
// Sums wrap around.
template <class T>
JC_DEVICE void mma_sync(Int32 (&accum)[4], const Vector<unsigned, 4>& a,
                        const Vector<unsigned, 2>& b) {
  static_assert(kIsSame<T, Int8>);
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(accum[0]), "+r"(accum[1]), "+r"(accum[2]), "+r"(accum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Computes an m16n8k4 tile, rounded as fused multiply-adds are. a[i] is in row g + 8 i and b is in
// column g, both at k = q.
JC_DEVICE void mma_sync(double (&accum)[4], const double (&a)[2], double b) {
#if JC_ARCH >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6},"
      " {%0, %1, %2, %3};"
      : "+d"(accum[0]), "+d"(accum[1]), "+d"(accum[2]), "+d"(accum[3])
      : "d"(a[0]), "d"(a[1]), "d"(b));
#else
  JC_UNROLL
  for (int i = 0; i < 4; i += 2) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(accum[i]), "+d"(accum[i + 1])
        : "d"(a[i / 2]), "d"(b));
  }
#endif
}

}  // namespace jc
