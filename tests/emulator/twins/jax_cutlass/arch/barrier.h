// Host twin of arch/barrier.h.
#pragma once

#include "emulator/hopper.h"
#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/thread.h"

// The fake driver looks the size up beside the entry point.
#define JC_DEFINE_CLUSTER_KERNEL(name, Kernel)                 \
  extern "C" const unsigned name##_cluster = Kernel::kCluster; \
  JC_DEFINE_KERNEL(name, Kernel)

namespace jc {

using emulator::mbarrier_init;
using emulator::Site;

template <int kCluster>
void fence_mbarrier_init_and_sync(Site site = Site::caller()) {
  kCluster > 1 ? emulator::sync_cluster(site) : emulator::sync_block(site);
}

inline void mbarrier_wait(SharedAddress barrier, unsigned parity, Site site = Site::caller()) {
  emulator::mbarrier_wait(barrier, parity, site);
}

inline void mbarrier_arrive(SharedAddress barrier, Site site = Site::caller()) {
  emulator::mbarrier_arrive(barrier, -1, 0, site);
}

inline void mbarrier_arrive_after_copies(SharedAddress barrier, Site site = Site::caller()) {
  emulator::mbarrier_arrive_after_copies(barrier, site);
}

inline void mbarrier_arrive_cluster(SharedAddress barrier, unsigned rank,
                                    Site site = Site::caller()) {
  emulator::mbarrier_arrive(barrier, static_cast<int>(rank), 0, site);
}

inline void mbarrier_arrive_expect_tx(SharedAddress barrier, int bytes,
                                      Site site = Site::caller()) {
  emulator::mbarrier_arrive(barrier, -1, bytes, site);
}

template <int kCount>
void setmaxnreg_dec() {}

template <int kCount>
void setmaxnreg_inc() {}

}  // namespace jc
