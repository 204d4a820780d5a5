// The staged epilogue for wgmma's accumulators. A whole float32 tile would not fit beside the
// stages, so each warp passes its rows through a slice of its own, eight at a time.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/staged_drain.h"

namespace jc {

// Config gives kColumns and OutputOp.
template <class Config, int kBands>
class WarpEpilogue {
  using OutputOp = typename Config::OutputOp;
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kParts = OutputOp::kAccumulators;
  static constexpr int kRows = 8;
  static constexpr int kSliceColumns = kColumns % 128 == 0 ? 128 : 64;
  static constexpr int kPieceColumns = kSliceColumns / kParts;  // Of the result.
  static constexpr int kAcross = kColumns / kSliceColumns;
  // Half a warp writes 8 floats to each of four rows, which this skew sends to different banks.
  using Storage = EpilogueSharedStorage<kRows, kSliceColumns, 1, 1, 8>;

 public:
  static constexpr int kSharedFloats = Storage::kSharedFloats;

  struct Params {};

  JC_DEVICE WarpEpilogue(const Params& /*params*/, const typename OutputOp::Params& output,
                         const BatchCoord& batch, OutputWindow window, float* shared, int lane)
      : output_(output), batch_(batch), window_(window), storage_(shared), lane_(lane) {}

  JC_DEVICE void write(const float (&sums)[kBands][kColumns / 2]) const {
    constexpr int kPieces = 2 * kBands * kAcross;
    const OutputOp op(output_, batch_);
    // The loop stays rolled, so that there is one copy of the output operator.
    JC_UNROLL_BY(1)
    for (int piece = 0; piece < kPieces; ++piece) {
      const int down = piece / kAcross;
      const OutputWindow place{window_.row + down / 2 * kMmaRows + down % 2 * kRows,
                               window_.column + piece % kAcross * kPieceColumns, window_.rows,
                               window_.columns};
      if (place.row >= place.rows) break;
      sync_warp();  // Every lane has read the piece before this one.
      JC_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        if (i == piece) stage(sums[i / kAcross / 2], i / kAcross % 2, i % kAcross);
      }
      sync_warp();  // The piece is whole.
      StagedDrain<Storage, kWarpSize, false, 4>::run(op, storage_, lane_, place);
    }
  }

  static JC_DEVICE void finish() {}

 private:
  JC_DEVICE void stage(const float (&sums)[kColumns / 2], int half, int across) const {
    float* corner = storage_.at(0, lane_ / 4, lane_ % 4 * 2);
    JC_UNROLL
    for (int column = 0; column < kSliceColumns; column += 8) {
      const int part = column / kPieceColumns;
      const int source =
          part * (kColumns / kParts) + across * kPieceColumns + column % kPieceColumns;
      const int i = source / 2 + half * 2;
      store_shared<2>(corner + column, {{sums[i], sums[i + 1]}});
    }
  }

  const typename OutputOp::Params& output_;
  BatchCoord batch_;
  OutputWindow window_;
  Storage storage_;
  int lane_;
};

}  // namespace jc
