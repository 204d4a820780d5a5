// A ragged product's tiles take unequal times. With a fixed share of them, blocks would drift apart
// until they no longer share their operands in L2. So the producer claims each next item of work
// from a counter in global memory, and tells the other warps through this queue.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/arch/warpgroup_mma.h"
#include "jax_cutlass/mainloop/stage_ring.h"

namespace jc {

// Holds one thread's place in the queue.
class ItemQueue {
  static constexpr int kSlots = 4;
  using Ring = StageRing<kSlots, sizeof(unsigned), 1>;

 public:
  static constexpr int kFloats = (Ring::kBytes + Ring::kBarrierBytes) / 4;

  JC_DEVICE explicit ItemQueue(float* shared)
      : slots_(shared), ring_(shared_address(shared), shared_address(shared) + Ring::kBytes) {}

  // One thread calls it. So many warps take each item.
  JC_DEVICE void initialize(int warps) const { ring_.initialize(1, warps); }

  // One thread calls it, and then either `take` or `skip`.
  JC_DEVICE void put(unsigned item) const {
    ring_.wait_until_empty();
    store_shared(slots_ + ring_.stage(), reinterpreted<Vector<float, 1>>(item));
    ring_.fill();
  }

  JC_DEVICE void skip() { ring_.advance(); }

  // Every lane of a warp calls it.
  JC_DEVICE unsigned take() {
    ring_.wait_until_full();
    // Only the lane that frees the slot reads it. The shuffle ends every lane's wait, and tells the
    // compiler that the item is uniform.
    const int lane = thread_index() % kWarpSize;
    const unsigned item = shfl_sync(lane == 0 ? load_from_stage<unsigned>(ring_.data()) : 0, 0);
    ring_.release(ring_.stage(), lane);
    ring_.advance();
    return item;
  }

 private:
  float* slots_;
  Ring ring_;
};

}  // namespace jc
