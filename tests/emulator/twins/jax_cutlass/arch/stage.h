// Host twin of arch/stage.h.
#pragma once

#include "emulator/hopper.h"
#include "jax_cutlass/arch/warp_collectives.h"

namespace jc {

template <class T>
T load_from_stage(SharedAddress address, Site site = Site::caller()) {
  T value;
  if constexpr (JC_EMULATED_CAPABILITY == 90) {  // An mbarrier guards the stage.
    emulator::load_from_stage(&value, address, sizeof(T), site);
  } else {
    // A part of a word takes its bank as the whole word does.
    constexpr unsigned kBytes = max_of(sizeof(T), sizeof(float));
    char whole[kBytes];
    if (address % sizeof(T) != 0) emulator::stop("misaligned access to shared memory", site);
    emulator::load_shared(whole, shared_pointer(address), kBytes, site);
    memcpy(&value, whole + address % kBytes, sizeof(T));
  }
  return value;
}

template <bool kTransposed = false>
Vector<unsigned, 4> ldmatrix_from_stage(SharedAddress row, Site site = Site::caller()) {
  const auto* rows = emulator::words_of_warp({row}, site);
  const int lane = emulator::thread_index() % kWarpSize;
  Vector<unsigned, 4> words;
  for (int i = 0; i < 4; ++i) {
    const auto half = [&](int r) -> unsigned {
      return load_from_stage<Uint16>(rows[8 * i + r][0] + lane / 4 * 2, site);
    };
    words[i] = kTransposed
                   ? half(lane % 4 * 2) | half(lane % 4 * 2 + 1) << 16
                   : load_from_stage<unsigned>(rows[8 * i + lane / 4][0] + lane % 4 * 4, site);
  }
  return words;
}

}  // namespace jc
