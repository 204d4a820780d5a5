// In the first step of a ragged product, one block builds from the group sizes the table that a
// ragged schedule reads. Whatever the sizes, the table's rows are in order and inside the matrix.
#pragma once

#include "jax_cutlass/tile/prefix_sum.h"
#include "jax_cutlass/tile/schedule.h"

namespace jc {

// Config gives kThreads. The rows are cut into segments: the rows before the first group, each
// group's rows, and the rest. Shared memory has three words for each segment.
template <class Config>
struct GroupTable {
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedFloats = 0;  // The launch says how many.

  struct Params {
    const int* sizes;
    GroupRows* table;
    unsigned* claimed_items;  // This is cleared for mainloop/item_queue.h.
    Uint16 groups;
    // It is set if `sizes` starts with the number of rows before the first group.
    int has_row_offset;
    unsigned rows;
    int group_entries;  // The table starts with this many entries: one for each group, or none.
    int by_tiles;       // It is set if an entry for each row of tiles follows.
    Divisor tile_rows;
  };

  static JC_DEVICE void run(const Params& params) {
    if (thread_index() == 0) store_global<1>(params.claimed_items, {{0U}});
    const int segments = params.groups + 2;
    float* sizes = shared_memory();
    float* spare = sizes + segments;
    float* counts = spare + segments;
    for (int i = thread_index(); i < segments; i += kThreads) {
      const int source = i - 1 + params.has_row_offset;
      unsigned size = i == 0 ? 0 : params.rows;
      if (source >= 0 && i <= params.groups)
        size = max_of(load_global<1>(params.sizes + source)[0], 0);
      store_word(sizes + i, min_of(size, params.rows));
    }
    const float* ends = prefix_sum<kThreads>(sizes, spare, segments, params.rows);
    const auto enter = [&](unsigned entry, int i, unsigned skipped, unsigned count) {
      GroupRows::store(params.table + entry, {i <= params.groups ? i - 1 : -1,
                                              static_cast<int>(sum_before(ends, i) + skipped),
                                              static_cast<int>(load_word(ends + i)), count});
    };
    for (int i = thread_index(); i < segments; i += kThreads) {
      const unsigned size = load_word(ends + i) - sum_before(ends, i);
      store_word(counts + i, params.tile_rows.divide(size + params.tile_rows.value - 1).quotient);
    }
    const float* tiles = prefix_sum<kThreads>(counts, spare, segments, ~0U);
    for (int i = thread_index(); i < params.group_entries; i += kThreads)
      enter(i, i + 1, 0, load_word(tiles + i));
    const unsigned count = params.by_tiles != 0 ? load_word(tiles + segments - 1) : 0;
    for (unsigned tile = thread_index(); tile < count; tile += kThreads) {
      int low = 0;
      for (int high = segments - 1; low < high;) {
        const int middle = (low + high) / 2;
        if (load_word(tiles + middle) > tile) {
          high = middle;
        } else {
          low = middle + 1;
        }
      }
      enter(params.group_entries + tile, low,
            (tile - sum_before(tiles, low)) * params.tile_rows.value, count);
    }
  }
};

}  // namespace jc
