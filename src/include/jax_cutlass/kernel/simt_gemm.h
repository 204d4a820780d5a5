// The tiled product with one fused multiply-add for each term.
#pragma once

#include "jax_cutlass/epilogue/simt_epilogue.h"
#include "jax_cutlass/kernel/tiled_gemm.h"
#include "jax_cutlass/mainloop/simt_warp_op.h"
#include "jax_cutlass/mainloop/tile_loader.h"
#include "jax_cutlass/tile/operand_tile.h"

namespace jc {

template <class T, class Tile, int kThreads, bool kAsync>
struct LoaderFor {
  using Type = RegisterTileLoader<T, Tile, kThreads>;
};
template <class Tile, int kThreads>
struct LoaderFor<float, Tile, kThreads, true> {
  using Type = AsyncTileLoader<Tile, kThreads>;
};

template <class T, class Tile, int kThreads, bool kAsync, int kParts>
struct WeightLoaderFor : LoaderFor<T, Tile, kThreads, kAsync> {};
template <class T, class Tile, int kThreads, bool kAsync>
struct WeightLoaderFor<T, Tile, kThreads, kAsync, 2> {
  using Type =
      PairLoader<typename LoaderFor<T, HalfTile<Tile>, kThreads, kAsync>::Type, HalfTile<Tile>>;
};

// Config also gives the tile (see SimtThreadLayout) with its kDepth, kStages and kKMajor, and
// kAsync, for cp.async.
template <class Config>
struct SimtPipeline {
  using Layout = SimtThreadLayout<Config>;
  using TileA = OperandTile<Config::kRows, Config::kDepth, Config::kKContiguousA, Config::kKMajor>;
  using TileB =
      OperandTile<Config::kColumns, Config::kDepth, Config::kKContiguousB, Config::kKMajor>;
  using LoaderA =
      typename LoaderFor<typename Config::ElementA, TileA, Layout::kThreads, Config::kAsync>::Type;
  using LoaderB = typename WeightLoaderFor<typename Config::ElementB, TileB, Layout::kThreads,
                                           Config::kAsync, Config::OutputOp::kAccumulators>::Type;
  using WarpOp = SimtWarpOp<Config, TileA, TileB>;
  using Epilogue = SimtEpilogue<Config, typename Config::OutputOp>;
  static constexpr int kStages = Config::kStages;
};

template <class Config>
using SimtGemm = TiledGemm<Config, SimtPipeline<Config>>;

}  // namespace jc
