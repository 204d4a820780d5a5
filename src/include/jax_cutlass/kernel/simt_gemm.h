// The tiled SIMT product. A block computes one tile of one matrix, over one split of K.
#pragma once

#include "jax_cutlass/epilogue/output_op.h"
#include "jax_cutlass/epilogue/simt_epilogue.h"
#include "jax_cutlass/mainloop/pipelined_mainloop.h"
#include "jax_cutlass/mainloop/simt_warp_op.h"
#include "jax_cutlass/mainloop/tile_loader.h"
#include "jax_cutlass/tile/operand_tile.h"
#include "jax_cutlass/tile/tile_order.h"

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

// With a pair of weights, each has half of the tile's columns.
//
// Config gives the tile (see SimtThreadLayout) with its kDepth, kStages and kMinBlocks; ElementA
// and ElementB; kKContiguousA and kKContiguousB; kAsync, for cp.async; and OutputOp.
template <class Config>
struct SimtGemm {
  using Layout = SimtThreadLayout<Config>;
  using ElementA = typename Config::ElementA;
  using ElementB = typename Config::ElementB;
  using OutputOp = typename Config::OutputOp;
  static constexpr int kThreads = Layout::kThreads;
  static constexpr int kMinBlocks = Config::kMinBlocks;
  static constexpr int kParts = OutputOp::kAccumulators;

  struct Pipeline {
    using TileA =
        OperandTile<Config::kRows, Config::kDepth, Config::kKContiguousA, Config::kKMajor>;
    using TileB =
        OperandTile<Config::kColumns, Config::kDepth, Config::kKContiguousB, Config::kKMajor>;
    using LoaderA = typename LoaderFor<ElementA, TileA, kThreads, Config::kAsync>::Type;
    using LoaderB =
        typename WeightLoaderFor<ElementB, TileB, kThreads, Config::kAsync, kParts>::Type;
    using WarpOp = SimtWarpOp<Config, TileA, TileB>;
    static constexpr int kStages = Config::kStages;
  };
  using Mainloop = PipelinedMainloop<Pipeline>;
  using Epilogue = SimtEpilogue<Config, OutputOp>;
  static constexpr int kSharedFloats = max_of(Mainloop::kSharedFloats, Epilogue::kSharedFloats);

  // The grid's x counts tiles and matrices, and its y the splits of K. Split y is added to the
  // outermost batch coordinate of the output, which then is a workspace of partial sums.
  struct Params {
    TensorRef<const ElementA> a;
    TensorRef<const ElementB> b[kParts];
    int m;
    int n;
    int k;
    int a_is_hot;
    int b_is_hot;
    int split_depth;
    unsigned split_batch_step;
    BatchShape batch;
    TileOrder order;
    typename OutputOp::Params output;
  };

  template <bool kKContiguous, class T>
  static JC_DEVICE Panel<T> panel(const TensorRef<const T>& operand, const BatchCoord& batch,
                                  int outer, int outer_end, int k, int depth, bool hot) {
    const Offset offset = kKContiguous ? outer * operand.stride + k : k * operand.stride + outer;
    return {operand.matrix(batch) + offset, operand.stride, outer_end - outer, depth, hot};
  }

  static JC_DEVICE void run(const Params& params) {
    const int thread = thread_index();
    const Division block = params.order.matrix_tiles.divide(block_index_x());
    const TileCoord tile = params.order.locate(block.remainder);
    const OutputWindow window{tile.row * Config::kRows, tile.column * (Config::kColumns / kParts),
                              params.m, params.n};
    BatchCoord batch = params.batch.unravel(block.quotient);
    const int k = static_cast<int>(block_index_y()) * params.split_depth;
    const int depth = min_of(params.split_depth, params.k - k);

    const auto a = panel<Config::kKContiguousA>(params.a, batch, window.row, params.m, k, depth,
                                                params.a_is_hot != 0);
    const auto b = [&](int part) {
      return panel<Config::kKContiguousB>(params.b[part], batch, window.column, params.n, k, depth,
                                          params.b_is_hot != 0);
    };
    const auto weights = [&]() -> typename Pipeline::LoaderB {
      if constexpr (kParts == 2) {
        return {{b(0), thread}, {b(1), thread}};
      } else {
        return {b(0), thread};
      }
    };
    Accumulators<Config> sums{};
    Mainloop({a, thread}, weights(), typename Pipeline::WarpOp(Layout::position(thread)),
             shared_memory())
        .accumulate(depth, sums);

    batch.index[kBatchAxes - 1] += block_index_y() * params.split_batch_step;
    Epilogue(OutputOp(params.output, batch), window, shared_memory(), thread).write(sums);
  }
};

}  // namespace jc
