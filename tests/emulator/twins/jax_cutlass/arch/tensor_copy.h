// Host twin of arch/tensor_copy.h.
#pragma once

#include <cstring>

#include "emulator/hopper.h"
#include "jax_cutlass/arch/types.h"

namespace jc {

inline void prefetch_tensor_map(const TensorMap& /*map*/) {}

inline void publish_stores() {}

template <int kBlocks>
void copy_box(SharedAddress target, const TensorMap& map, const int (&at)[kTensorRank],
              SharedAddress barrier, emulator::Site site = emulator::Site::caller()) {
  emulator::MappedTensor tensor{};
  std::memcpy(&tensor, map.opaque, sizeof(tensor));
  emulator::copy_box(target, tensor, at, barrier, kBlocks, site);
}

}  // namespace jc
