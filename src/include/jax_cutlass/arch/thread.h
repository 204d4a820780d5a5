// These give a thread's place in the launch, and synchronise a block or a warp.
#pragma once

#include "jax_cutlass/arch/types.h"

// Defines the entry point `name`, which runs Kernel::run on its one parameter.
#define JC_DEFINE_KERNEL(name, Kernel)                                               \
  extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks) \
      name(const __grid_constant__ Kernel::Params params) {                          \
    Kernel::run(params);                                                             \
  }

namespace jc {

JC_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
JC_DEVICE unsigned block_index_x() { return blockIdx.x; }
JC_DEVICE unsigned block_index_y() { return blockIdx.y; }

// Returns the warp's index through a shuffle, so that the compiler knows it to be warp-uniform.
JC_DEVICE int warp_index() { return __shfl_sync(~0U, thread_index() / kWarpSize, 0); }

JC_DEVICE void sync_block() { __syncthreads(); }
JC_DEVICE void sync_warp() { __syncwarp(); }

}  // namespace jc
