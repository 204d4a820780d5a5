// The staged epilogue for a kernel that has exchanged its operands, so that wgmma's rows are the
// result's columns. Each warp turns its sums back in a slice of its own.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/staged_drain.h"

namespace jc {

// Config gives kColumns, kPieceRows, kUnrolled and OutputOp. With a pair of weights, a warp's 16
// rows are the same 8 columns of each.
template <class Config, int kBands>
class TransposingEpilogue {
  using OutputOp = typename Config::OutputOp;
  static_assert(kBands == 1);
  static constexpr int kRows = Config::kPieceRows;  // Of the result.
  static constexpr int kPieces = Config::kColumns / kRows;
  // Only a short operator is worth a copy for each piece.
  static constexpr int kCopies = Config::kUnrolled ? kPieces : 1;
  // A warp writes 8 floats to each of four rows that are two apart, and the skew parts their banks.
  using Storage = EpilogueSharedStorage<kRows, 16, 1, 2, 8>;

 public:
  static constexpr int kSharedFloats = Storage::kSharedFloats;

  struct Params {};

  JC_DEVICE TransposingEpilogue(const Params& /*params*/, const typename OutputOp::Params& output,
                                const BatchCoord& batch, OutputWindow turned, float* shared,
                                int lane)
      : output_(output),
        batch_(batch),
        window_{turned.column, turned.row, turned.columns, turned.rows},
        storage_(shared),
        lane_(lane) {}

  JC_DEVICE void write(const float (&sums)[1][Config::kColumns / 2]) const {
    const OutputOp op(output_, batch_);
    OutputWindow place = window_;
    JC_UNROLL_BY(kCopies)
    for (int piece = 0; piece < kPieces; ++piece, place.row += kRows) {
      if (place.row >= place.rows) break;
      sync_warp();  // Every lane has read the piece before this one.
      stage<0, kPieces>(piece, sums[0]);
      sync_warp();  // The piece is whole.
      StagedDrain<Storage, kWarpSize, false, 4>::run(op, storage_, lane_, place);
    }
  }

  static JC_DEVICE void finish() {}

 private:
  // Registers cannot be indexed, so each piece has a branch that stores its sums.
  template <int kFirst, int kCount>
  JC_DEVICE void stage(int piece, const float* sums) const {
    if constexpr (kCount > 1) {
      constexpr int kHalf = kCount / 2;
      if (piece < kFirst + kHalf) {
        stage<kFirst, kHalf>(piece, sums);
      } else {
        stage<kFirst + kHalf, kCount - kHalf>(piece, sums);
      }
    } else {
      float* corner = storage_.at(0, lane_ % 4 * 2, lane_ / 4);
      JC_UNROLL
      for (int i = 0; i < kRows / 2; ++i) {
        const int offset = Storage::offset(0, i / 4 * 8 + i % 2, i / 2 % 2 * 8);
        store_shared<1>(corner + offset, {{sums[kFirst * kRows / 2 + i]}});
      }
    }
  }

  const typename OutputOp::Params& output_;
  BatchCoord batch_;
  OutputWindow window_;
  Storage storage_;
  int lane_;
};

}  // namespace jc
