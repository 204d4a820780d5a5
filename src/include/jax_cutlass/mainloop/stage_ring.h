// A ring buffer of stages connects the producer, which loads, to the consumers, which multiply.
#pragma once

#include "jax_cutlass/arch/barrier.h"
#include "jax_cutlass/arch/thread.h"

namespace jc {

// Holds one thread's pipeline state. Each stage has a full barrier and an empty barrier. The empty
// one waits for every consumer in the cluster, since a multicast load also fills the other blocks'
// stages.
template <int kStages, int kStageBytes, int kCluster>
class StageRing {
 public:
  static constexpr int kBytes = kStages * kStageBytes;
  static constexpr int kBarrierBytes = 2 * kStages * 8;

  JC_DEVICE StageRing(SharedAddress stages, SharedAddress barriers)
      : stages_(stages), barriers_(barriers) {}

  // One thread calls it. `producers` threads fill every stage, and `warps` in each block consume
  // it.
  JC_DEVICE void initialize(int producers, int warps) const {
    for (unsigned stage = 0; stage < kStages; ++stage) {
      mbarrier_init(full(stage), producers);
      mbarrier_init(empty(stage), warps * kCluster);
    }
  }

  JC_DEVICE unsigned stage() const { return stage_; }
  JC_DEVICE SharedAddress data() const { return stages_ + stage_ * kStageBytes; }
  JC_DEVICE SharedAddress end() const { return stages_ + kBytes; }

  JC_DEVICE void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      parity_ ^= 1U;
    }
  }

  JC_DEVICE void skip(unsigned stages) {
    parity_ ^= (stage_ + stages) / kStages % 2;
    stage_ = (stage_ + stages) % kStages;
  }

  JC_DEVICE void wait_until_empty() const { mbarrier_wait(empty(stage_), parity_ ^ 1U); }

  // Announces the stage's transaction bytes, and returns the barrier for the loads that fill it.
  JC_DEVICE SharedAddress expect_transaction(int bytes) const {
    mbarrier_arrive_expect_tx(full(stage_), bytes);
    return full(stage_);
  }

  JC_DEVICE void fill() const { mbarrier_arrive(full(stage_)); }
  JC_DEVICE void fill_after_copies() const { mbarrier_arrive_after_copies(full(stage_)); }

  JC_DEVICE void wait_until_full() const { mbarrier_wait(full(stage_), parity_); }

  // Every lane of a consuming warp calls it.
  JC_DEVICE void release(unsigned stage, unsigned lane) const {
    if constexpr (kCluster == 1) {
      if (lane == 0) mbarrier_arrive(empty(stage));
    } else {
      if (lane < kCluster) mbarrier_arrive_cluster(empty(stage), lane);
    }
  }

  // Releases so many stages without reading them, for a warp that has no rows.
  JC_DEVICE void pass(int stages, unsigned lane) {
    JC_UNROLL_BY(1)
    for (int i = 0; i < stages; ++i, advance()) {
      wait_until_full();
      sync_warp();  // No lane is still waiting for this phase.
      release(stage_, lane);
    }
  }

 private:
  JC_DEVICE SharedAddress full(unsigned stage) const { return barriers_ + 8 * stage; }
  JC_DEVICE SharedAddress empty(unsigned stage) const { return full(kStages + stage); }

  SharedAddress stages_;
  SharedAddress barriers_;
  unsigned stage_ = 0;
  unsigned parity_ = 0;
};

}  // namespace jc
