// The tiled product. A block computes one tile of one matrix, over one split of K.
#pragma once

#include "jax_cutlass/epilogue/output_op.h"
#include "jax_cutlass/mainloop/pipelined_mainloop.h"
#include "jax_cutlass/tile/tile_iterator.h"
#include "jax_cutlass/tile/tile_order.h"

namespace jc {

// With a pair of weights, each has half of the tile's columns.
//
// Config gives kRows, kColumns and kMinBlocks; ElementA and ElementB; kKContiguousA and
// kKContiguousB; and OutputOp. Pipeline gives what PipelinedMainloop needs, Layout and Epilogue.
template <class Config, class Pipeline>
struct TiledGemm {
  using Layout = typename Pipeline::Layout;
  using ElementA = typename Config::ElementA;
  using ElementB = typename Config::ElementB;
  using OutputOp = typename Config::OutputOp;
  static constexpr int kThreads = Layout::kThreads;
  static constexpr int kMinBlocks = Config::kMinBlocks;
  static constexpr int kParts = OutputOp::kAccumulators;

  using Mainloop = PipelinedMainloop<Pipeline>;
  using Epilogue = typename Pipeline::Epilogue;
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
    typename Pipeline::WarpOp::Result sums{};
    Mainloop({a, thread}, weights(), typename Pipeline::WarpOp(Layout::position(thread)),
             shared_memory())
        .accumulate(depth, sums);

    batch.index[kBatchAxes - 1] += block_index_y() * params.split_batch_step;
    Epilogue(OutputOp(params.output, batch), window, shared_memory(), thread).write(sums);
  }
};

}  // namespace jc
