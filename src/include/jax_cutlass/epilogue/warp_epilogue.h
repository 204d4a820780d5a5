// This epilogue stages tensor cores' accumulators in shared memory. A whole float32 tile would not
// fit beside the stages, so each warp passes them through a slice of its own, one subtile at a
// time.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/shared_storage.h"
#include "jax_cutlass/epilogue/subtile_writer.h"
#include "jax_cutlass/tile/dispatch.h"

namespace jc {

// Cuts a warp's accumulators into subtiles of eight rows.
template <class Config, int kMmasM>
class RowSubtiles {
  static constexpr int kColumns = Config::kWarpN;
  static constexpr int kParts = Config::Visitor::kAccumulators;
  static constexpr int kRows = 8;
  static constexpr int kSliceColumns = kColumns % 128 == 0 ? 128 : 64;
  static constexpr int kSubtileN = kSliceColumns / kParts;  // It counts columns of the output.
  static constexpr int kSubtilesN = kColumns / kSliceColumns;

 public:
  // Half a warp writes 8 floats to each of four rows, which this skew sends to different banks.
  using Storage = EpilogueSharedStorage<kRows, kSliceColumns, 1, 1, 8>;
  static constexpr int kCount = 2 * kMmasM * kSubtilesN;
  static constexpr int kCopies = 1;

  static JC_DEVICE OutputWindow window(OutputWindow tile, int subtile) {
    const int down = subtile / kSubtilesN;
    return {tile.row + down / 2 * Config::kBandStep + down % 2 * kRows,
            tile.column + subtile % kSubtilesN * kSubtileN, tile.rows, tile.columns};
  }

  template <int kSubtile>
  static JC_DEVICE void stage(const float (&accum)[kMmasM][kColumns / 2], Storage storage,
                              int lane) {
    float* corner = storage.at(0, lane / 4, lane % 4 * 2);
    JC_UNROLL
    for (int column = 0; column < kSliceColumns; column += 8) {
      const int source = column / kSubtileN * (kColumns / kParts) +
                         kSubtile % kSubtilesN * kSubtileN + column % kSubtileN;
      const float* pair =
          accum[kSubtile / kSubtilesN / 2] + source / 2 + kSubtile / kSubtilesN % 2 * 2;
      store_shared<2>(corner + column, {{pair[0], pair[1]}});
    }
  }
};

// Does the same for a kernel that swaps A and B, so that wgmma's rows are the output's columns.
// With a pair of weights, a warp's 16 rows are the same 8 columns of each.
template <class Config, int kMmasM>
class TransposedSubtiles {
  static_assert(kMmasM == 1);
  static constexpr int kRows = Config::kSubtileM;  // It counts rows of the output.

 public:
  // A warp writes 8 floats to each of four rows that are two apart, which this skew sends to
  // different banks.
  using Storage = EpilogueSharedStorage<kRows, kWgmmaWarpM, 1, 2, 8>;
  static constexpr int kCount = Config::kWarpN / kRows;
  // Only a short visitor is worth unrolling over the subtiles.
  static constexpr int kCopies = Config::kUnrolled ? kCount : 1;

  static JC_DEVICE OutputWindow window(OutputWindow transposed, int subtile) {
    return {transposed.column + subtile * kRows, transposed.row, transposed.columns,
            transposed.rows};
  }

  template <int kSubtile>
  static JC_DEVICE void stage(const float (&accum)[1][Config::kWarpN / 2], Storage storage,
                              int lane) {
    float* corner = storage.at(0, lane % 4 * 2, lane / 4);
    JC_UNROLL
    for (int i = 0; i < kRows / 2; ++i) {
      const int offset = Storage::offset(0, i / 4 * 8 + i % 2, i / 2 % 2 * 8);
      store_shared<1>(corner + offset, {{accum[0][kSubtile * kRows / 2 + i]}});
    }
  }
};

// Config gives kWarpN and kBandStep as for RegisterEpilogue, Visitor and kSwapAB. With kSwapAB it
// also gives kSubtileM and kUnrolled.
template <class Config, int kMmasM>
class WarpEpilogue {
  using Visitor = typename Config::Visitor;
  using Subtiles =
      Select<Config::kSwapAB, TransposedSubtiles<Config, kMmasM>, RowSubtiles<Config, kMmasM>>;
  using Storage = typename Subtiles::Storage;

 public:
  static constexpr int kSharedFloats = Storage::kSharedFloats;

  struct Params {};

  JC_DEVICE WarpEpilogue(const Params& /*params*/, const typename Visitor::Params& visitor_params,
                         const BatchCoord& batch, OutputWindow window, float* shared, int lane)
      : visitor_params_(visitor_params),
        batch_(batch),
        window_(window),
        storage_(shared),
        lane_(lane) {}

  JC_DEVICE void write(const float (&accum)[kMmasM][Config::kWarpN / 2]) const {
    const Visitor visitor(visitor_params_, batch_);
    JC_UNROLL_BY(Subtiles::kCopies)
    for (int subtile = 0; subtile < Subtiles::kCount; ++subtile) {
      const OutputWindow window = Subtiles::window(window_, subtile);
      if (window.row >= window.rows) break;
      sync_warp();  // Every lane has read the previous subtile.
      dispatch<Subtiles::kCount>(subtile, [&](auto own) {
        Subtiles::template stage<decltype(own)::kValue>(accum, storage_, lane_);
      });
      sync_warp();  // The subtile is whole.
      SubtileWriter<Storage, kWarpSize, false, 4>::run(visitor, storage_, lane_, window);
    }
  }

  static JC_DEVICE void finish() {}

 private:
  const typename Visitor::Params& visitor_params_;
  BatchCoord batch_;
  OutputWindow window_;
  Storage storage_;
  int lane_;
};

}  // namespace jc
