// These read a stage of a mainloop by its address in shared memory, whether TMA or cp.async filled
// it.
#pragma once

#include "jax_cutlass/arch/warp_collectives.h"

namespace jc {

// Reads a value of a stage that the thread has waited for.
template <class T>
JC_DEVICE T load_from_stage(SharedAddress address) {
  Select<sizeof(T) == 8, Uint64, unsigned> word = 0;
  if constexpr (sizeof(T) == 8) {
    asm volatile("ld.shared.b64 %0, [%1];" : "=l"(word) : "r"(address) : "memory");
  } else if constexpr (sizeof(T) == 1) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  } else if constexpr (sizeof(T) == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  }
  constexpr int kWordBytes = sizeof(word);
  return reinterpreted<Vector<T, kWordBytes / sizeof(T)>>(word)[0];
}

// Runs ldmatrix on such a stage.
template <bool kTransposed = false>
JC_DEVICE Vector<unsigned, 4> ldmatrix_from_stage(SharedAddress row) {
  return ldmatrix_at<kTransposed>(row);
}

}  // namespace jc
