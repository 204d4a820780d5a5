// The staged epilogue for wgmma's accumulators. A whole float32 tile would not fit beside the
// stages, so each warp passes its sums through a slice of its own, a piece at a time.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/staged_drain.h"
#include "jax_cutlass/tile/dispatch.h"

namespace jc {

// Pieces of eight rows.
template <class Config, int kBands>
class RowPieces {
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kParts = Config::OutputOp::kAccumulators;
  static constexpr int kRows = 8;
  static constexpr int kSliceColumns = kColumns % 128 == 0 ? 128 : 64;
  static constexpr int kPieceColumns = kSliceColumns / kParts;  // Of the result.
  static constexpr int kAcross = kColumns / kSliceColumns;

 public:
  // Half a warp writes 8 floats to each of four rows, which this skew sends to different banks.
  using Storage = EpilogueSharedStorage<kRows, kSliceColumns, 1, 1, 8>;
  static constexpr int kCount = 2 * kBands * kAcross;
  static constexpr int kCopies = 1;

  static JC_DEVICE OutputWindow place(OutputWindow window, int piece) {
    const int down = piece / kAcross;
    return {window.row + down / 2 * kMmaRows + down % 2 * kRows,
            window.column + piece % kAcross * kPieceColumns, window.rows, window.columns};
  }

  template <int kPiece>
  static JC_DEVICE void stage(const float (&sums)[kBands][kColumns / 2], Storage storage,
                              int lane) {
    float* corner = storage.at(0, lane / 4, lane % 4 * 2);
    JC_UNROLL
    for (int column = 0; column < kSliceColumns; column += 8) {
      const int source = column / kPieceColumns * (kColumns / kParts) +
                         kPiece % kAcross * kPieceColumns + column % kPieceColumns;
      const float* pair = sums[kPiece / kAcross / 2] + source / 2 + kPiece / kAcross % 2 * 2;
      store_shared<2>(corner + column, {{pair[0], pair[1]}});
    }
  }
};

// For a kernel that has exchanged its operands, so that wgmma's rows are the result's columns. With
// a pair of weights, a warp's 16 rows are the same 8 columns of each.
template <class Config, int kBands>
class TurnedPieces {
  static_assert(kBands == 1);
  static constexpr int kRows = Config::kPieceRows;  // Of the result.

 public:
  // A warp writes 8 floats to each of four rows that are two apart, and the skew parts their banks.
  using Storage = EpilogueSharedStorage<kRows, 16, 1, 2, 8>;
  static constexpr int kCount = Config::kColumns / kRows;
  // Only a short operator is worth a copy for each piece.
  static constexpr int kCopies = Config::kUnrolled ? kCount : 1;

  static JC_DEVICE OutputWindow place(OutputWindow turned, int piece) {
    return {turned.column + piece * kRows, turned.row, turned.columns, turned.rows};
  }

  template <int kPiece>
  static JC_DEVICE void stage(const float (&sums)[1][Config::kColumns / 2], Storage storage,
                              int lane) {
    float* corner = storage.at(0, lane % 4 * 2, lane / 4);
    JC_UNROLL
    for (int i = 0; i < kRows / 2; ++i) {
      const int offset = Storage::offset(0, i / 4 * 8 + i % 2, i / 2 % 2 * 8);
      store_shared<1>(corner + offset, {{sums[0][kPiece * kRows / 2 + i]}});
    }
  }
};

// Config gives kColumns, OutputOp and kExchanged, and with that kPieceRows and kUnrolled.
template <class Config, int kBands>
class WarpEpilogue {
  using OutputOp = typename Config::OutputOp;
  using Pieces =
      Select<Config::kExchanged, TurnedPieces<Config, kBands>, RowPieces<Config, kBands>>;
  using Storage = typename Pieces::Storage;

 public:
  static constexpr int kSharedFloats = Storage::kSharedFloats;

  struct Params {};

  JC_DEVICE WarpEpilogue(const Params& /*params*/, const typename OutputOp::Params& output,
                         const BatchCoord& batch, OutputWindow window, float* shared, int lane)
      : output_(output), batch_(batch), window_(window), storage_(shared), lane_(lane) {}

  JC_DEVICE void write(const float (&sums)[kBands][Config::kColumns / 2]) const {
    const OutputOp op(output_, batch_);
    JC_UNROLL_BY(Pieces::kCopies)
    for (int piece = 0; piece < Pieces::kCount; ++piece) {
      const OutputWindow place = Pieces::place(window_, piece);
      if (place.row >= place.rows) break;
      sync_warp();  // Every lane has read the piece before this one.
      dispatch<Pieces::kCount>(piece, [&](auto own) {
        Pieces::template stage<decltype(own)::kValue>(sums, storage_, lane_);
      });
      sync_warp();  // The piece is whole.
      StagedDrain<Storage, kWarpSize, false, 4>::run(op, storage_, lane_, place);
    }
  }

  static JC_DEVICE void finish() {}

 private:
  const typename OutputOp::Params& output_;
  BatchCoord batch_;
  OutputWindow window_;
  Storage storage_;
  int lane_;
};

}  // namespace jc
