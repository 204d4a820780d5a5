// This finishes the tiles of a HopperGemm whose last wave was split along K. A block is one warp.
// It adds that warp's accumulators from each split, in order, and runs the product's epilogue.
#pragma once

#include "jax_cutlass/kernel/hopper_gemm.h"

namespace jc {

template <class Gemm>
struct LastWaveReduce {
  using Visitor = typename Gemm::Visitor;
  using Epilogue = typename Gemm::Epilogue;
  using Partials = typename Gemm::Partials;
  static_assert(!kReduces<Visitor>, "a kernel that reduces may be skipped, or run twice");
  static constexpr int kThreads = kWarpSize;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedFloats = Epilogue::kSharedFloats;

  // NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): tensor maps align to 64 bytes.
  struct Params {
    const float* partials;
    unsigned whole_tiles;  // So many tiles come before the last wave,
    unsigned tiles;        // and it has so many.
    unsigned splits;
    typename Gemm::Schedule::Params schedule;
    typename Visitor::Params visitor;
    typename Epilogue::Params epilogue;
  };

  static JC_DEVICE void run(const Params& params) {
    constexpr unsigned kClusterWarps = Gemm::kCluster * Gemm::kTileWarps;
    const unsigned tile = params.whole_tiles + block_index_x() / kClusterWarps;
    const int rank = static_cast<int>(block_index_x() % kClusterWarps / Gemm::kTileWarps);
    const int warp = static_cast<int>(block_index_x() % Gemm::kTileWarps);
    const int lane = thread_index();
    Work work = Gemm::Schedule::locate(params.schedule, tile, 0);
    work.window.row += rank * Gemm::kOutputM + Gemm::first_row(warp);
    Epilogue epilogue(params.epilogue, params.visitor, work.result, work.window, shared_memory(),
                      lane);

    typename Partials::Registers accum = {};
    JC_UNROLL_BY(1)
    for (unsigned split = 0; split < params.splits; ++split) {
      const unsigned index = split * params.tiles * kClusterWarps + block_index_x();
      Partials::add(params.partials, index, lane, accum);
    }
    epilogue.write(accum);
    Epilogue::finish();
  }
};

}  // namespace jc
