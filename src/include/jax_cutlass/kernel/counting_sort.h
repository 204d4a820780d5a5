// This stable counting sort orders rows by their groups. Each warp takes a run of the keys.
//
// Several blocks need two launches, of which the first only counts each block's keys. One block
// needs just the second. For a few rows it also makes the table of tiles that a ragged product
// reads, which spares each product the launch of kernel/group_table.h.
#pragma once

#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/tile/prefix_sum.h"
#include "jax_cutlass/tile/schedule.h"

namespace jc {

// Config gives kThreads, kOnlyCounts, and kTileRows, which is 0 if there is no table. For each
// group, shared memory has a counter for each warp, and two more words.
template <class Config>
struct CountingSort {
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedFloats = 0;  // The launch says how many.

  static constexpr unsigned kTileRows = Config::kTileRows;

  struct Params {
    const int* keys;         // They are clamped to the groups.
    unsigned* block_counts;  // They lie as [block][group].
    int* order;              // Each sorted row has the index of its key,
    int* tokens;             // and the quotient of that by `token_keys`.
    int* places;             // Each key has its sorted row.
    int* sizes;
    GroupRows* table;  // Each entry has at most kTileRows rows, so any taller tile can take it.
    int table_groups;  // The rows of later groups belong to none there.
    int rows;
    int groups;
    int warp_rows;  // It is a multiple of the warp's size.
    int blocks;
    Divisor token_keys;
  };

  // Calls visit(i, rank) for each of the warp's keys. Its rank is its group's counter, which then
  // counts the key.
  template <class Visit>
  static JC_DEVICE void count_keys(const Params& params, float* counters, Visit visit) {
    const int lane = thread_index() % kWarpSize;
    const int warp = static_cast<int>(block_index_x()) * kWarps + thread_index() / kWarpSize;
    const int first = warp * params.warp_rows;
    const int end = min_of(first + params.warp_rows, params.rows);
    const auto load = [&](int i) { return i < end ? load_global<1>(params.keys + i)[0] : 0; };
    int next = load(first + lane);
    for (int i = first + lane; i - lane < end; i += kWarpSize) {
      const int key = i < end ? min_of(max_of(next, 0), params.groups - 1) : -1;
      next = load(i + kWarpSize);
      const Peers peers = match_sync(key);
      const unsigned counted = key >= 0 ? load_word(counters + key) : 0;
      sync_warp();  // Every lane has read its counter.
      if (key >= 0) visit(i, static_cast<int>(counted) + peers.lower);
      if (key >= 0 && peers.lower == 0) store_word(counters + key, counted + peers.all);
      sync_warp();  // The counters are up to date.
    }
  }

  // With a table, a word counts rows in its lower half and tiles in its upper, so that one prefix
  // sum serves both.
  static JC_DEVICE unsigned with_tiles(unsigned rows) {
    return kTileRows > 0 ? rows | (rows + kTileRows - 1) / max_of(kTileRows, 1U) << 16 : rows;
  }
  static JC_DEVICE unsigned rows_in(unsigned word) { return kTileRows > 0 ? word & 0xffffU : word; }

  static JC_DEVICE void write_table(const Params& params, const float* ends) {
    const unsigned tiles = load_word(ends + params.groups - 1) >> 16;
    for (int group = thread_index(); group < params.groups; group += kThreads) {
      const unsigned end = rows_in(load_word(ends + group));
      GroupRows* entry = params.table + (sum_before(ends, group) >> 16);
      for (unsigned row = rows_in(sum_before(ends, group)); row < end; row += kTileRows) {
        GroupRows::store(entry++, {group < params.table_groups ? group : -1, static_cast<int>(row),
                                   static_cast<int>(min_of(row + kTileRows, end)), tiles});
      }
    }
  }

  static JC_DEVICE void run(const Params& params) {
    const int groups = params.groups;
    const auto block = static_cast<int>(block_index_x());
    float* counters = shared_memory();
    float* own = counters + thread_index() / kWarpSize * groups;
    float* totals = counters + kWarps * groups;
    float* spare = totals + groups;

    for (int group = thread_index() % kWarpSize; group < groups; group += kWarpSize)
      store_word(own + group, 0);
    sync_warp();  // The warp's counters are cleared.
    count_keys(params, own, [](int /*i*/, int /*rank*/) {});
    sync_block();  // Every warp has counted.

    // Each counter becomes the number of its group's keys in all earlier warps.
    for (int group = thread_index(); group < groups; group += kThreads) {
      unsigned earlier = 0;
      unsigned later = 0;
      if (!Config::kOnlyCounts && params.blocks > 1) {
        JC_UNROLL_BY(16)
        for (int other = 0; other < params.blocks; ++other) {
          const unsigned count = load_global<1>(params.block_counts + (other * groups + group))[0];
          earlier += other < block ? count : 0;
          later += other > block ? count : 0;
        }
      }
      JC_UNROLL
      for (int warp = 0; warp < kWarps; ++warp) {
        float* counter = counters + (warp * groups + group);
        const unsigned count = load_word(counter);
        store_word(counter, earlier);
        earlier += count;
      }
      if constexpr (Config::kOnlyCounts) {
        store_global<1>(params.block_counts + (block * groups + group), {{earlier}});
      } else {
        store_word(totals + group, with_tiles(earlier + later));
        if (block == 0)
          store_global<1>(params.sizes + group, {{static_cast<int>(earlier + later)}});
      }
    }

    if constexpr (!Config::kOnlyCounts) {
      const float* ends = prefix_sum<kThreads>(totals, spare, groups, ~0U);
      for (int group = thread_index() % kWarpSize; group < groups; group += kWarpSize)
        store_word(own + group, load_word(own + group) + rows_in(sum_before(ends, group)));
      if constexpr (kTileRows > 0) write_table(params, ends);
      sync_warp();  // The warp's counters hold the places of its first keys.
      count_keys(params, own, [&](int i, int place) {
        const auto token = static_cast<int>(params.token_keys.divide(i).quotient);
        store_global<1>(params.order + place, {{i}});
        store_global<1>(params.tokens + place, {{token}});
        store_global<1>(params.places + i, {{place}});
      });
    }
  }
};

}  // namespace jc
