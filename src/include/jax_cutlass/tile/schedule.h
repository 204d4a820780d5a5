// Which part of a product each tile is.
//
// A schedule has Params and `locate`. A ragged one also has `tiles`, their number, which only the
// device knows. Its kRows and kColumns are a tile's extent in the result.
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
  int depth;  // Zero gives sums of zero.
};

template <int kRows, int kColumns>
struct DenseSchedule {
  static constexpr bool kRagged = false;
  static constexpr bool kRaggedDepth = false;

  struct Params {
    int m;
    int n;
    int k;
    int split_depth;
    BatchShape batch;
    TileOrder order;
  };

  static JC_DEVICE Work locate(const Params& params, unsigned index, unsigned split) {
    const Division matrix = params.order.matrix_tiles.divide(index);
    const TileCoord tile = params.order.locate(matrix.remainder);
    const BatchCoord batch = params.batch.unravel(matrix.quotient);
    const int k = static_cast<int>(split) * params.split_depth;
    return {batch,
            batch,
            {tile.row * kRows, tile.column * kColumns, params.m, params.n},
            k,
            min_of(params.split_depth, params.k - k)};
  }
};

// Rows from `begin` on, of a group whose rows stop at `end`. kernel/group_table.h lists them.
struct GroupRows {
  int group;  // Negative for rows that no group has.
  int begin;
  int end;
  unsigned count;  // In a tile's entry, of all rows of tiles. In a group's, of those before it.

  static JC_DEVICE GroupRows load(const GroupRows* entry) {
    const auto word = [](const auto& member) { return load_global<1>(&member)[0]; };
    return {word(entry->group), word(entry->begin), word(entry->end), word(entry->count)};
  }
};

// Each group has its own rows of A and of the result, and its own matrix B. A tile starts at any
// row, and loads past its group's end what it does not store. If kExchanged, the kernel multiplies
// the transposes, and its windows are turned.
template <int kRows, int kColumns, bool kExchanged = false>
struct RaggedRowsSchedule {
  static constexpr bool kRagged = true;
  static constexpr bool kRaggedDepth = false;

  struct Params {
    const GroupRows* table;  // An entry for each row of tiles.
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
    const int column = static_cast<int>(band.remainder / down) * (kExchanged ? kRows : kColumns);
    const int past_depth = (params.k + 7) / 8 * 8;  // TMA starts only at multiples of 16 bytes.
    return {{{static_cast<unsigned>(max_of(rows.group, 0))}, 0},
            {},
            kExchanged ? OutputWindow{column, rows.begin, params.n, rows.end}
                       : OutputWindow{rows.begin, column, rows.end, params.n},
            rows.group < 0 ? past_depth : 0,
            rows.group < 0 ? 0 : params.k};
  }
};

template <int kRows, int kColumns>
using ExchangedRaggedRowsSchedule = RaggedRowsSchedule<kRows, kColumns, true>;

// Each group has its own range of K, and its own matrix of the result.
template <int kRows, int kColumns>
struct RaggedDepthSchedule {
  static constexpr bool kRagged = true;
  static constexpr bool kRaggedDepth = true;

  struct Params {
    const GroupRows* table;  // An entry for each group.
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
            {tile.row * kRows, tile.column * kColumns, params.m, params.n},
            rows.begin,
            rows.end - rows.begin};
  }
};

}  // namespace jc
