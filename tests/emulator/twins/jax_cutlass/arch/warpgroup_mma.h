// Host twin of arch/warpgroup_mma.h. A warp's lanes meet wherever the instructions make them.
#pragma once

#include <cstring>

#include "emulator/hopper.h"
#include "jax_cutlass/arch/numeric.h"

namespace jc {

using emulator::commit_mma_group;
using emulator::Site;

template <class T>
float widened(const char* element) {
  T value;
  std::uint32_t bits = 0;
  std::memcpy(&bits, element, sizeof(T));
  if (kIsSame<T, float>) bits &= ~0x1fffU;  // wgmma truncates to tf32.
  std::memcpy(&value, &bits, sizeof(T));
  return to_float(value);
}

template <class T, bool kTransposeA, bool kTransposeB, int kCount>
void start_mma(float (&sums)[kCount], Uint64 a, Uint64 b, bool accumulate,
               Site site = Site::caller()) {
  emulator::start_mma({sums,
                       2 * kCount,
                       {a, b},
                       {kTransposeA, kTransposeB},
                       accumulate,
                       sizeof(T),
                       widened<T>,
                       site,
                       {}});
}

template <int kCount>
void start_mma(float (&sums)[kCount], const Vector<unsigned, 4>& a, Uint64 b, bool accumulate,
               Site site = Site::caller()) {
  const auto* lanes = emulator::words_of_warp({a[0], a[1], a[2], a[3]}, site);
  const int first = emulator::thread_index() % kWarpSize / 4 * 4;
  emulator::Mma mma{sums,          2 * kCount,     {0, b}, {}, accumulate,
                    sizeof(float), widened<float>, site,   {}};
  for (int i = 0; i < 16; ++i) {
    const unsigned& word = lanes[first + i % 4][i / 8 + i % 8 / 4 * 2];
    mma.held[i / 8][i % 8] = widened<float>(reinterpret_cast<const char*>(&word));
  }
  emulator::start_mma(mma);
}

inline unsigned load_from_stage(SharedAddress address, Site site = Site::caller()) {
  return emulator::load_from_stage(address, site);
}

inline void pin_word(unsigned& /*word*/) {}

inline void open_mma_group(Site site = Site::caller()) { emulator::sync_warp(site); }

template <int kPending>
void wait_for_mma(Site site = Site::caller()) {
  emulator::wait_for_mma(kPending, site);
}

template <int kCount>
void pin_sums(float (& /*sums*/)[kCount]) {}

}  // namespace jc
