// How one stage of an operand lies in shared memory.
#pragma once

#include "jax_cutlass/tile/thread_map.h"

namespace jc {

// kTileOuter rows of A or columns of B, kTileDepth deep, as values of T. An operand that is
// contiguous along K in global memory is transposed as it is loaded, unless kKeepsKMajor. Keeping
// it saves copy instructions and costs registers, which pays where memory is the limit. Sizes and
// offsets count floats.
template <int kTileOuter, int kTileDepth, bool kSourceKContiguous, bool kKeepsKMajor,
          class T = float>
struct OperandTile {
  using Value = T;
  static constexpr int kOuter = kTileOuter;
  static constexpr int kDepth = kTileDepth;
  static constexpr bool kKContiguous = kSourceKContiguous;
  static constexpr bool kKMajor = kKContiguous && kKeepsKMajor;
  static constexpr bool kTransposes = kKContiguous && !kKMajor;

  // The shape in global memory.
  static constexpr int kContiguous = kKContiguous ? kDepth : kOuter;
  static constexpr int kStrided = kKContiguous ? kOuter : kDepth;

  // A transposing store runs down a column, which one vector of padding spreads over the banks.
  static constexpr int kPitch = kTransposes && kOuter % 8 == 0 ? kOuter + kVectorWidth : kOuter;
  // K-major, lanes read rows that are four apart, so each four rows are padded by one vector.
  static constexpr int kSize = kWordsOf<T> * (kKMajor ? kOuter * (kDepth + 1) : kDepth * kPitch);

  static JC_CONSTEXPR int offset(int outer, int k) {
    return kWordsOf<T> *
           (kKMajor ? outer * kDepth + (outer & -kVectorWidth) + k : k * kPitch + outer);
  }

  static JC_CONSTEXPR int offset(PitchLinear source) {
    return kKContiguous ? offset(source.strided, source.contiguous)
                        : offset(source.contiguous, source.strided);
  }
};

// The first half of a tile's rows or columns. The second lies offset(kOuter, 0) further on.
template <class Tile>
struct HalfTile : Tile {
  static constexpr int kOuter = Tile::kOuter / 2;
  static constexpr int kContiguous = Tile::kKContiguous ? Tile::kDepth : kOuter;
  static constexpr int kStrided = Tile::kKContiguous ? kOuter : Tile::kDepth;
};

}  // namespace jc
