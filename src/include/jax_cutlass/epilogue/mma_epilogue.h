// The staged epilogue for the accumulators of mma.sync.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/staged_drain.h"
#include "jax_cutlass/tile/warp_layout.h"

namespace jc {

template <class Tile, class OutputOp>
class MmaEpilogue {
  using Layout = MmaWarpLayout<Tile>;
  using Sum = typename OutputOp::Sum;
  // Half a warp writes 8 floats to each of four rows, which this skew sends to different banks.
  using Storage =
      EpilogueSharedStorage<Tile::kRows, Tile::kColumns, Tile::kSlices, 1, 8, kWordsOf<Sum>>;

 public:
  static constexpr int kSharedFloats = Storage::kSharedFloats;

  JC_DEVICE MmaEpilogue(const OutputOp& op, OutputWindow window, float* shared, int thread)
      : op_(op), window_(window), storage_(shared), thread_(thread) {}

  JC_DEVICE void write(const typename Layout::template Sums<Sum>& sums) const {
    const ThreadPosition warp = Layout::position(thread_);
    const int lane = thread_ % kWarpSize;
    float* corner = storage_.at(warp.slice, warp.row + lane / 4, warp.column + lane % 4 * 2);
    JC_UNROLL
    for (int i = 0; i < 2 * Layout::kSquaresDown; ++i) {
      JC_UNROLL
      for (int j = 0; j < 2 * Layout::kSquaresAcross; ++j) {
        const Sum* pair = sums.values[i / 2][j / 2][j % 2] + i % 2 * 2;
        store_shared<2, Sum>(corner + Storage::offset(0, 8 * i, 8 * j), {{pair[0], pair[1]}});
      }
    }
    sync_block();  // The tile is whole.
    StagedDrain<Storage, Layout::kThreads, false>::run(op_, storage_, thread_, window_);
  }

 private:
  OutputOp op_;
  OutputWindow window_;
  Storage storage_;
  int thread_;
};

}  // namespace jc
