// The staged epilogue for wgmma's accumulators. A whole float32 tile would not fit beside the
// stages, so each warp passes its rows through a slice of its own, eight at a time.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/staged_drain.h"

namespace jc {

template <int kColumns, class OutputOp>
class WarpEpilogue {
  static constexpr int kParts = OutputOp::kAccumulators;
  static constexpr int kRows = 8;
  static constexpr int kSliceColumns = kColumns % 128 == 0 ? 128 : 64;
  static constexpr int kPieceColumns = kSliceColumns / kParts;  // Of the result.
  static constexpr int kAcross = kColumns / kSliceColumns;
  // Half a warp writes 8 floats to each of four rows, which this skew sends to different banks.
  using Storage = EpilogueSharedStorage<kRows, kSliceColumns, 1, 1, 8>;

 public:
  static constexpr int kSharedFloats = Storage::kSharedFloats;

  // `window` starts at the warp's first row.
  template <int kBands>
  static JC_DEVICE void write(const OutputOp& op, OutputWindow window, float* shared, int lane,
                              const float (&sums)[kBands][kColumns / 2]) {
    constexpr int kPieces = 2 * kBands * kAcross;
    const Storage storage(shared);
    // The loop stays rolled, so that there is one copy of the output operator.
    JC_UNROLL_BY(1)
    for (int piece = 0; piece < kPieces; ++piece) {
      const int down = piece / kAcross;
      const OutputWindow place{window.row + down / 2 * kMmaRows + down % 2 * kRows,
                               window.column + piece % kAcross * kPieceColumns, window.rows,
                               window.columns};
      if (place.row >= window.rows) break;
      sync_warp();  // Every lane has read the piece before this one.
      JC_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        if (i == piece) stage(storage, lane, sums[i / kAcross / 2], i / kAcross % 2, i % kAcross);
      }
      sync_warp();  // The piece is whole.
      StagedDrain<Storage, kWarpSize, false, 4>::run(op, storage, lane, place);
    }
  }

 private:
  static JC_DEVICE void stage(const Storage& storage, int lane, const float (&sums)[kColumns / 2],
                              int half, int across) {
    float* corner = storage.at(0, lane / 4, lane % 4 * 2);
    JC_UNROLL
    for (int column = 0; column < kSliceColumns; column += 8) {
      const int part = column / kPieceColumns;
      const int source =
          part * (kColumns / kParts) + across * kPieceColumns + column % kPieceColumns;
      const int i = source / 2 + half * 2;
      store_shared<2>(corner + column, {{sums[i], sums[i + 1]}});
    }
  }
};

}  // namespace jc
