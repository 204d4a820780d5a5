// Which warp of an mma.sync block owns which accumulators.
#pragma once

#include "jax_cutlass/tile/thread_layout.h"

namespace jc {

// A warp owns kWarpRows x kWarpColumns accumulators, in squares of 16 x 16. Each slice covers the
// whole tile, for its own part of K.
//
// Tile gives kRows, kColumns, kWarpRows, kWarpColumns and kSlices.
template <class Tile>
struct MmaWarpLayout {
  static constexpr int kSquare = 16;
  static constexpr int kSquaresDown = Tile::kWarpRows / kSquare;
  static constexpr int kSquaresAcross = Tile::kWarpColumns / kSquare;
  static constexpr unsigned kWarpsDown = Tile::kRows / Tile::kWarpRows;
  static constexpr unsigned kWarpsAcross = Tile::kColumns / Tile::kWarpColumns;
  static constexpr int kThreads = kWarpSize * kWarpsDown * kWarpsAcross * Tile::kSlices;

  // Of one lane: by square, then by its two halves, then as multiply_warp has them.
  template <class T>
  struct Sums {
    T values[kSquaresDown][kSquaresAcross][2][4];
  };

  // The corner of the thread's warp.
  static JC_CONSTEXPR ThreadPosition position(int thread) {
    const unsigned warp = static_cast<unsigned>(thread) / kWarpSize;
    return {Tile::kSlices > 1 ? static_cast<int>(warp / (kWarpsDown * kWarpsAcross)) : 0,
            static_cast<int>(warp / kWarpsAcross % kWarpsDown) * Tile::kWarpRows,
            static_cast<int>(warp % kWarpsAcross) * Tile::kWarpColumns};
  }
};

}  // namespace jc
