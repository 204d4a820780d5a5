// This is the tiled product without tensor cores.
#pragma once

#include "jax_cutlass/epilogue/simt_epilogue.h"
#include "jax_cutlass/epilogue/simt_reducing_epilogue.h"
#include "jax_cutlass/kernel/tiled_gemm.h"
#include "jax_cutlass/mainloop/semiring_warp_op.h"
#include "jax_cutlass/mainloop/simt_warp_op.h"
#include "jax_cutlass/mainloop/tile_loader.h"

namespace jc {

// Config also gives the tile (see SimtThreadLayout) with its kTileK, kStages and kKMajorShared;
// kAsync, for cp.async; ValueA and ValueB, to which the operands are widened; and Reduction.
template <class Config, template <class, class, class, class> class WarpOpOf>
struct SimtPipeline {
  using Visitor = typename Config::Visitor;
  using Layout = SimtThreadLayout<Config>;
  using TileA = OperandTile<Config::kTileM, Config::kTileK, Config::kKMajorA, Config::kKMajorShared,
                            typename Config::ValueA>;
  using TileB = OperandTile<Config::kTileN, Config::kTileK, Config::kKMajorB, Config::kKMajorShared,
                            typename Config::ValueB>;
  using LoaderA = LoaderFor<typename Config::ElementA, TileA, Layout::kThreads, Config::kAsync,
                            Config::kGathersA>;
  using LoaderB = WeightLoaderFor<typename Config::ElementB, TileB, Layout::kThreads,
                                  Config::kAsync, Visitor::kAccumulators, Config::kGathersB>;
  using WarpOp = WarpOpOf<Config, TileA, TileB, typename Visitor::Accumulator>;
  using Reduction = typename Config::Reduction;
  using Epilogue = Select<kReduces<Visitor>, SimtReducingEpilogue<Config, Visitor, Reduction>,
                          SimtEpilogue<Config, Visitor, Reduction>>;
  static constexpr int kStages = Config::kStages;
  static constexpr int kPieces = 1;
};

template <class Config, template <class, class, class, class> class WarpOpOf>
using SimtGemm = TiledGemm<Config, SimtPipeline<Config, WarpOpOf>>;

}  // namespace jc
