// The warp operator that multiplies 16-bit operands with mma.sync.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warp_exchange.h"
#include "jax_cutlass/arch/warp_mma.h"
#include "jax_cutlass/tile/warp_layout.h"

namespace jc {

// A warp's kCount squares of one operand, double-buffered in registers.
template <class Tile, int kCount>
class MmaFragments {
 public:
  // A square is four matrices of 8 x 8. Odd ones are further out, and the last two deeper.
  JC_DEVICE MmaFragments(int outer, int k, int lane)
      : first_(Tile::offset(outer + lane / 8 % 2 * 8, k + lane / 16 * 8) +
               lane % 8 * Tile::kPitch) {}

  JC_DEVICE void load(const float* stage, int step) {
    JC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float* row = stage + first_ + Tile::offset(16 * i, 16 * step);
      words_[step % 2][i] = load_matrices<!Tile::kKContiguous>(row);
    }
  }

  JC_DEVICE const Vector<unsigned, 4>& at(int step, int i) const { return words_[step % 2][i]; }

 private:
  int first_;
  Vector<unsigned, 4> words_[2][kCount] = {};
};

template <class Config, class TileA, class TileB>
class MmaWarpOp {
  using Layout = MmaWarpLayout<Config>;
  static constexpr int kSliceDepth = Config::kDepth / Config::kSlices;

 public:
  struct Params {};
  using Result = typename Layout::template Sums<float>;
  static constexpr int kSteps = kSliceDepth / Layout::kSquare;
  static_assert(kSteps % 2 == 0, "a stage must end in the second buffer");

  JC_DEVICE MmaWarpOp(ThreadPosition warp, const Params& /*params*/)
      : a_(warp.row, warp.slice * kSliceDepth, thread_index() % kWarpSize),
        b_(warp.column, warp.slice * kSliceDepth, thread_index() % kWarpSize) {}

  static JC_DEVICE Result identity() { return {}; }

  JC_DEVICE void load(const float* a, const float* b, int step) {
    a_.load(a, step);
    b_.load(b, step);
  }

  JC_DEVICE void multiply(int step, Result& sums) const {
    JC_UNROLL
    for (int i = 0; i < Layout::kSquaresDown; ++i) {
      JC_UNROLL
      for (int j = 0; j < 2 * Layout::kSquaresAcross; ++j) {
        const Vector<unsigned, 4>& b = b_.at(step, j / 2);
        multiply_warp<typename Config::ElementA>(sums.values[i][j / 2][j % 2], a_.at(step, i),
                                                 {{b[j % 2], b[j % 2 + 2]}});
      }
    }
  }

 private:
  MmaFragments<TileA, Layout::kSquaresDown> a_;
  MmaFragments<TileB, Layout::kSquaresAcross> b_;
};

}  // namespace jc
