// Partial results pass from one kernel to the next in the order of a warp's registers. That needs
// no shared memory, and every access is coalesced.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/arithmetic.h"

namespace jc {

// A workspace holds the accumulators of many warps, which `index` counts. Registers hold the bits
// of an Accumulator. XLA allocates the workspace as a result, so it is aligned for vectors.
template <class Accumulator, int kMmasM, int kCount>
struct WarpPartials {
  using Registers = float[kMmasM][kCount];

  static JC_DEVICE void store(float* workspace, unsigned index, int lane, const Registers& accum) {
    float* first = workspace + offset(index, lane);
    JC_UNROLL
    for (int i = 0; i < kMmasM * kCount; i += kVectorWidth) {
      const float* own = accum[i / kCount] + i % kCount;
      store_global<kVectorWidth>(first + i * kWarpSize, {{own[0], own[1], own[2], own[3]}});
    }
  }

  static JC_DEVICE void add(const float* workspace, unsigned index, int lane, Registers& accum) {
    const float* first = workspace + offset(index, lane);
    JC_UNROLL
    for (int i = 0; i < kMmasM * kCount; i += kVectorWidth) {
      const auto part = load_global<kVectorWidth>(first + i * kWarpSize);
      JC_UNROLL
      for (int j = 0; j < kVectorWidth; ++j) {
        float& sum = accum[i / kCount][i % kCount + j];
        sum = reinterpreted<float>(Addition::combine(reinterpreted<Accumulator>(sum),
                                                     reinterpreted<Accumulator>(part[j])));
      }
    }
  }

 private:
  static JC_DEVICE Offset offset(unsigned index, int lane) {
    return Offset{index} * (kMmasM * kCount * kWarpSize) + Offset{lane} * kVectorWidth;
  }
};

}  // namespace jc
