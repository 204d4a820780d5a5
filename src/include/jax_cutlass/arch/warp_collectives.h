// These instructions move values between the lanes of a warp. All lanes call them together.
#pragma once

#include "jax_cutlass/arch/types.h"

#define JC_LDMATRIX(form, address)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(address)                                                             \
               : "memory")

namespace jc {

// `lane` counts within the caller's own segment of kWidth lanes, and wraps around there.
template <int kWidth = kWarpSize>
JC_DEVICE unsigned shfl_sync(unsigned word, int lane) {
  return __shfl_sync(~0U, word, lane, kWidth);
}

JC_DEVICE bool any_sync(bool predicate) { return __any_sync(~0U, predicate ? 1 : 0) != 0; }

JC_DEVICE unsigned max_sync(unsigned value) {
#if JC_ARCH >= 800
  return __reduce_max_sync(~0U, value);
#else
  JC_UNROLL
  for (int bit = 1; bit < kWarpSize; bit *= 2)
    value = max_of(value, shfl_sync(value, static_cast<int>(threadIdx.x) ^ bit));
  return value;
#endif
}

// These count the lanes that have one value: those below this lane, and all of them.
struct Peers {
  int lower;
  int all;
};

JC_DEVICE Peers match_sync(int value) {
  const unsigned lanes = __match_any_sync(~0U, value);
  return {__popc(lanes & ((1U << threadIdx.x % kWarpSize) - 1)), __popc(lanes)};
}

// Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane l gives the address of row l
// % 8 of matrix l / 8, and receives word l % 4 of row l / 4 of each matrix, or of its transpose.
template <bool kTransposed>
JC_DEVICE Vector<unsigned, 4> ldmatrix_at(SharedAddress address) {
  Vector<unsigned, 4> words;
  if constexpr (kTransposed) {
    JC_LDMATRIX(".trans", address);
  } else {
    JC_LDMATRIX("", address);
  }
  return words;
}

template <bool kTransposed = false>
JC_DEVICE Vector<unsigned, 4> ldmatrix(const float* row) {
  return ldmatrix_at<kTransposed>(static_cast<SharedAddress>(__cvta_generic_to_shared(row)));
}

// It is the inverse of ldmatrix, and needs sm_90.
JC_DEVICE void stmatrix(float* row, const Vector<unsigned, 4>& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   static_cast<SharedAddress>(__cvta_generic_to_shared(row))),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace jc
