// Host twin of arch/numeric.h.
#pragma once

#include "emulator/hopper.h"
#include "jax_cutlass/arch/types.h"

namespace jc {

using emulator::round_to_tf32;

inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }

inline unsigned multiply_high(unsigned a, unsigned b) {
  return static_cast<unsigned>((static_cast<Address>(a) * b) >> 32);
}

inline float to_float(float value) { return value; }

inline float to_float(Float16 value) {
  const int exponent = (value.bits >> 10) & 31;
  const int fraction = value.bits & 1023;
  float magnitude = fraction == 0 ? __builtin_inff() : __builtin_nanf("");
  if (exponent < 31) {
    const int significand = exponent == 0 ? fraction : fraction + 1024;
    const auto last_place = __builtin_bit_cast(float, (max_of(exponent, 1) - 25 + 127) << 23);
    magnitude = static_cast<float>(significand) * last_place;
  }
  return (value.bits >> 15) != 0 ? -magnitude : magnitude;
}

inline float to_float(BFloat16 value) {
  return __builtin_bit_cast(float, static_cast<unsigned>(value.bits) << 16);
}

template <class T>
T from_float(float value) {
  const auto bits = __builtin_bit_cast(unsigned, value);
  if constexpr (kIsSame<T, float>) {
    return value;
  } else if (__builtin_isnan(value)) {
    return {0x7fff};
  } else if constexpr (kIsSame<T, BFloat16>) {
    return {static_cast<unsigned short>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16)};
  } else {
    // Counts the magnitude in units of its last place. A carry runs on into the exponent.
    const float magnitude = min_of(__builtin_fabsf(value), 65536.0F);
    const int exponent = max_of(__builtin_ilogbf(magnitude), -14);
    const auto units =
        static_cast<int>(__builtin_rintf(__builtin_ldexpf(magnitude, 10 - exponent)));
    return {static_cast<unsigned short>((bits >> 31 << 15) | (((exponent + 14) << 10) + units))};
  }
}

template <class T>
Vector<T, 2> from_floats(float first, float second) {
  return {{from_float<T>(first), from_float<T>(second)}};
}

}  // namespace jc
