// The SIMT epilogue: accumulators -> shared storage -> sum over K-partitions -> output operator.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/staged_drain.h"
#include "jax_cutlass/tile/thread_layout.h"

namespace jc {

// Stages one band of rows at a time, so that it needs no more shared memory than the mainloop.
template <class Tile, class OutputOp, class Reduction = Addition>
class SimtEpilogue {
  using Layout = SimtThreadLayout<Tile>;
  using Sum = typename OutputOp::Sum;
  using Storage =
      EpilogueSharedStorage<Layout::kBandRows, Tile::kColumns, Tile::kSlices, 4, 16, kWordsOf<Sum>>;
  static constexpr int kCell = Layout::kCell;

 public:
  static constexpr int kSharedFloats = Storage::kSharedFloats;

  JC_DEVICE SimtEpilogue(const OutputOp& op, OutputWindow window, float* shared, int thread)
      : op_(op), window_(window), storage_(shared), thread_(thread) {}

  JC_DEVICE void write(const Accumulators<Tile, Sum>& sums) const {
    JC_UNROLL
    for (int band = 0; band < Layout::kRowBands; ++band) {
      if (band > 0) sync_block();  // Every thread has read the band before this one.
      stage(sums, band);
      sync_block();  // The band is whole.
      OutputWindow place = window_;
      place.row += band * Layout::kBandRows;
      StagedDrain<Storage, Layout::kThreads, true, 0, Reduction>::run(op_, storage_, thread_,
                                                                      place);
    }
  }

 private:
  // Columns are staged with neighbours exchanged. A vector access pins its values to alternating
  // register banks, so in plain order every accumulator shares a bank with the value of B that it
  // is multiplied by, and the mainloop's instructions wait for their operands.
  JC_DEVICE void stage(const Accumulators<Tile, Sum>& sums, int band) const {
    const ThreadPosition position = Layout::position(thread_);
    float* corner = storage_.at(position.slice, position.row, position.column);
    JC_UNROLL
    for (int i = 0; i < kCell; ++i) {
      JC_UNROLL
      for (int j = 0; j < Layout::kColumnBands; ++j) {
        Vector<Sum, kCell> values;
        JC_UNROLL
        for (int v = 0; v < kCell; ++v) values[v] = sums.values[band * kCell + i][j * kCell + v];
        store_shared(corner + Storage::offset(0, i, j * Layout::kBandColumns), swap_pairs(values));
      }
    }
  }

  OutputOp op_;
  OutputWindow window_;
  Storage storage_;
  int thread_;
};

}  // namespace jc
