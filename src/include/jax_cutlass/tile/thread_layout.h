// Says which thread of a SIMT block owns which accumulators.
#pragma once

#include "jax_cutlass/arch/types.h"

namespace jc {

// Gives a thread's K-partition, and the row and the column of its first accumulator.
struct ThreadPosition {
  int slice;
  int row;
  int column;
};

// A thread owns kIterationsM x kIterationsN microtiles of 4 x 4 accumulators, which are kDeltaM
// rows and kDeltaN columns apart. One microtile of each thread in a slice covers kDeltaM x kDeltaN.
// Each slice covers the whole tile, for its own part of K (sliced-K).
//
// Tile gives kTileM, kTileN, kThreadM, kThreadN, kSlices, and kLanesM, which is how many lanes of a
// warp lie along M.
template <class Tile>
struct SimtThreadLayout {
  static constexpr int kMicrotile = kVectorWidth;
  static constexpr int kIterationsM = Tile::kThreadM / kMicrotile;
  static constexpr int kIterationsN = Tile::kThreadN / kMicrotile;
  static constexpr int kDeltaM = Tile::kTileM / kIterationsM;
  static constexpr int kDeltaN = Tile::kTileN / kIterationsN;

  static constexpr int kLanesM = Tile::kLanesM;
  static constexpr int kLanesN = kWarpSize / kLanesM;
  static constexpr int kWarpsM = kDeltaM / (kMicrotile * kLanesM);
  static constexpr int kWarpsN = kDeltaN / (kMicrotile * kLanesN);
  static constexpr int kThreads = kWarpSize * kWarpsM * kWarpsN * Tile::kSlices;

  static_assert(kWarpsM * kLanesM * Tile::kThreadM == Tile::kTileM);
  static_assert(kWarpsN * kLanesN * Tile::kThreadN == Tile::kTileN);
  static_assert(kLanesN >= 4, "the staged tile's skew assumes four lanes along a row");

  // These say how far from a thread's position its accumulator (i, j) lies.
  static JC_CONSTEXPR int row_offset(int i) { return i / kMicrotile * kDeltaM + i % kMicrotile; }
  static JC_CONSTEXPR int column_offset(int j) { return j / kMicrotile * kDeltaN + j % kMicrotile; }

  // Four neighbouring lanes form a 2 x 2 square. Shared memory serves a 16-byte read in half the
  // cycles when lanes ask for it in pairs, and in a square both operands' reads are paired.
  static JC_CONSTEXPR ThreadPosition position(int thread) {
    constexpr unsigned kPair = kLanesM > 1 ? 2 : 1;
    const unsigned lane = static_cast<unsigned>(thread) % kWarpSize;
    const unsigned warp = static_cast<unsigned>(thread) / kWarpSize;
    const unsigned lane_row = lane % kPair + lane / (kPair * kLanesN) * kPair;
    const unsigned lane_column = lane / kPair % kLanesN;
    const unsigned warp_row = warp / kWarpsN % kWarpsM;
    const unsigned warp_column = warp % kWarpsN;
    return {Tile::kSlices > 1 ? static_cast<int>(warp / (kWarpsM * kWarpsN)) : 0,
            static_cast<int>(warp_row * kLanesM + lane_row) * kMicrotile,
            static_cast<int>(warp_column * kLanesN + lane_column) * kMicrotile};
  }
};

// These are one thread's accumulators.
template <class Tile, class T = float>
struct Accumulators {
  T values[Tile::kThreadM][Tile::kThreadN];
};

}  // namespace jc
