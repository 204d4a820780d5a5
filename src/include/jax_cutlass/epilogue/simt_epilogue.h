// The SIMT epilogue: accumulators -> shared storage -> sum over K-partitions -> output operator.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/output_op.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/skewed_tile_reader.h"
#include "jax_cutlass/tile/thread_layout.h"

namespace jc {

// Where a block's tile starts in its matrix, and that matrix's size.
struct OutputWindow {
  int row;
  int column;
  int rows;
  int columns;
};

// Stages one band of rows at a time, so that it needs no more shared memory than the mainloop.
template <class Tile, class OutputOp>
class SimtEpilogue {
  using Layout = SimtThreadLayout<Tile>;
  using Storage = EpilogueSharedStorage<Layout::kBandRows, Tile::kColumns, Tile::kSlices>;
  static constexpr int kCell = Layout::kCell;
  static constexpr int kParts = OutputOp::kAccumulators;  // Side by side in the tile.

 public:
  static constexpr int kSharedFloats = Storage::kSharedFloats;

  JC_DEVICE SimtEpilogue(const OutputOp& op, OutputWindow window, float* shared, int thread)
      : op_(op), window_(window), storage_(shared), thread_(thread) {}

  JC_DEVICE void write(const Accumulators<Tile>& sums) const {
    const bool vectors = op_.takes_vectors(window_.columns);
    JC_UNROLL
    for (int band = 0; band < Layout::kRowBands; ++band) {
      if (band > 0) sync_block();  // Every thread has read the band before this one.
      stage(sums, band);
      sync_block();  // The band is whole.
      const int row = window_.row + band * Layout::kBandRows;
      if (vectors) {
        drain<kVectorWidth>(row);
      } else {
        drain<1>(row);
      }
    }
  }

 private:
  // Columns are staged with neighbours exchanged. A vector access pins its values to alternating
  // register banks, so in plain order every accumulator shares a bank with the value of B that it
  // is multiplied by, and the mainloop's instructions wait for their operands.
  static JC_DEVICE Vector<float, kCell> swap_pairs(const Vector<float, kCell>& values) {
    return {{values[1], values[0], values[3], values[2]}};
  }

  JC_DEVICE void stage(const Accumulators<Tile>& sums, int band) const {
    const ThreadPosition position = Layout::position(thread_);
    float* corner = storage_.at(position.slice, position.row, position.column);
    JC_UNROLL
    for (int i = 0; i < kCell; ++i) {
      JC_UNROLL
      for (int j = 0; j < Layout::kColumnBands; ++j) {
        Vector<float, kCell> values;
        JC_UNROLL
        for (int v = 0; v < kCell; ++v) values[v] = sums.values[band * kCell + i][j * kCell + v];
        store_shared(corner + Storage::offset(0, i, j * Layout::kBandColumns), swap_pairs(values));
      }
    }
  }

  template <int kWidth, class Reader>
  static JC_DEVICE Vector<float, kWidth> total(const Reader& reader, int c, int s, int part) {
    Vector<float, kWidth> sums = reader.load(0, c, s, part);
    JC_UNROLL
    for (int v = 0; v < kWidth; ++v) sums[v] = finished_sum(sums[v]);
    JC_UNROLL
    for (int slice = 1; slice < Tile::kSlices; ++slice) {
      const Vector<float, kWidth> more = reader.load(slice, c, s, part);
      JC_UNROLL
      for (int v = 0; v < kWidth; ++v) sums[v] += more[v];
    }
    if constexpr (kWidth == kCell) sums = swap_pairs(sums);
    return sums;
  }

  template <int kWidth>
  JC_DEVICE void drain(int first_row) const {
    using Reader = SkewedTileReader<Storage, Layout::kThreads, kWidth, kParts>;
    constexpr int kGroup = min_of(OutputOp::kFetchAhead, Reader::Map::kIterationsStrided);
    if (!Reader::Map::is_active(thread_)) return;
    const Reader reader(storage_, thread_);
    JC_UNROLL_BY(1)
    for (int c = 0; c < Reader::Map::kIterationsContiguous; ++c) {
      const int column = window_.column + (reader.column(c) ^ (kWidth == 1 ? 1 : 0));
      if (column >= window_.columns) continue;
      const auto row = [&](int s) { return first_row + reader.row(s); };
      const auto common = op_.template fetch_column<kWidth>(column);
      JC_UNROLL_BY(1)
      for (int s = 0; s < Reader::Map::kIterationsStrided; s += kGroup) {
        typename OutputOp::template Fetched<kWidth> fetched[kGroup];
        JC_UNROLL
        for (int g = 0; g < kGroup; ++g) {
          fetched[g] =
              op_.template fetch_row<kWidth>(min_of(row(s + g), window_.rows - 1), column, common);
        }
        JC_UNROLL
        for (int g = 0; g < kGroup; ++g) {
          Vector<float, kWidth> sums[kParts];
          JC_UNROLL
          for (int part = 0; part < kParts; ++part)
            sums[part] = total<kWidth>(reader, c, s + g, part);
          if (row(s + g) < window_.rows) op_.apply(row(s + g), column, sums, fetched[g]);
        }
      }
    }
  }

  OutputOp op_;
  OutputWindow window_;
  Storage storage_;
  int thread_;
};

}  // namespace jc
