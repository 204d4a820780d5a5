// The warp operator that reduces any function of a value of A and a value of B.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/arithmetic.h"
#include "jax_cutlass/tile/thread_layout.h"

namespace jc {

// Config gives the tile, Reduction, kUnroll and Term. Python generates that: it has Params, is
// constructed from them, and is called with the two values.
//
// No padding is neutral for every function, so it takes a stage at a time, in a loop that stops
// where K does. That also keeps the code of a long function small.
template <class Config, class TileA, class TileB, class Sum>
class SemiringWarpOp {
  using Layout = SimtThreadLayout<Config>;
  using Reduction = typename Config::Reduction;
  static constexpr int kSliceDepth = Config::kDepth / Config::kSlices;
  static constexpr int kUnroll = Config::kUnroll;

 public:
  using Params = typename Config::Term::Params;
  using Result = Accumulators<Config, Sum>;
  static constexpr int kSteps = 0;

  JC_DEVICE SemiringWarpOp(ThreadPosition position, const Params& params)
      : position_(position), term_(params) {}

  static JC_DEVICE Result identity() {
    Result sums;
    JC_UNROLL
    for (auto& row : sums.values) {
      JC_UNROLL
      for (Sum& sum : row) sum = Reduction::template identity<Sum>();
    }
    return sums;
  }

  // K has `depth` more values, from the start of these stages.
  JC_DEVICE void multiply(const float* stage_a, const float* stage_b, int depth,
                          Result& sums) const {
    const int first = position_.slice * kSliceDepth;
    const int count = min_of(depth - first, kSliceDepth);
    const float* line_a = stage_a + TileA::offset(position_.row, first);
    const float* line_b = stage_b + TileB::offset(position_.column, first);
    JC_UNROLL_BY(kUnroll)
    for (int k = 0; k < count; ++k) step(line_a, line_b, k, sums);
  }

 private:
  JC_DEVICE void step(const float* line_a, const float* line_b, int k, Result& sums) const {
    typename TileA::Value a[Config::kThreadRows];
    typename TileB::Value b[Config::kThreadColumns];
    read<TileA, Layout::kBandRows>(line_a + TileA::offset(0, k), a);
    read<TileB, Layout::kBandColumns>(line_b + TileB::offset(0, k), b);
    JC_UNROLL
    for (int i = 0; i < Config::kThreadRows; ++i) {
      JC_UNROLL
      for (int j = 0; j < Config::kThreadColumns; ++j) {
        Sum& sum = sums.values[i][j];
        sum = Reduction::combine(sum, static_cast<Sum>(term_(a[i], b[j])));
      }
    }
  }

  // The values lie in cells, kBand apart.
  template <class Tile, int kBand, class T, int kCount>
  static JC_DEVICE void read(const float* line, T (&values)[kCount]) {
    constexpr int kWidth = Tile::kKMajor ? 1 : Layout::kCell;
    JC_UNROLL
    for (int i = 0; i < kCount; i += kWidth) {
      const int outer = i / Layout::kCell * kBand + i % Layout::kCell;
      const auto vector =
          load_shared<kWidth>(reinterpret_cast<const T*>(line + Tile::offset(outer, 0)));
      JC_UNROLL
      for (int v = 0; v < kWidth; ++v) values[i + v] = vector[v];
    }
  }

  ThreadPosition position_;
  typename Config::Term term_;
};

}  // namespace jc
