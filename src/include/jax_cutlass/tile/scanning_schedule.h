// A ragged product of few rows takes little longer than a kernel's launch. This schedule spares the
// kernel that makes the table of tiles, since each warp scans the group sizes itself.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/tile/schedule.h"

namespace jc {

// It has the tiles of RaggedMSchedule. All lanes of a warp call its functions together. Each lane
// takes a run of the segments of GroupSizes.
template <int kTileM, int kTileN, bool kSwapAB = false>
struct ScanningSchedule {
  static constexpr bool kRagged = true;
  static constexpr bool kRaggedK = false;
  static constexpr bool kNeedsWarp = true;

  struct Params {
    GroupSizes groups;  // The warp's size times the rows must fit into 32 bits.
    int n;
    int k;
    Divisor tiles_across;
  };

  static JC_DEVICE unsigned tiles(const Params& params) {
    return shfl_sync(scan(params.groups).last_tile, kWarpSize - 1) * params.tiles_across.value;
  }

  static JC_DEVICE Work locate(const Params& params, unsigned index, unsigned /*split*/) {
    const Division place = params.tiles_across.divide(index);
    const Run run = scan(params.groups);
    GroupRows own{};
    unsigned tile = run.first_tile;
    for_each_segment(params.groups, run.first_row, [&](int segment, unsigned begin, unsigned end) {
      if (tile <= place.quotient) {
        own.group = params.groups.group_of(segment);
        own.begin = static_cast<int>(begin + (place.quotient - tile) * kTileRows);
        own.end = static_cast<int>(end);
      }
      tile += tiles_in(end - begin);
    });
    const int owner = count_sync(run.last_tile <= place.quotient);
    const auto shared = [&](int word) { return static_cast<int>(shfl_sync(word, owner)); };
    return ragged_m_work<kTileM, kTileN, kSwapAB>(
        {shared(own.group), shared(own.begin), shared(own.end), 0}, place.remainder, params.n,
        params.k);
  }

 private:
  static constexpr unsigned kTileRows = kSwapAB ? kTileN : kTileM;

  // A lane's segments start at this row, and have the rows of tiles from the first to the last.
  struct Run {
    unsigned first_row;
    unsigned first_tile;
    unsigned last_tile;
  };

  static JC_DEVICE unsigned tiles_in(unsigned rows) { return (rows + kTileRows - 1) / kTileRows; }

  // Calls visit(segment, begin, end) for the lane's segments, of which the first starts at `row`.
  template <class Visit>
  static JC_DEVICE void for_each_segment(const GroupSizes& groups, unsigned row, Visit visit) {
    const int count = (groups.segments() + kWarpSize - 1) / kWarpSize;
    const int first = thread_index() % kWarpSize * count;
    constexpr int kLoadsInFlight = 5;
    JC_UNROLL_BY(1)
    for (int done = 0; done < count; done += kLoadsInFlight) {
      unsigned sizes[kLoadsInFlight];
      JC_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i)
        sizes[i] = done + i < count ? groups.size_of(first + done + i) : 0;
      JC_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const unsigned end = min_of(row + sizes[i], groups.rows);
        if (end > row) visit(first + done + i, row, end);
        row = end;
      }
    }
  }

  static JC_DEVICE Run scan(const GroupSizes& groups) {
    unsigned rows = 0;
    for_each_segment(groups, 0, [&](int, unsigned /*begin*/, unsigned end) { rows = end; });
    const unsigned first_row = min_of(sum_of_lower_lanes(rows), groups.rows);
    unsigned tiles = 0;
    for_each_segment(groups, first_row,
                     [&](int, unsigned begin, unsigned end) { tiles += tiles_in(end - begin); });
    const unsigned first_tile = sum_of_lower_lanes(tiles);
    return {first_row, first_tile, first_tile + tiles};
  }

  static JC_DEVICE unsigned sum_of_lower_lanes(unsigned value) {
    const int lane = thread_index() % kWarpSize;
    unsigned sum = value;
    JC_UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const unsigned lower = shfl_sync(sum, max_of(lane - distance, 0));
      sum += lane >= distance ? lower : 0;
    }
    return sum - value;
  }
};

template <int kTileM, int kTileN>
using SwappedScanningSchedule = ScanningSchedule<kTileM, kTileN, true>;

}  // namespace jc
