// Transposes a float32 B with ragged K, since TF32 wgmma needs it K-major. Groups start at K
// offsets that are unaligned for TMA, so each stage of each group becomes a matrix of its own.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/tile/row_index.h"
#include "jax_cutlass/tile/schedule.h"

namespace jc {

// Config gives kThreads, kTileK and kGathers, which says whether B has a row index. A block takes
// one stage of kThreads columns.
template <class Config>
struct GroupTranspose {
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedFloats = 0;
  static constexpr int kTileK = Config::kTileK;

  struct Params {
    const GroupRows* table;
    const float* source;
    RowIndex row_index;
    float* stages;
    Offset stride;
    int first_entry;  // The entries for the stages start here in the table.
    int columns;
    Divisor blocks_across;
  };

  static JC_DEVICE void run(const Params& params) {
    const GroupRows* table = params.table + params.first_entry;
    const Division block = params.blocks_across.divide(block_index_x());
    const Offset column = block.remainder * kThreads + thread_index();
    if (block.quotient >= GroupRows::load(table).count || column >= params.columns) return;
    const GroupRows rows = GroupRows::load(table + block.quotient);
    if (rows.group < 0) return;

    // As in A's windows, a short stage begins with zeros.
    const int first = min_of(rows.begin, rows.end - kTileK);
    Vector<float, kVectorWidth> line[kTileK / kVectorWidth];
    JC_UNROLL
    for (int k = 0; k < kTileK; ++k) {
      int row = first + k;
      bool valid = row >= rows.begin;
      if constexpr (Config::kGathers) {
        row = valid ? params.row_index.load(row) : RowIndex::kNoRow;
        valid = params.row_index.has(row);
      }
      const float* value = params.source + row * params.stride + column;
      line[k / kVectorWidth][k % kVectorWidth] = valid ? load_global<1>(value)[0] : 0.0F;
    }
    float* target = params.stages + (Offset{block.quotient} * params.columns + column) * kTileK;
    const bool aligned = is_aligned(target);
    JC_UNROLL
    for (const auto& values : line) {
      if (aligned) store_global(target, values);
      JC_UNROLL
      for (int i = 0; i < kVectorWidth && !aligned; ++i) store_global<1>(target + i, {{values[i]}});
      target += kVectorWidth;
    }
  }
};

}  // namespace jc
