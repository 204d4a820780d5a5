// This is the tensor-core product for the GPUs that have mma.sync and cp.async, but no wgmma. A
// block computes one tile of one matrix, over one split of K, with the pipelined mainloop.
//
// mma.sync leaves a warp's accumulators as wgmma does, so each warp runs one of Hopper's epilogues,
// on a slice of the shared memory that the stages no longer need.
#pragma once

#include "jax_cutlass/epilogue/register_epilogue.h"
#include "jax_cutlass/epilogue/warp_epilogue.h"
#include "jax_cutlass/mainloop/pipelined_mainloop.h"
#include "jax_cutlass/tile/schedule.h"
#include "jax_cutlass/tile/warp_layout.h"

namespace jc {

// Config gives kMinBlocks, kSwapAB, kSegmented, Schedule, and what the pipeline and the epilogue
// need. A pipeline has what PipelinedMainloop needs, and these members:
//
//   Operands  its parameters
//   mainloop  returns the mainloop for a thread's part of some work
//   finish    is called with the sums of a split or a segment of K
template <class Config, template <class, int> class PipelineOf,
          template <class, int> class EpilogueOf>
struct MultistageGemm {
  using Visitor = typename Config::Visitor;
  static constexpr int kParts = Visitor::kAccumulators;
  // A pair of weights shares the tile's columns, or its rows if A and B are swapped.
  static constexpr int kPartsM = Config::kSwapAB ? kParts : 1;
  static constexpr int kPartsN = kParts / kPartsM;
  using Schedule =
      typename Config::template Schedule<Config::kTileM / kPartsM, Config::kTileN / kPartsN>;
  using Pipeline = PipelineOf<Config, kParts>;
  using Layout = MmaWarpLayout<Config>;
  using Epilogue = EpilogueOf<Config, Layout::kFragmentsM>;
  using Registers = float[Layout::kFragmentsM][Config::kWarpN / 2];

  static constexpr int kThreads = Layout::kThreads;
  static constexpr int kMinBlocks = Config::kMinBlocks;
  static constexpr int kSharedFloats = max_of(PipelinedMainloop<Pipeline>::kSharedFloats,
                                              kThreads / kWarpSize * Epilogue::kSharedFloats);

  // The grid is as in TiledGemm.
  struct Params {
    typename Pipeline::Operands operands;
    unsigned split_batch_step;
    typename Schedule::Params schedule;
    typename Visitor::Params visitor;
    typename Epilogue::Params epilogue;
    int segment_k;  // It is a power of two.
  };

  // With kSegmented, it sums each segment of K on its own, and then adds those sums in order.
  // Registers get the bits of the accumulators.
  static JC_DEVICE void multiply(const Params& params, const Work& work, Registers& registers) {
    typename Pipeline::WarpOp::Result accum{};
    const auto take = [&] {
      Pipeline::finish(params.operands, work, accum);
      JC_UNROLL
      for (int m = 0; m < Layout::kFragmentsM; ++m) {
        JC_UNROLL
        for (int i = 0; i < Config::kWarpN / 2; ++i) {
          const auto sum = reinterpreted<float>(accum.values[m][i / 8][i / 4 % 2][i % 4]);
          registers[m][i] = Config::kSegmented ? registers[m][i] + sum : sum;
        }
      }
      accum = {};
    };
    Pipeline::mainloop(params.operands, work, thread_index())
        .accumulate(work.k_extent, accum, [&](int done) {
          if (Config::kSegmented && ((done & (params.segment_k - 1)) == 0 || done == work.k_extent))
            take();
        });
    if constexpr (!Config::kSegmented) take();
  }

  static JC_DEVICE void run(const Params& params) {
    if (Visitor::is_skipped(params.visitor)) return;
    if constexpr (Schedule::kRagged) {
      // The grid has room for any sizes of the groups.
      if (block_index_x() >= Schedule::tiles(params.schedule)) return;
    }
    Work work = Schedule::locate(params.schedule, block_index_x(), block_index_y());
    Registers accum = {};
    multiply(params, work, accum);

    const int warp = warp_index();
    const ThreadPosition corner = Layout::position(warp * kWarpSize);
    OutputWindow window = work.window;
    window.row += corner.row / kPartsM;
    window.column += corner.column / kPartsN;
    if (window.row >= window.rows || window.column >= window.columns) return;
    work.result.index[kBatchAxes - 1] += block_index_y() * params.split_batch_step;
    float* slice = shared_memory() + warp * Epilogue::kSharedFloats;
    Epilogue(params.epilogue, params.visitor, work.result, window, slice,
             thread_index() % kWarpSize)
        .write(accum);
  }
};

}  // namespace jc
