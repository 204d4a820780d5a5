// This warp operator multiplies with one fused multiply-add for each product.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/arithmetic.h"
#include "jax_cutlass/tile/schedule.h"
#include "jax_cutlass/tile/thread_layout.h"

namespace jc {

// Holds a thread's kCount values of one operand, double-buffered in registers. They lie in groups
// of four that are kDelta apart.
template <class Tile, int kCount, int kDelta>
class SimtFragments {
  using T = typename Tile::Value;
  static constexpr int kMicrotile = kVectorWidth;
  static constexpr int kStepsPerLoad =
      Tile::kKMajorShared ? kVectorWidth : 1;  // One load serves this many steps.

 public:
  JC_DEVICE SimtFragments(int outer, int k) : first_(Tile::offset(outer, k)) {}

  JC_DEVICE void load(const float* stage, int step) {
    if (step % kStepsPerLoad != 0) return;
    JC_UNROLL
    for (int i = 0; i < kCount; i += kMicrotile / kStepsPerLoad) {
      const int outer = i / kMicrotile * kDelta + i % kMicrotile;
      const auto vector = load_shared<kVectorWidth>(
          reinterpret_cast<const T*>(stage + first_ + Tile::offset(outer, step)));
      JC_UNROLL
      for (int v = 0; v < kVectorWidth; ++v) {
        if constexpr (Tile::kKMajorShared) {
          values_[(step + v) % (2 * kStepsPerLoad)][i] = vector[v];
        } else {
          values_[step % 2][i + v] = vector[v];
        }
      }
    }
  }

  JC_DEVICE T at(int step, int i) const { return values_[step % (2 * kStepsPerLoad)][i]; }

  static constexpr int kPeriod = 2 * kStepsPerLoad;

 private:
  int first_;
  T values_[2 * kStepsPerLoad][kCount] = {};
};

// A stage is multiplied in kSteps steps. `load` reads a step's fragments, and may be called one
// step ahead of `multiply`. Each accumulator sums its products in the order of K.
template <class Tile, class TileA, class TileB, class Accumulator = float>
class SimtWarpOp {
  using Layout = SimtThreadLayout<Tile>;
  using FragmentsA = SimtFragments<TileA, Tile::kThreadM, Layout::kDeltaM>;
  using FragmentsB = SimtFragments<TileB, Tile::kThreadN, Layout::kDeltaN>;

 public:
  struct Params {};
  using Result = Accumulators<Tile, Accumulator>;
  static constexpr int kSteps = Tile::kTileK / Tile::kSlices;
  static_assert(kSteps % FragmentsA::kPeriod == 0 && kSteps % FragmentsB::kPeriod == 0);

  JC_DEVICE SimtWarpOp(ThreadPosition position, const Params& /*params*/, const Work& /*work*/)
      : a_(position.row, position.slice * kSteps), b_(position.column, position.slice * kSteps) {}

  static JC_DEVICE Result identity() { return {}; }

  JC_DEVICE void load(const float* stage_a, const float* stage_b, int step) {
    a_.load(stage_a, step);
    b_.load(stage_b, step);
  }

  // The order is serpentine, so that each instruction shares an operand with the one before it and
  // finds it in the reuse cache: the register file cannot deliver three operands a cycle.
  JC_DEVICE void multiply(int step, Result& accum) const {
    JC_UNROLL
    for (int i = 0; i < Tile::kThreadM; ++i) {
      JC_UNROLL
      for (int n = 0; n < Tile::kThreadN; ++n) {
        const int j = i % 2 == 0 ? n : Tile::kThreadN - 1 - n;
        accum.values[i][j] = add_product(Accumulator(a_.at(step, i)), Accumulator(b_.at(step, j)),
                                         accum.values[i][j]);
      }
    }
  }

 private:
  FragmentsA a_;
  FragmentsB b_;
};

}  // namespace jc
