// The tiled product of 16-bit operands with mma.sync. It is for matrices that are too small for
// wgmma's tiles, or too small to be worth padding for TMA.
#pragma once

#include "jax_cutlass/epilogue/mma_epilogue.h"
#include "jax_cutlass/kernel/tiled_gemm.h"
#include "jax_cutlass/mainloop/mma_warp_op.h"
#include "jax_cutlass/mainloop/packed_tile_loader.h"

namespace jc {

// Config also gives the tile (see MmaWarpLayout) with its kDepth and kStages.
template <class Config>
struct MmaPipeline {
  using Element = typename Config::ElementA;
  using Layout = MmaWarpLayout<Config>;
  using TileA = PackedTile<Config::kRows, Config::kDepth, Config::kKContiguousA>;
  using TileB = PackedTile<Config::kColumns, Config::kDepth, Config::kKContiguousB>;
  using LoaderA = PackedTileLoader<Element, TileA, Layout::kThreads>;
  using LoaderB = PackedTileLoader<Element, TileB, Layout::kThreads>;
  using WarpOp = MmaWarpOp<Config, TileA, TileB>;
  using Epilogue = MmaEpilogue<Config, typename Config::OutputOp>;
  static constexpr int kStages = Config::kStages;
};

template <class Config>
using MmaGemm = TiledGemm<Config, MmaPipeline<Config>>;

}  // namespace jc
