// The warp operator that multiplies with one fused multiply-add for each product.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/arithmetic.h"
#include "jax_cutlass/tile/thread_layout.h"

namespace jc {

// A thread's kCount values of one operand, double-buffered in registers. They lie in cells of four,
// kBand apart.
template <class Tile, int kCount, int kBand>
class SimtFragments {
  using T = typename Tile::Value;
  static constexpr int kCell = kVectorWidth;
  static constexpr int kGroup = Tile::kKMajor ? kVectorWidth : 1;  // Steps that one read serves.

 public:
  JC_DEVICE SimtFragments(int outer, int k) : first_(Tile::offset(outer, k)) {}

  JC_DEVICE void load(const float* stage, int step) {
    if (step % kGroup != 0) return;
    JC_UNROLL
    for (int i = 0; i < kCount; i += kCell / kGroup) {
      const int outer = i / kCell * kBand + i % kCell;
      const auto vector = load_shared<kVectorWidth>(
          reinterpret_cast<const T*>(stage + first_ + Tile::offset(outer, step)));
      JC_UNROLL
      for (int v = 0; v < kVectorWidth; ++v) {
        if constexpr (Tile::kKMajor) {
          values_[(step + v) % (2 * kGroup)][i] = vector[v];
        } else {
          values_[step % 2][i + v] = vector[v];
        }
      }
    }
  }

  JC_DEVICE T at(int step, int i) const { return values_[step % (2 * kGroup)][i]; }

  static constexpr int kPeriod = 2 * kGroup;

 private:
  int first_;
  T values_[2 * kGroup][kCount] = {};
};

// A stage is multiplied in kSteps steps. `load` reads a step's fragments, and may be called one
// step ahead of `multiply`. Each accumulator sums its products in the order of K.
template <class Tile, class TileA, class TileB, class Sum = float>
class SimtWarpOp {
  using Layout = SimtThreadLayout<Tile>;
  using FragmentsA = SimtFragments<TileA, Tile::kThreadRows, Layout::kBandRows>;
  using FragmentsB = SimtFragments<TileB, Tile::kThreadColumns, Layout::kBandColumns>;

 public:
  struct Params {};
  using Result = Accumulators<Tile, Sum>;
  static constexpr int kSteps = Tile::kDepth / Tile::kSlices;
  static_assert(kSteps % FragmentsA::kPeriod == 0 && kSteps % FragmentsB::kPeriod == 0);

  JC_DEVICE SimtWarpOp(ThreadPosition position, const Params& /*params*/)
      : a_(position.row, position.slice * kSteps), b_(position.column, position.slice * kSteps) {}

  static JC_DEVICE Result identity() { return {}; }

  JC_DEVICE void load(const float* stage_a, const float* stage_b, int step) {
    a_.load(stage_a, step);
    b_.load(stage_b, step);
  }

  // The order snakes, so that each instruction shares an operand with the one before it and finds
  // it in the reuse cache: the register file cannot deliver three operands a cycle.
  JC_DEVICE void multiply(int step, Result& sums) const {
    JC_UNROLL
    for (int i = 0; i < Tile::kThreadRows; ++i) {
      JC_UNROLL
      for (int n = 0; n < Tile::kThreadColumns; ++n) {
        const int j = i % 2 == 0 ? n : Tile::kThreadColumns - 1 - n;
        sums.values[i][j] =
            add_product(Sum(a_.at(step, i)), Sum(b_.at(step, j)), sums.values[i][j]);
      }
    }
  }

 private:
  FragmentsA a_;
  FragmentsB b_;
};

}  // namespace jc
