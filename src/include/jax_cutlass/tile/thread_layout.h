// Which thread of a SIMT block owns which accumulators.
#pragma once

#include "jax_cutlass/arch/types.h"

namespace jc {

// A thread's K-partition and the corner of its first cell.
struct ThreadPosition {
  int slice;
  int row;
  int column;
};

// A thread owns cells of 4 x 4 accumulators, one in each crossing of a band of rows and a band of
// columns. The threads of a slice together cover one crossing. Each slice covers the whole tile,
// for its own part of K.
//
// Tile gives kRows, kColumns, kThreadRows, kThreadColumns, kLaneRows (the lanes of a warp that lie
// along the rows) and kSlices.
template <class Tile>
struct SimtThreadLayout {
  static constexpr int kCell = kVectorWidth;
  static constexpr int kRowBands = Tile::kThreadRows / kCell;
  static constexpr int kColumnBands = Tile::kThreadColumns / kCell;
  static constexpr int kBandRows = Tile::kRows / kRowBands;
  static constexpr int kBandColumns = Tile::kColumns / kColumnBands;

  static constexpr int kLaneRows = Tile::kLaneRows;
  static constexpr int kLaneColumns = kWarpSize / kLaneRows;
  static constexpr int kWarpRows = kBandRows / (kCell * kLaneRows);
  static constexpr int kWarpColumns = kBandColumns / (kCell * kLaneColumns);
  static constexpr int kThreads = kWarpSize * kWarpRows * kWarpColumns * Tile::kSlices;

  static_assert(kWarpRows * kLaneRows * Tile::kThreadRows == Tile::kRows);
  static_assert(kWarpColumns * kLaneColumns * Tile::kThreadColumns == Tile::kColumns);
  static_assert(kLaneColumns >= 4, "the staged tile's skew assumes four lanes along a row");

  // Four neighbouring lanes form a 2 x 2 square. Shared memory serves a 16-byte read in half the
  // cycles when lanes ask for it in pairs, and in a square both operands' reads are paired.
  static JC_CONSTEXPR ThreadPosition position(int thread) {
    constexpr unsigned kPair = kLaneRows > 1 ? 2 : 1;
    const unsigned lane = static_cast<unsigned>(thread) % kWarpSize;
    const unsigned warp = static_cast<unsigned>(thread) / kWarpSize;
    const unsigned lane_row = lane % kPair + lane / (kPair * kLaneColumns) * kPair;
    const unsigned lane_column = lane / kPair % kLaneColumns;
    const unsigned warp_row = warp / kWarpColumns % kWarpRows;
    const unsigned warp_column = warp % kWarpColumns;
    return {Tile::kSlices > 1 ? static_cast<int>(warp / (kWarpRows * kWarpColumns)) : 0,
            static_cast<int>(warp_row * kLaneRows + lane_row) * kCell,
            static_cast<int>(warp_column * kLaneColumns + lane_column) * kCell};
  }
};

// One thread's accumulators. Value (i, j) lies at row (i / 4) * kBandRows + i % 4 from the thread's
// position, and likewise for its column.
template <class Tile, class T = float>
struct Accumulators {
  T values[Tile::kThreadRows][Tile::kThreadColumns];
};

}  // namespace jc
