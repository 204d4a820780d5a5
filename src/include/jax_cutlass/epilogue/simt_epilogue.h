// The SIMT epilogue: accumulators -> shared storage -> sum over K-partitions -> visitor.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/subtile_writer.h"
#include "jax_cutlass/tile/thread_layout.h"

namespace jc {

// It stages one subtile of rows at a time, to need no more shared memory than the mainloop.
template <class Tile, class Visitor, class Reduction = Addition>
class SimtEpilogue {
  using Layout = SimtThreadLayout<Tile>;
  using Accumulator = typename Visitor::Accumulator;
  using Storage = EpilogueSharedStorage<Layout::kDeltaM, Tile::kTileN, Tile::kSlices, 4, 16,
                                        kWordsOf<Accumulator>>;
  static constexpr int kMicrotile = Layout::kMicrotile;

 public:
  static constexpr int kSharedFloats = Storage::kSharedFloats;

  JC_DEVICE SimtEpilogue(const Visitor& visitor, OutputWindow window, float* shared, int thread)
      : visitor_(visitor), window_(window), storage_(shared), thread_(thread) {}

  JC_DEVICE void write(const Accumulators<Tile, Accumulator>& accum) const {
    JC_UNROLL
    for (int subtile = 0; subtile < Layout::kIterationsM; ++subtile) {
      if (subtile > 0) sync_block();  // Every thread has read the previous subtile.
      stage(accum, subtile);
      sync_block();  // The subtile is whole.
      OutputWindow window = window_;
      window.row += subtile * Layout::kDeltaM;
      SubtileWriter<Storage, Layout::kThreads, true, 0, Reduction>::run(visitor_, storage_, thread_,
                                                                        window);
    }
  }

 private:
  // Neighbouring columns are swapped as they are staged. A vector access pins its values to
  // alternating register banks, so in plain order every accumulator shares a bank with the value of
  // B that it is multiplied by, and the mainloop's instructions wait for their operands.
  JC_DEVICE void stage(const Accumulators<Tile, Accumulator>& accum, int subtile) const {
    const ThreadPosition position = Layout::position(thread_);
    float* corner = storage_.at(position.slice, position.row, position.column);
    JC_UNROLL
    for (int i = 0; i < kMicrotile; ++i) {
      JC_UNROLL
      for (int j = 0; j < Layout::kIterationsN; ++j) {
        Vector<Accumulator, kMicrotile> values;
        JC_UNROLL
        for (int v = 0; v < kMicrotile; ++v)
          values[v] = accum.values[subtile * kMicrotile + i][j * kMicrotile + v];
        store_shared(corner + Storage::offset(0, i, j * Layout::kDeltaN), swap_pairs(values));
      }
    }
  }

  Visitor visitor_;
  OutputWindow window_;
  Storage storage_;
  int thread_;
};

}  // namespace jc
