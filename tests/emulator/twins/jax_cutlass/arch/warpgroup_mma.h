// Host twin of arch/warpgroup_mma.h. A warp's lanes meet wherever the instructions make them.
#pragma once

#include <cstring>

#include "emulator/hopper.h"
#include "jax_cutlass/arch/numeric.h"

namespace jc {

using emulator::commit_mma_group;
using emulator::Site;

template <class T, bool kTransposeA, bool kTransposeB, int kCount>
void start_mma(float (&sums)[kCount], Uint64 a, Uint64 b, bool accumulate,
               Site site = Site::caller()) {
  const auto widen = [](const char* element) {
    T value;
    std::uint32_t bits = 0;
    std::memcpy(&bits, element, sizeof(T));
    if (kIsSame<T, float>) bits &= ~0x1fffU;  // wgmma truncates to tf32.
    std::memcpy(&value, &bits, sizeof(T));
    return to_float(value);
  };
  emulator::start_mma(
      {sums, 2 * kCount, {a, b}, {kTransposeA, kTransposeB}, accumulate, sizeof(T), widen, site});
}

inline void open_mma_group(Site site = Site::caller()) { emulator::sync_warp(site); }

template <int kPending>
void wait_for_mma(Site site = Site::caller()) {
  emulator::wait_for_mma(kPending, site);
}

template <int kCount>
void pin_sums(float (& /*sums*/)[kCount]) {}

}  // namespace jc
