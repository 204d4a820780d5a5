// This warp operator multiplies 16-bit operands with mma.sync.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/arch/warp_mma.h"
#include "jax_cutlass/tile/schedule.h"
#include "jax_cutlass/tile/warp_layout.h"

namespace jc {

// Holds a warp's kCount 16 x 16 fragments of one operand, double-buffered in registers.
template <class Tile, int kCount>
class MmaFragments {
 public:
  // A fragment is four 8 x 8 matrices. The odd ones are 8 further along M or N, and the last two
  // are 8 further along K.
  JC_DEVICE MmaFragments(int outer, int k, int lane)
      : first_(Tile::offset(outer + lane / 8 % 2 * 8, k + lane / 16 * 8) +
               lane % 8 * Tile::kPitch) {}

  JC_DEVICE void load(const float* stage, int step) {
    JC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float* row = stage + first_ + Tile::offset(16 * i, 16 * step);
      words_[step % 2][i] = ldmatrix<!Tile::kKMajor>(row);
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
  static constexpr int kSliceK = Config::kTileK / Config::kSlices;

 public:
  struct Params {};
  using Result = typename Layout::template Accumulators<float>;
  static constexpr int kSteps = kSliceK / Layout::kFragmentSize;
  static_assert(kSteps % 2 == 0, "a stage must end in the second buffer");

  JC_DEVICE MmaWarpOp(ThreadPosition warp, const Params& /*params*/, const Work& /*work*/)
      : a_(warp.row, warp.slice * kSliceK, thread_index() % kWarpSize),
        b_(warp.column, warp.slice * kSliceK, thread_index() % kWarpSize) {}

  static JC_DEVICE Result identity() { return {}; }

  JC_DEVICE void load(const float* a, const float* b, int step) {
    a_.load(a, step);
    b_.load(b, step);
  }

  JC_DEVICE void multiply(int step, Result& accum) const {
    JC_UNROLL
    for (int i = 0; i < Layout::kFragmentsM; ++i) {
      JC_UNROLL
      for (int j = 0; j < 2 * Layout::kFragmentsN; ++j) {
        const Vector<unsigned, 4>& b = b_.at(step, j / 2);
        mma_sync<typename Config::ElementA>(accum.values[i][j / 2][j % 2], a_.at(step, i),
                                            {{b[j % 2], b[j % 2 + 2]}});
      }
    }
  }

 private:
  MmaFragments<TileA, Layout::kFragmentsM> a_;
  MmaFragments<TileB, Layout::kFragmentsN> b_;
};

}  // namespace jc
