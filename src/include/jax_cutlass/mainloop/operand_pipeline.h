// This is the multistage kernel's pipeline for operands of one type: 16-bit, TF32 or int8.
#pragma once

#include "jax_cutlass/mainloop/mma_warp_op.h"
#include "jax_cutlass/mainloop/pair_loader.h"
#include "jax_cutlass/mainloop/pipelined_mainloop.h"
#include "jax_cutlass/mainloop/vector_tile_loader.h"

namespace jc {

// Config gives Element, the tile (see MmaWarpLayout) with its kTileK and kStages, kKMajorA,
// kKMajorB, kGathersA and kGathersB. B is kParts operands side by side.
template <class Config, int kParts>
struct OperandPipeline {
  using Element = typename Config::Element;
  using Layout = MmaWarpLayout<Config>;
  using TileA = XorTile<Element, Config::kTileM, Config::kTileK, Config::kKMajorA>;
  using TileB = XorTile<Element, Config::kTileN, Config::kTileK, Config::kKMajorB>;
  using PartB = XorTile<Element, Config::kTileN / kParts, Config::kTileK, Config::kKMajorB>;
  using WarpOp = MmaWarpOp<Config, TileA, PartB, kParts>;
  static constexpr int kStages = Config::kStages;
  static constexpr int kPieces = WarpOp::kSteps;
  using LoaderA = VectorTileLoader<TileA, Layout::kThreads, kPieces, Config::kGathersA>;
  using PartLoader = VectorTileLoader<PartB, Layout::kThreads, kPieces, Config::kGathersB>;
  using LoaderB = Select<kParts == 1, PartLoader, PairLoader<PartLoader, PartB::kSize>>;

  struct Operands {
    VectorOperand<Element> a;
    VectorOperand<Element> b[kParts];
    RowIndex row_index;
  };

  static JC_DEVICE PipelinedMainloop<OperandPipeline> mainloop(const Operands& operands,
                                                               const Work& work, int thread) {
    const OutputWindow& window = work.window;
    const auto b = [&](int part) {
      return PartLoader(operands.b[part], operands.row_index, work, window.column, window.columns,
                        thread);
    };
    const LoaderA a(operands.a, operands.row_index, work, window.row, window.rows, thread);
    const WarpOp warp(Layout::position(thread), {}, work);
    if constexpr (kParts == 2) {
      return {a, {b(0), b(1)}, warp, shared_memory()};
    } else {
      return {a, b(0), warp, shared_memory()};
    }
  }

  static JC_DEVICE void finish(const Operands& /*operands*/, const Work& /*work*/,
                               typename WarpOp::Result& /*accum*/) {}
};

}  // namespace jc
