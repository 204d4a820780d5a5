// The pipelined mainloop loads later tiles of A and B while the warps multiply the current one.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/thread.h"

namespace jc {

// Config gives the shared-memory tiles (TileA, TileB), their loaders (LoaderA, LoaderB), the warp
// operator (WarpOp) and kStages. Loaders that go through registers take exactly two stages.
//
// Config also gives kPieces. With more than one, the loaders copy a stage in so many pieces, each
// during another step of the warp operator. A burst of copies would hold up the loads of fragments,
// and with them the tensor cores.
//
// A warp operator with kSteps of zero multiplies a whole stage in one call, and loads nothing
// ahead.
template <class Config>
class PipelinedMainloop {
  using LoaderA = typename Config::LoaderA;
  using LoaderB = typename Config::LoaderB;
  using WarpOp = typename Config::WarpOp;

  static constexpr int kStages = Config::kStages;
  static constexpr int kPieces = Config::kPieces;
  static constexpr int kTileK = Config::TileA::kTileK;
  static constexpr bool kAsync = LoaderA::kAsync;
  static constexpr int kSizeA = Config::TileA::kSize;
  static constexpr int kStageSize = kSizeA + Config::TileB::kSize;
  static_assert(kAsync == LoaderB::kAsync && (kAsync ? kStages >= 2 : kStages == 2));
  static_assert(kPieces == 1 || (kAsync && kPieces <= WarpOp::kSteps));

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
    int previous = kSharedFloats - kStageSize;
    load_fragments(stage, 0);

    JC_UNROLL_BY(1)
    for (int left = k_extent; left > 0; left -= kTileK) {
      if constexpr (WarpOp::kSteps == 0)
        warp_.multiply(shared_ + stage, shared_ + stage + kSizeA, left, accum);
      JC_UNROLL
      for (int step = 0; step < WarpOp::kSteps - 1; ++step) {
        load_fragments(stage, step + 1);
        load_piece(previous, step + 1, left > (kStages - 1) * kTileK);
        multiply_fragments(step, accum);
      }
      const int next = stage == kSharedFloats - kStageSize ? 0 : stage + kStageSize;
      finish_loading<kStages - 2>(next);
      sync_block();  // The next stage is whole, and every warp has read this one.
      load_fragments(next, 0);
      load_piece(stage, 0, left > kStages * kTileK);
      multiply_fragments(WarpOp::kSteps - 1, accum);
      load_unaligned(stage, left > kStages * kTileK);
      previous = stage;
      stage = next;
      after_stage(k_extent - left + min_of(left, kTileK));
    }

    if constexpr (kAsync) cp_async_wait<0>();
    sync_block();  // Nothing reads or fills a stage any more, so the epilogue may reuse them.
  }

 private:
  JC_DEVICE void fill_pipeline(int k_extent) {
    constexpr int kInFlight = !kAsync ? 1 : kPieces > 1 ? kStages - 1 : kStages;
    JC_UNROLL_BY(1)
    for (int i = 0; i < kInFlight; ++i) {
      load_unaligned(i * kStageSize, k_extent > i * kTileK);
      JC_UNROLL
      for (int piece = 0; piece < kPieces; ++piece)
        load_piece(i * kStageSize, piece, k_extent > i * kTileK);
    }
    finish_loading<kInFlight - 1>(0);
    if constexpr (kInFlight < kStages) {
      load_unaligned(kInFlight * kStageSize, k_extent > kInFlight * kTileK);
      load_piece(kInFlight * kStageSize, 0, k_extent > kInFlight * kTileK);
    }
    sync_block();  // The first stage is whole.
  }

  // Past the end of K a stage keeps stale values. Its first fragments are read, but not multiplied.
  JC_DEVICE void load_piece(int stage, int piece, bool needed) {
    if (piece >= kPieces) return;
    if constexpr (kPieces > 1) {
      a_.start(shared_ + stage, piece, needed && is_aligned());
      b_.start(shared_ + stage + kSizeA, piece, needed && is_aligned());
    } else if (needed) {
      a_.start(shared_ + stage);
      b_.start(shared_ + stage + kSizeA);
    }
    if constexpr (kAsync) {
      if (piece == kPieces - 1) cp_async_commit();
    }
  }

  // XLA may pass a slice that starts anywhere in a buffer.
  JC_DEVICE bool is_aligned() const { return a_.is_aligned() && b_.is_aligned(); }

  // Pieces have no branch for such operands, so this fills their whole stage before its last piece.
  JC_DEVICE void load_unaligned(int stage, bool needed) const {
    if constexpr (kPieces > 1) {
      if (!needed || is_aligned()) return;
      a_.load_unaligned(shared_ + stage);
      b_.load_unaligned(shared_ + stage + kSizeA);
    }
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
