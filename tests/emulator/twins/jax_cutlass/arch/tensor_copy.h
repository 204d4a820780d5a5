// Host twin of arch/tensor_copy.h.
#pragma once

#include <cstring>

#include "emulator/hopper.h"
#include "jax_cutlass/arch/types.h"

namespace jc {

inline void prefetch_tensor_map(const TensorMap& /*map*/) {}

inline void publish_stores() {}

inline emulator::MappedTensor mapped_tensor(const TensorMap& map) {
  emulator::MappedTensor tensor{};
  std::memcpy(&tensor, map.opaque, sizeof(tensor));
  return tensor;
}

template <int kBlocks>
void copy_box(SharedAddress target, const TensorMap& map, const int (&at)[kTensorRank],
              SharedAddress barrier, emulator::Site site = emulator::Site::caller()) {
  emulator::copy_box(target, mapped_tensor(map), at, barrier, kBlocks, site);
}

inline void store_box(const TensorMap& map, const int (&at)[kTensorRank], SharedAddress source,
                      bool /*evict_first*/, emulator::Site site = emulator::Site::caller()) {
  emulator::store_box(mapped_tensor(map), at, source, site);
}

using emulator::commit_box_stores;

template <int kPending>
void wait_for_box_stores() {
  emulator::wait_for_box_stores(kPending);
}

}  // namespace jc
