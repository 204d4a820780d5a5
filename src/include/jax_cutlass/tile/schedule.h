// A tile schedule says which part of a product each tile is.
//
// A schedule has Params and `locate`. A ragged one also has `tiles`, their number, which only the
// device knows. Its kTileM and kTileN are a tile's extent in the result.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/tensor_ref.h"
#include "jax_cutlass/tile/tile_order.h"

namespace jc {

struct Work {
  BatchCoord operands;
  BatchCoord result;
  OutputWindow window;
  int k;
  int k_extent;  // If it is zero, so are the accumulators.
};

template <int kTileM, int kTileN>
struct DenseSchedule {
  static constexpr bool kRagged = false;
  static constexpr bool kRaggedK = false;

  struct Params {
    int m;
    int n;
    int k;
    int split_k;
    BatchShape batch;
    TileOrder order;
  };

  static JC_DEVICE Work locate(const Params& params, unsigned index, unsigned split) {
    const Division matrix = params.order.matrix_tiles.divide(index);
    const TileCoord tile = params.order.locate(matrix.remainder);
    const BatchCoord batch = params.batch.unravel(matrix.quotient);
    const int k = static_cast<int>(split) * params.split_k;
    return {batch,
            batch,
            {tile.row * kTileM, tile.column * kTileN, params.m, params.n},
            k,
            min_of(params.split_k, params.k - k)};
  }
};

// An entry stands for the rows from `begin` on, in a group whose rows stop at `end`.
// kernel/group_table.h writes the entries, or for a few rows kernel/counting_sort.h.
struct GroupRows {
  int group;  // It is negative for rows that belong to no group.
  int begin;
  int end;
  // In a tile's entry it counts all rows of tiles. In a group's entry it counts those before the
  // group.
  unsigned count;

  static JC_DEVICE GroupRows load(const GroupRows* entry) {
    const auto word = [](const auto& member) { return load_global<1>(&member)[0]; };
    return {word(entry->group), word(entry->begin), word(entry->end), word(entry->count)};
  }

  static JC_DEVICE void store(GroupRows* entry, const GroupRows& rows) {
    store_global<1>(&entry->group, {{rows.group}});
    store_global<1>(&entry->begin, {{rows.begin}});
    store_global<1>(&entry->end, {{rows.end}});
    store_global<1>(&entry->count, {{rows.count}});
  }
};

// Each group has its own rows of A and of the result, and its own matrix B. A tile starts at any
// row, and loads past its group's end what it does not store. If kSwapAB, the kernel multiplies the
// transposes, and its windows are transposed too.
template <int kTileM, int kTileN, bool kSwapAB = false>
struct RaggedMSchedule {
  static constexpr bool kRagged = true;
  static constexpr bool kRaggedK = false;

  struct Params {
    const GroupRows* table;  // It has an entry for each row of tiles.
    int n;
    int k;
    Divisor band_tiles;
  };

  static JC_DEVICE unsigned tiles(const Params& params) {
    return GroupRows::load(params.table).count * (params.band_tiles.value / TileOrder::kBandTiles);
  }

  static JC_DEVICE Work locate(const Params& params, unsigned index, unsigned /*split*/) {
    const Division band = params.band_tiles.divide(index);
    const unsigned first = band.quotient * TileOrder::kBandTiles;
    const unsigned down =
        min_of(TileOrder::kBandTiles, GroupRows::load(params.table).count - first);
    const GroupRows rows = GroupRows::load(params.table + first + band.remainder % down);
    const int column = static_cast<int>(band.remainder / down) * (kSwapAB ? kTileM : kTileN);
    const int past_k = (params.k + 7) / 8 * 8;  // TMA starts only at multiples of 16 bytes.
    return {{{static_cast<unsigned>(max_of(rows.group, 0))}, 0},
            {},
            kSwapAB ? OutputWindow{column, rows.begin, params.n, rows.end}
                    : OutputWindow{rows.begin, column, rows.end, params.n},
            rows.group < 0 ? past_k : 0,
            rows.group < 0 ? 0 : params.k};
  }
};

template <int kTileM, int kTileN>
using SwappedRaggedMSchedule = RaggedMSchedule<kTileM, kTileN, true>;

// Each group has its own range of K, and its own matrix of the result.
template <int kTileM, int kTileN>
struct RaggedKSchedule {
  static constexpr bool kRagged = true;
  static constexpr bool kRaggedK = true;

  struct Params {
    const GroupRows* table;  // It has an entry for each group.
    int m;
    int n;
    unsigned tiles;
    TileOrder order;
  };

  static JC_DEVICE unsigned tiles(const Params& params) { return params.tiles; }

  static JC_DEVICE Work locate(const Params& params, unsigned index, unsigned /*split*/) {
    const Division group = params.order.matrix_tiles.divide(index);
    const TileCoord tile = params.order.locate(group.remainder);
    const GroupRows rows = GroupRows::load(params.table + group.quotient);
    return {{{rows.count}, 0},
            {{group.quotient}, group.quotient},
            {tile.row * kTileM, tile.column * kTileN, params.m, params.n},
            rows.begin,
            rows.end - rows.begin};
  }
};

}  // namespace jc
