// This epilogue stages the accumulators of mma.sync in shared memory, as a single subtile.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/subtile_writer.h"
#include "jax_cutlass/tile/warp_layout.h"

namespace jc {

template <class Tile, class Visitor>
class MmaEpilogue {
  using Layout = MmaWarpLayout<Tile>;
  using Accumulator = typename Visitor::Accumulator;
  // Half a warp writes 8 floats to each of four rows, which this skew sends to different banks.
  using Storage =
      EpilogueSharedStorage<Tile::kTileM, Tile::kTileN, Tile::kSlices, 1, 8, kWordsOf<Accumulator>>;

 public:
  static constexpr int kSharedFloats = Storage::kSharedFloats;

  JC_DEVICE MmaEpilogue(const Visitor& visitor, OutputWindow window, float* shared, int thread)
      : visitor_(visitor), window_(window), storage_(shared), thread_(thread) {}

  JC_DEVICE void write(const typename Layout::template Accumulators<Accumulator>& accum) const {
    const ThreadPosition warp = Layout::position(thread_);
    const int lane = thread_ % kWarpSize;
    float* corner = storage_.at(warp.slice, warp.row + lane / 4, warp.column + lane % 4 * 2);
    JC_UNROLL
    for (int i = 0; i < 2 * Layout::kFragmentsM; ++i) {
      JC_UNROLL
      for (int j = 0; j < 2 * Layout::kFragmentsN; ++j) {
        const Accumulator* pair = accum.values[i / 2][j / 2][j % 2] + i % 2 * 2;
        store_shared<2, Accumulator>(corner + Storage::offset(0, 8 * i, 8 * j),
                                     {{pair[0], pair[1]}});
      }
    }
    sync_block();  // The tile is whole.
    SubtileWriter<Storage, Layout::kThreads, false>::run(visitor_, storage_, thread_, window_);
  }

 private:
  Visitor visitor_;
  OutputWindow window_;
  Storage storage_;
  int thread_;
};

}  // namespace jc
