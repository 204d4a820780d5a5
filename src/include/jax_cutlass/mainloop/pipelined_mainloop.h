// The pipelined mainloop loads later tiles of A and B while the warps multiply the current one.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/thread.h"

namespace jc {

// Config gives the shared-memory tiles (TileA, TileB), their loaders (LoaderA, LoaderB), the warp
// operator (WarpOp) and kStages. Loaders that go through registers take exactly two stages.
//
// A warp operator with kSteps of zero multiplies a whole stage in one call, and loads nothing
// ahead.
template <class Config>
class PipelinedMainloop {
  using LoaderA = typename Config::LoaderA;
  using LoaderB = typename Config::LoaderB;
  using WarpOp = typename Config::WarpOp;

  static constexpr int kStages = Config::kStages;
  static constexpr int kTileK = Config::TileA::kTileK;
  static constexpr bool kAsync = LoaderA::kAsync;
  static constexpr int kSizeA = Config::TileA::kSize;
  static constexpr int kStageSize = kSizeA + Config::TileB::kSize;
  static_assert(kAsync == LoaderB::kAsync && (kAsync ? kStages >= 2 : kStages == 2));

 public:
  static constexpr int kSharedFloats = kStages * kStageSize;

  JC_DEVICE PipelinedMainloop(const LoaderA& a, const LoaderB& b, const WarpOp& warp, float* shared)
      : a_(a), b_(b), warp_(warp), shared_(shared) {}

  // Adds the product over `k_extent` values of K to `accum`, and calls after_stage(done) whenever
  // that has the first `done` of them. On return the shared memory is free.
  template <class AfterStage>
  JC_DEVICE void accumulate(int k_extent, typename WarpOp::Result& accum, AfterStage after_stage) {
    fill_pipeline(k_extent);
    int stage = 0;
    load_fragments(stage, 0);

    JC_UNROLL_BY(1)
    for (int left = k_extent; left > 0; left -= kTileK) {
      if constexpr (WarpOp::kSteps == 0)
        warp_.multiply(shared_ + stage, shared_ + stage + kSizeA, left, accum);
      JC_UNROLL
      for (int step = 0; step < WarpOp::kSteps - 1; ++step) {
        load_fragments(stage, step + 1);
        multiply_fragments(step, accum);
      }
      const int next = stage == kSharedFloats - kStageSize ? 0 : stage + kStageSize;
      finish_loading<kStages - 2>(next);
      sync_block();  // The next stage is whole, and every warp has read this one.
      load_fragments(next, 0);
      start_loading(stage, left > kStages * kTileK);
      multiply_fragments(WarpOp::kSteps - 1, accum);
      stage = next;
      after_stage(k_extent - left + min_of(left, kTileK));
    }

    if constexpr (kAsync) cp_async_wait<0>();
    sync_block();  // Nothing reads or fills a stage any more, so the epilogue may reuse them.
  }

 private:
  JC_DEVICE void fill_pipeline(int k_extent) {
    constexpr int kInFlight = kAsync ? kStages : 1;
    JC_UNROLL_BY(1)
    for (int i = 0; i < kInFlight; ++i) start_loading(i * kStageSize, k_extent > i * kTileK);
    finish_loading<kInFlight - 1>(0);
    if constexpr (!kAsync) start_loading(kStageSize, k_extent > kTileK);
    sync_block();  // The first stage is whole.
  }

  // Past the end of K a stage keeps stale values. Its first fragments are read, but not multiplied.
  JC_DEVICE void start_loading(int stage, bool needed) {
    if (needed) {
      a_.start(shared_ + stage);
      b_.start(shared_ + stage + kSizeA);
    }
    if constexpr (kAsync) cp_async_commit();
  }

  // Completes this thread's part of `stage`, leaving kPending later ones in flight.
  template <int kPending>
  JC_DEVICE void finish_loading(int stage) {
    a_.finish(shared_ + stage);
    b_.finish(shared_ + stage + kSizeA);
    if constexpr (kAsync) cp_async_wait<kPending>();
  }

  JC_DEVICE void load_fragments(int stage, int step) {
    if constexpr (WarpOp::kSteps > 0) warp_.load(shared_ + stage, shared_ + stage + kSizeA, step);
  }

  JC_DEVICE void multiply_fragments(int step, typename WarpOp::Result& accum) const {
    if constexpr (WarpOp::kSteps > 0) warp_.multiply(step, accum);
  }

  LoaderA a_;
  LoaderB b_;
  WarpOp warp_;
  float* shared_;
};

}  // namespace jc
