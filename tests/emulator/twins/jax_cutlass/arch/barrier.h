// Host twin of arch/barrier.h.
#pragma once

#include "emulator/hopper.h"
#include "jax_cutlass/arch/thread.h"

// The fake driver looks the size up beside the entry point.
#define JC_DEFINE_CLUSTER_KERNEL(name, Kernel)                 \
  extern "C" const unsigned name##_cluster = Kernel::kCluster; \
  JC_DEFINE_KERNEL(name, Kernel)

namespace jc {

using emulator::init_barrier;
using emulator::Site;

inline SharedAddress shared_address(const float* pointer) {
  return static_cast<SharedAddress>((pointer - emulator::shared_memory()) * sizeof(float));
}

template <int kCluster>
void publish_barriers(Site site = Site::caller()) {
  kCluster > 1 ? emulator::sync_cluster(site) : emulator::sync_block(site);
}

inline void wait_for_phase(SharedAddress barrier, unsigned parity, Site site = Site::caller()) {
  emulator::wait_for_phase(barrier, parity, site);
}

inline void arrive(SharedAddress barrier, Site site = Site::caller()) {
  emulator::arrive(barrier, -1, 0, site);
}

inline void arrive_in_block(SharedAddress barrier, unsigned rank, Site site = Site::caller()) {
  emulator::arrive(barrier, static_cast<int>(rank), 0, site);
}

inline void arrive_and_expect(SharedAddress barrier, int bytes, Site site = Site::caller()) {
  emulator::arrive(barrier, -1, bytes, site);
}

template <int kCount>
void shrink_registers() {}

template <int kCount>
void grow_registers() {}

}  // namespace jc
