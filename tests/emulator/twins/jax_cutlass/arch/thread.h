// Host twin of arch/thread.h.
#pragma once

#include "emulator/machine.h"
#include "jax_cutlass/arch/types.h"

#define JC_DEFINE_KERNEL(name, Kernel)                        \
  extern "C" void name(const void* params) {                  \
    Kernel::run(*static_cast<const Kernel::Params*>(params)); \
  }

namespace jc {

inline int thread_index() { return emulator::thread_index(); }
inline int warp_index() { return thread_index() / kWarpSize; }
inline unsigned block_index_x() { return emulator::block_index(0); }
inline unsigned block_index_y() { return emulator::block_index(1); }

inline void sync_block(emulator::Site site = emulator::Site::caller()) {
  emulator::sync_block(site);
}

inline void sync_warp(emulator::Site site = emulator::Site::caller()) { emulator::sync_warp(site); }

}  // namespace jc
