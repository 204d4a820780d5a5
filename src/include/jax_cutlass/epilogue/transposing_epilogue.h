// The staged epilogue for a kernel that has exchanged its operands, so that wgmma's rows are the
// result's columns. Each warp turns its sums back in a slice of its own.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/staged_drain.h"

namespace jc {

// Config gives kColumns, kPieceRows and OutputOp. With a pair of weights, a warp's 16 rows are the
// same 8 columns of each.
template <class Config, int kBands>
class TransposingEpilogue {
  using OutputOp = typename Config::OutputOp;
  static_assert(kBands == 1);
  static constexpr int kRows = Config::kPieceRows;  // Of the result.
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
    constexpr int kPieces = Config::kColumns / kRows;
    const OutputOp op(output_, batch_);
    OutputWindow place = window_;
    // The loop stays rolled, so that there is one copy of the output operator.
    JC_UNROLL_BY(1)
    for (int piece = 0; piece < kPieces && place.row < place.rows; ++piece, place.row += kRows) {
      sync_warp();  // Every lane has read the piece before this one.
      JC_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        if (i == piece) stage(sums[0] + i * kRows / 2);
      }
      sync_warp();  // The piece is whole.
      StagedDrain<Storage, kWarpSize, false, 4>::run(op, storage_, lane_, place);
    }
  }

  static JC_DEVICE void finish() {}

 private:
  JC_DEVICE void stage(const float* sums) const {
    float* corner = storage_.at(0, lane_ % 4 * 2, lane_ / 4);
    JC_UNROLL
    for (int i = 0; i < kRows / 2; ++i) {
      store_shared<1>(corner + Storage::offset(0, i / 4 * 8 + i % 2, i / 2 % 2 * 8), {{sums[i]}});
    }
  }

  const typename OutputOp::Params& output_;
  BatchCoord batch_;
  OutputWindow window_;
  Storage storage_;
  int lane_;
};

}  // namespace jc
