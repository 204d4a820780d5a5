// These wrap Hopper's mbarrier and cluster instructions, and setmaxnreg.
#pragma once

#include "jax_cutlass/arch/memory.h"

// Defines an entry point as JC_DEFINE_KERNEL does, for thread block clusters of Kernel::kCluster.
#define JC_DEFINE_CLUSTER_KERNEL(name, Kernel)                                                    \
  extern "C" __global__ void __cluster_dims__(Kernel::kCluster, 1, 1) __launch_bounds__(          \
      Kernel::kThreads, Kernel::kMinBlocks) name(const __grid_constant__ Kernel::Params params) { \
    Kernel::run(params);                                                                          \
  }

namespace jc {

// A phase completes after `arrivals` arrivals, once all the bytes that they announced have landed.
JC_DEVICE void mbarrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// All threads of the cluster call it after mbarrier_init, and before any barrier is used.
template <int kCluster>
JC_DEVICE void fence_mbarrier_init_and_sync() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (kCluster > 1) {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  } else {
    __syncthreads();
  }
}

// Waits until the latest phase of this parity is complete. A new barrier passes parity 1.
JC_DEVICE void mbarrier_wait(SharedAddress barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "  @!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

JC_DEVICE void mbarrier_arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once all the cp.async copies that this thread has started are done.
JC_DEVICE void mbarrier_arrive_after_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier that has the same address in block `rank` of the cluster.
JC_DEVICE void mbarrier_arrive_cluster(SharedAddress barrier, unsigned rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

JC_DEVICE void mbarrier_arrive_expect_tx(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// A whole warpgroup calls these, to move registers from the producer to the consumers.
template <int kCount>
JC_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
JC_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace jc
