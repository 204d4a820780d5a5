// This is the tiled product with mma.sync. It is for float64 and complex128, and for 16-bit
// matrices that are too small for wgmma's tiles, or too small to be worth padding for TMA.
#pragma once

#include "jax_cutlass/epilogue/mma_epilogue.h"
#include "jax_cutlass/kernel/tiled_gemm.h"
#include "jax_cutlass/mainloop/double_warp_op.h"
#include "jax_cutlass/mainloop/mma_warp_op.h"
#include "jax_cutlass/mainloop/packed_tile_loader.h"
#include "jax_cutlass/mainloop/tile_loader.h"

namespace jc {

// Config also gives the tile (see MmaWarpLayout) with its kTileK and kStages.
template <class Config>
struct MmaPipeline {
  using Element = typename Config::ElementA;
  static constexpr bool kNarrow = sizeof(Element) == 2;
  using Layout = MmaWarpLayout<Config>;
  using TileA = PackedTile<Element, Config::kTileM, Config::kTileK, Config::kKMajorA>;
  using TileB = PackedTile<Element, Config::kTileN, Config::kTileK, Config::kKMajorB>;
  using LoaderA = Select<kNarrow, PackedTileLoader<Element, TileA, Layout::kThreads>,
                         AsyncTileLoader<TileA, Layout::kThreads>>;
  using LoaderB = Select<
      kNarrow, PackedTileLoader<Element, TileB, Layout::kThreads>,
      WeightLoaderFor<Element, TileB, Layout::kThreads, true, Config::Visitor::kAccumulators>>;
  using WarpOp =
      Select<kNarrow, MmaWarpOp<Config, TileA, TileB>, DoubleWarpOp<Config, TileA, TileB>>;
  using Epilogue = MmaEpilogue<Config, typename Config::Visitor>;
  static constexpr int kStages = Config::kStages;
  static constexpr int kPieces = 1;
};

template <class Config>
using MmaGemm = TiledGemm<Config, MmaPipeline<Config>>;

}  // namespace jc
