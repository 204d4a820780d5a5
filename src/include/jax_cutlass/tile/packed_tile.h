// Describes the layout of one stage of an operand in shared memory, for mma.sync.
#pragma once

#include "jax_cutlass/tile/thread_map.h"

namespace jc {

// A tile is kExtentOuter rows of A or columns of B, by kExtentK values of K. It keeps the order of
// global memory, without gaps between values. Sizes and offsets count words.
template <class T, int kExtentOuter, int kExtentK, bool kSourceKMajor>
struct PackedTile {
  using Value = T;
  static constexpr bool kKMajorShared = false;  // It has none of an OperandTile's other forms.
  static constexpr bool kTransposes = false;
  static constexpr int kOuter = kExtentOuter;
  static constexpr int kTileK = kExtentK;
  static constexpr bool kKMajor = kSourceKMajor;
  static constexpr int kContiguous = kKMajor ? kTileK : kExtentOuter;
  static constexpr int kStrided = kKMajor ? kExtentOuter : kTileK;

  // The lines that a warp reads together must fall in different banks. For ldmatrix those are
  // eight, with one vector each. Wider values come as 128 bytes from four lines, or from two.
  static constexpr int kPadding = sizeof(T) == 2 ? 4 : sizeof(T) == 16 && kKMajor ? 16 : 8;
  static constexpr int kPitch = kContiguous * sizeof(T) / 4 + kPadding;
  static constexpr int kSize = kStrided * kPitch;

  static JC_CONSTEXPR int offset(PitchLinear source) {
    return source.strided * kPitch + source.contiguous * static_cast<int>(sizeof(T)) / 4;
  }

  static JC_DEVICE const float* moved(const float* tile, int first, PitchLinear delta) {
    return tile + first + offset(delta);
  }

  static JC_CONSTEXPR int offset(int outer, int k) {
    return offset(kKMajor ? PitchLinear{k, outer} : PitchLinear{outer, k});
  }
};

}  // namespace jc
