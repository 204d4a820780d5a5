// In the tiled product, a block computes one tile of one matrix, over one split of K.
#pragma once

#include "jax_cutlass/epilogue/visitor.h"
#include "jax_cutlass/mainloop/pipelined_mainloop.h"
#include "jax_cutlass/tile/schedule.h"
#include "jax_cutlass/tile/tile_iterator.h"

namespace jc {

// With a pair of weights, each has half of the tile's columns.
//
// Config gives kTileM, kTileN, kSegmented and kMinBlocks; ElementA and ElementB; kKMajorA and
// kKMajorB; kGathersA and kGathersB; Visitor; and Schedule. Pipeline gives what PipelinedMainloop
// needs, Layout and Epilogue.
template <class Config, class Pipeline>
struct TiledGemm {
  using Layout = typename Pipeline::Layout;
  using ElementA = typename Config::ElementA;
  using ElementB = typename Config::ElementB;
  using Visitor = typename Config::Visitor;
  static constexpr int kThreads = Layout::kThreads;
  static constexpr int kMinBlocks = Config::kMinBlocks;
  static constexpr int kParts = Visitor::kAccumulators;

  using Schedule = typename Config::template Schedule<Config::kTileM, Config::kTileN / kParts>;
  using WarpOp = typename Pipeline::WarpOp;
  using Mainloop = PipelinedMainloop<Pipeline>;
  using Epilogue = typename Pipeline::Epilogue;
  static constexpr int kSharedFloats = max_of(Mainloop::kSharedFloats, Epilogue::kSharedFloats);

  // The grid's x counts tiles and matrices, and its y the splits of K. Split y is added to the
  // outermost batch coordinate of the output, which then is a workspace of partial sums.
  struct Params {
    TensorRef<const ElementA> a;
    TensorRef<const ElementB> b[kParts];
    int cache_a;
    int cache_b;
    unsigned split_batch_step;
    typename Schedule::Params schedule;
    typename Visitor::Params visitor;
    typename WarpOp::Params warp;
    RowIndex row_index;
    int segment_k;  // It is a power of two.
  };

  template <bool kKMajor, bool kGathers, class T>
  static JC_DEVICE Panel<T> panel(const Params& params, const TensorRef<const T>& operand,
                                  const Work& work, int outer, int outer_end, bool cached) {
    const int line = kKMajor ? outer : work.k;
    const Offset offset = (kGathers ? 0 : line * operand.stride) + (kKMajor ? work.k : outer);
    const RowIndex& index = params.row_index;
    return {operand.matrix(work.operands) + offset,
            operand.stride,
            outer_end - outer,
            work.k_extent,
            cached,
            kGathers ? RowIndex{index.entries + line, index.table_rows} : RowIndex{}};
  }

  // With kSegmented, it sums each segment of K on its own, and then adds those sums in order.
  static JC_DEVICE typename WarpOp::Result multiply(Mainloop mainloop, int k_extent,
                                                    int segment_k) {
    auto accum = WarpOp::identity();
    if constexpr (!Config::kSegmented) {
      mainloop.accumulate(k_extent, accum, [](int /*done*/) {});
      return accum;
    } else {
      auto total = WarpOp::identity();
      mainloop.accumulate(k_extent, accum, [&](int done) {
        if ((done & (segment_k - 1)) != 0 && done < k_extent) return;
        JC_UNROLL
        for (int i = 0; i < Config::kThreadM; ++i) {
          JC_UNROLL
          for (int j = 0; j < Config::kThreadN; ++j) total.values[i][j] += accum.values[i][j];
        }
        accum = WarpOp::identity();
      });
      return total;
    }
  }

  static JC_DEVICE void run(const Params& params) {
    if (Visitor::is_skipped(params.visitor)) return;
    const int thread = thread_index();
    if constexpr (Schedule::kRagged) {
      // The grid has room for any sizes of the groups.
      if (block_index_x() >= Schedule::tiles(params.schedule)) return;
    }
    Work work = Schedule::locate(params.schedule, block_index_x(), block_index_y());
    const OutputWindow window = work.window;

    const auto a = panel<Config::kKMajorA, Config::kGathersA>(params, params.a, work, window.row,
                                                              window.rows, params.cache_a != 0);
    const auto b = [&](int part) {
      return panel<Config::kKMajorB, Config::kGathersB>(params, params.b[part], work, window.column,
                                                        window.columns, params.cache_b != 0);
    };
    const auto weights = [&]() -> typename Pipeline::LoaderB {
      if constexpr (kParts == 2) {
        return {{b(0), thread}, {b(1), thread}};
      } else {
        return {b(0), thread};
      }
    };
    const auto accum = multiply({{a, thread},
                                 weights(),
                                 WarpOp(Layout::position(thread), params.warp, work),
                                 shared_memory()},
                                work.k_extent, params.segment_k);

    work.result.index[kBatchAxes - 1] += block_index_y() * params.split_batch_step;
    Epilogue(Visitor(params.visitor, work.result), window, shared_memory(), thread).write(accum);
  }
};

}  // namespace jc
