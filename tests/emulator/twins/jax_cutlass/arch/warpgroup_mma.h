// Host twin of arch/warpgroup_mma.h. A warp's lanes meet wherever the instructions make them.
#pragma once

#include <cstring>

#include "emulator/hopper.h"
#include "jax_cutlass/arch/pairs.h"
#include "jax_cutlass/arch/stage.h"

namespace jc {

using emulator::Site;
using emulator::wgmma_commit;

template <class T>
float widened(const char* element) {
  T value;
  std::uint32_t bits = 0;
  std::memcpy(&bits, element, sizeof(T));
  if (kIsSame<T, float>) bits &= ~0x1fffU;  // wgmma truncates to tf32.
  std::memcpy(&value, &bits, sizeof(T));
  if constexpr (kIsSame<T, Int8>) {
    return value;
  } else if constexpr (sizeof(T) == 1) {
    return to_float(to_float16(Vector<T, 2>{{value}})[0]);
  } else {
    return to_float(value);
  }
}

template <class T, bool kTransposeA, bool kTransposeB, int kCount>
void wgmma_async(float (&accum)[kCount], Uint64 a, Uint64 b, bool accumulate,
                 Site site = Site::caller()) {
  static_assert(sizeof(T) == 2 || !(kTransposeA || kTransposeB));
  emulator::wgmma_async({accum,
                         2 * kCount,
                         {a, b},
                         {kTransposeA, kTransposeB},
                         accumulate,
                         sizeof(T),
                         widened<T>,
                         site,
                         kIsSame<T, Int8>,
                         {}});
}

template <class T, int kCount>
void wgmma_async(float (&accum)[kCount], const Vector<unsigned, 4>& a, Uint64 b, bool accumulate,
                 Site site = Site::caller()) {
  const auto* lanes = emulator::words_of_warp({a[0], a[1], a[2], a[3]}, site);
  const int first = emulator::thread_index() % kWarpSize / 4 * 4;
  emulator::Mma mma{accum,     2 * kCount, {0, b}, {},    accumulate,
                    sizeof(T), widened<T>, site,   false, {}};
  for (int row = 0; row < 2; ++row) {
    for (unsigned byte = 0; byte < 32; byte += sizeof(T)) {
      const unsigned& word = lanes[first + byte / 4 % 4][row + byte / 16 * 2];
      mma.held[row][byte / sizeof(T)] = widened<T>(reinterpret_cast<const char*>(&word) + byte % 4);
    }
  }
  emulator::wgmma_async(mma);
}

inline void fence_operand(unsigned& /*word*/) {}

inline void wgmma_fence(Site site = Site::caller()) { emulator::sync_warp(site); }

template <int kPending>
void wgmma_wait(Site site = Site::caller()) {
  emulator::wgmma_wait(kPending, site);
}

template <int kCount>
void fence_operands(float (& /*accum*/)[kCount]) {}

}  // namespace jc
