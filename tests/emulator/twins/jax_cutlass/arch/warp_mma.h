// Host twin of arch/warp_mma.h.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/numeric.h"

namespace jc {

template <class T, class Accumulator>
void mma_sync(Accumulator (&accum)[4], const Vector<unsigned, 4>& a, const Vector<unsigned, 2>& b,
              Site site = Site::caller()) {
  const auto* lanes = emulator::words_of_warp({a[0], a[1], a[2], a[3], b[0], b[1]}, site);
  const int lane = emulator::thread_index() % kWarpSize;
  constexpr int kPerWord = 4 / sizeof(T);
  constexpr unsigned kBits = kPerWord == 1 ? ~0x1fffU : ~0U;  // The instruction truncates to TF32.
  for (int k = 0; k < 8 * kPerWord; ++k) {
    const auto value = [&](int outer, int word) {
      const unsigned bits = lanes[outer * 4 + k / kPerWord % 4][word] & kBits;
      const T element = reinterpreted<Vector<T, kPerWord>>(bits)[k % kPerWord];
      if constexpr (kIsSame<T, Int8>) {
        return Int64{element};
      } else {
        return to_float(element);
      }
    };
    const int half = k / kPerWord / 4;
    const decltype(value(0, 0)) rows[] = {value(lane / 4, half * 2), value(lane / 4, half * 2 + 1)},
                                columns[] = {value(lane % 4 * 2, 4 + half),
                                             value(lane % 4 * 2 + 1, 4 + half)};
    for (int i = 0; i < 4; ++i)
      accum[i] = static_cast<Accumulator>(accum[i] + rows[i / 2] * columns[i % 2]);
  }
}

inline void mma_sync(double (&accum)[4], const double (&a)[2], double b,
                     Site site = Site::caller()) {
  const double own[] = {a[0], a[1], b};
  emulator::LaneWords words;
  memcpy(words, own, sizeof(own));
  const auto* lanes = emulator::words_of_warp(words, site);
  const int lane = emulator::thread_index() % kWarpSize;
  for (int k = 0; k < 4; ++k) {
    const auto value = [&](int outer, int index) {
      double theirs[3];
      memcpy(theirs, lanes[outer * 4 + k], sizeof(theirs));
      return theirs[index];
    };
    for (int i = 0; i < 4; ++i)
      accum[i] = multiply_add(value(lane / 4, i / 2), value(lane % 4 * 2 + i % 2, 2), accum[i]);
  }
}

}  // namespace jc
