// This warp operator reduces any function of a value of A and a value of B.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/mainloop/term_operand.h"
#include "jax_cutlass/tile/arithmetic.h"
#include "jax_cutlass/tile/thread_layout.h"

namespace jc {

// Config gives the tile, Reduction, kUnroll and Term. Python generates that: it has Params, is
// constructed from them, and is called with the two values and the accumulator's coordinates. It
// holds any further operands, which `move_to` takes to a value of K.
//
// No padding is neutral for every function, so it takes a stage at a time, in a loop that stops
// where K does. That also keeps the code of a long function small.
template <class Config, class TileA, class TileB, class Accumulator>
class SemiringWarpOp {
  using Layout = SimtThreadLayout<Config>;
  using Reduction = typename Config::Reduction;
  static constexpr int kSliceK = Config::kTileK / Config::kSlices;
  static constexpr int kUnroll = Config::kUnroll;

 public:
  using Params = typename Config::Term::Params;
  using Result = Accumulators<Config, Accumulator>;
  static constexpr int kSteps = 0;

  JC_DEVICE SemiringWarpOp(ThreadPosition position, const Params& params, const Work& work)
      : position_(position), term_(params, work, position), k_end_(work.k + work.k_extent) {}

  static JC_DEVICE Result identity() {
    Result accum;
    JC_UNROLL
    for (auto& row : accum.values) {
      JC_UNROLL
      for (Accumulator& sum : row) sum = Reduction::template identity<Accumulator>();
    }
    return accum;
  }

  // K has `k_extent` more values, from the start of these stages.
  JC_DEVICE void multiply(const float* stage_a, const float* stage_b, int k_extent, Result& accum) {
    const int first = position_.slice * kSliceK;
    const int count = min_of(k_extent - first, kSliceK);
    const float* line_a = stage_a + TileA::offset(position_.row, first);
    const float* line_b = stage_b + TileB::offset(position_.column, first);
    JC_UNROLL_BY(kUnroll)
    for (int k = 0; k < count; ++k) {
      term_.move_to(k_end_ - k_extent + first + k);
      step(line_a, line_b, k, accum);
    }
  }

 private:
  JC_DEVICE void step(const float* line_a, const float* line_b, int k, Result& accum) const {
    typename TileA::Value a[Config::kThreadM];
    typename TileB::Value b[Config::kThreadN];
    read<TileA, Layout::kDeltaM>(line_a + TileA::offset(0, k), a);
    read<TileB, Layout::kDeltaN>(line_b + TileB::offset(0, k), b);
    JC_UNROLL
    for (int i = 0; i < Config::kThreadM; ++i) {
      JC_UNROLL
      for (int j = 0; j < Config::kThreadN; ++j) {
        Accumulator& sum = accum.values[i][j];
        sum = Reduction::combine(sum, static_cast<Accumulator>(term_(a[i], b[j], i, j)));
      }
    }
  }

  // Reads groups of kMicrotile values that are kDelta apart.
  template <class Tile, int kDelta, class T, int kCount>
  static JC_DEVICE void read(const float* line, T (&values)[kCount]) {
    constexpr int kWidth = Tile::kKMajorShared ? 1 : Layout::kMicrotile;
    JC_UNROLL
    for (int i = 0; i < kCount; i += kWidth) {
      const int outer = i / Layout::kMicrotile * kDelta + i % Layout::kMicrotile;
      const auto vector =
          load_shared<kWidth>(reinterpret_cast<const T*>(line + Tile::offset(outer, 0)));
      JC_UNROLL
      for (int v = 0; v < kWidth; ++v) values[i + v] = vector[v];
    }
  }

  ThreadPosition position_;
  typename Config::Term term_;
  int k_end_;
};

}  // namespace jc
