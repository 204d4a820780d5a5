// How one stage of a 16-bit operand lies in shared memory for mma.sync.
#pragma once

#include "jax_cutlass/tile/thread_map.h"

namespace jc {

// kTileOuter rows of A or columns of B, kTileDepth deep, in the order of global memory and with two
// values to a word. Sizes and offsets count words.
template <int kTileOuter, int kTileDepth, bool kSourceKContiguous>
struct PackedTile {
  static constexpr int kOuter = kTileOuter;
  static constexpr int kDepth = kTileDepth;
  static constexpr bool kKContiguous = kSourceKContiguous;
  static constexpr int kContiguous = kKContiguous ? kDepth : kTileOuter;
  static constexpr int kStrided = kKContiguous ? kTileOuter : kDepth;

  // An odd number of vectors, so that the eight lines of an ldmatrix fall in different banks.
  static constexpr int kPitch = kContiguous / 2 + kVectorWidth;
  static constexpr int kSize = kStrided * kPitch;

  static JC_CONSTEXPR int offset(PitchLinear source) {
    return source.strided * kPitch + source.contiguous / 2;
  }

  static JC_CONSTEXPR int offset(int outer, int k) {
    return offset(kKContiguous ? PitchLinear{k, outer} : PitchLinear{outer, k});
  }
};

}  // namespace jc
