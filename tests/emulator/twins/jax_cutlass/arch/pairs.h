// Host twin of arch/pairs.h.
#pragma once

#include "jax_cutlass/arch/numeric.h"

namespace jc {

inline unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flip) {
  return (word & mask) ^ flip;
}

template <class T, class Operation>
unsigned on_pairs(unsigned a, unsigned b, Operation operation) {
  Vector<T, 2> results;
  for (int i = 0; i < 2; ++i) {
    const auto half = [i](unsigned word) { return to_float(reinterpreted<Vector<T, 2>>(word)[i]); };
    results[i] = from_float<T>(operation(half(a), half(b)));
  }
  return reinterpreted<unsigned>(results);
}

template <class T>
unsigned subtract_pairs(unsigned a, unsigned b) {
  return on_pairs<T>(a, b, [](float x, float y) { return x - y; });
}

template <class T>
unsigned multiply_pairs(unsigned a, unsigned b) {
  return on_pairs<T>(a, b, [](float x, float y) { return x * y; });
}

// Rounding to float32 first changes nothing as long as the sum is exact there.
inline unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  Vector<BFloat16, 2> results;
  for (int i = 0; i < 2; ++i) {
    const auto half = [i](unsigned word) {
      return to_float(reinterpreted<Vector<BFloat16, 2>>(word)[i]);
    };
    results[i] = from_float<BFloat16>(multiply_add(half(a), half(b), half(c)));
  }
  return reinterpreted<unsigned>(results);
}

template <int kExponentBits>
Vector<Float16, 2> to_float16(const Vector<Float8<kExponentBits>, 2>& codes) {
  Vector<Float16, 2> results;
  for (int i = 0; i < 2; ++i) {
    const unsigned magnitude = codes[i].bits & 0x7fU;
    const float e4m3 = 256.0F * to_float(Float16{static_cast<Uint16>(magnitude << 7)});
    const unsigned narrow = magnitude == 0x7fU ? 0x7fffU : from_float<Float16>(e4m3).bits;
    results[i].bits = (codes[i].bits & 0x80U) << 8 | (kExponentBits == 5 ? magnitude << 8 : narrow);
  }
  return results;
}

}  // namespace jc
