// How one stage of an operand lies in shared memory for mma.sync.
#pragma once

#include "jax_cutlass/tile/thread_map.h"

namespace jc {

// kTileOuter rows of A or columns of B, kTileDepth deep, in the order of global memory and without
// gaps between values. Sizes and offsets count words.
template <class T, int kTileOuter, int kTileDepth, bool kSourceKContiguous>
struct PackedTile {
  using Value = T;
  static constexpr bool kKMajor = false;  // It has none of an OperandTile's other forms.
  static constexpr bool kTransposes = false;
  static constexpr int kOuter = kTileOuter;
  static constexpr int kDepth = kTileDepth;
  static constexpr bool kKContiguous = kSourceKContiguous;
  static constexpr int kContiguous = kKContiguous ? kDepth : kTileOuter;
  static constexpr int kStrided = kKContiguous ? kTileOuter : kDepth;

  // The lines that a warp reads together must fall in different banks. For ldmatrix those are
  // eight, with one vector each. Wider values come as 128 bytes from four lines, or from two.
  static constexpr int kPadding = sizeof(T) == 2 ? 4 : sizeof(T) == 16 && kKContiguous ? 16 : 8;
  static constexpr int kPitch = kContiguous * sizeof(T) / 4 + kPadding;
  static constexpr int kSize = kStrided * kPitch;

  static JC_CONSTEXPR int offset(PitchLinear source) {
    return source.strided * kPitch + source.contiguous * static_cast<int>(sizeof(T)) / 4;
  }

  static JC_CONSTEXPR int offset(int outer, int k) {
    return offset(kKContiguous ? PitchLinear{k, outer} : PitchLinear{outer, k});
  }
};

}  // namespace jc
