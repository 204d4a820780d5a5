// The operations of a fused function give XLA's results in the cases that C++ leaves open.
//
// A 16-bit float is held as a float, and rounded to its own precision after each operation.
#pragma once

#include "jax_cutlass/arch/math.h"
#include "jax_cutlass/arch/numeric.h"

namespace jc::op {

template <class T>
inline constexpr bool kIsNarrow = kIsSame<T, Float16> || kIsSame<T, BFloat16>;
template <class T>
inline constexpr bool kIsFloat = kIsSame<T, float> || kIsSame<T, double>;
template <class T>
inline constexpr bool kIsSigned = static_cast<T>(-1) < T{};
template <class T>
inline constexpr int kBits = 8 * sizeof(T);

template <class T>
JC_DEVICE auto widen(T stored) {
  if constexpr (kIsNarrow<T>) {
    return to_float(stored);
  } else {
    return stored;
  }
}

// Both formats fit into a float16. e5m2 is its upper byte, and e4m3fn has a smaller bias.
template <int kExponentBits>
JC_DEVICE float widen(Float8<kExponentBits> stored) {
  if constexpr (kExponentBits == 5) {
    return to_float(Float16{static_cast<Uint16>(stored.bits << 8)});
  } else {
    const unsigned magnitude = stored.bits & 0x7fU;
    const unsigned half = magnitude == 0x7fU ? 0x7e00U : magnitude << 7;  // NaN stays NaN.
    return 256.0F * to_float(Float16{static_cast<Uint16>((stored.bits & 0x80U) << 8 | half)});
  }
}

template <class T, class Held>
JC_DEVICE T narrow(Held value) {
  if constexpr (kIsNarrow<T>) {
    return from_float<T>(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

// Gives an operation's result its type. Integers wrap around.
template <class T, class Held>
JC_DEVICE auto rounded(Held value) {
  return widen(narrow<T>(value));
}

// A float becomes an integer by truncation. It saturates, and NaN becomes zero.
template <class T, class From>
JC_DEVICE auto convert(From x) {
  if constexpr (kIsFloat<From> && !kIsFloat<T> && !kIsNarrow<T> && !kIsSame<T, bool>) {
    constexpr auto kMost = static_cast<T>(~Uint64{} >> (64 - kBits<T> + (kIsSigned<T> ? 1 : 0)));
    constexpr auto kLeast = static_cast<T>(~kMost);
    if (::isnan(x)) return T{};
    if (x >= static_cast<From>(kMost)) return kMost;
    return x <= static_cast<From>(kLeast) ? kLeast : static_cast<T>(x);
  } else {
    return rounded<T>(x);
  }
}

template <class T, class From>
JC_DEVICE T bitcast(From x) {
  return reinterpreted<T>(x);
}

// Returns the same value in a type whose arithmetic is defined even if it overflows.
template <class T>
JC_DEVICE auto wrapping(T x) {
  if constexpr (kIsFloat<T>) {
    return x;
  } else if constexpr (kBits<T> == 64) {
    return static_cast<Uint64>(x);
  } else {
    return static_cast<Uint32>(x);
  }
}

#define JC_UNARY(name, expression) \
  template <class T>               \
  JC_DEVICE auto name(T x) {       \
    return expression;             \
  }
#define JC_BINARY(name, expression) \
  template <class T>                \
  JC_DEVICE auto name(T x, T y) {   \
    return expression;              \
  }

JC_BINARY(add, wrapping(x) + wrapping(y))
JC_BINARY(sub, wrapping(x) - wrapping(y))
JC_BINARY(mul, wrapping(x) * wrapping(y))
JC_UNARY(neg, negated(wrapping(x)))
JC_UNARY(sign, x > T{} ? T{1} : (x <= T{} && x != T{} ? static_cast<T>(-1) : x))

JC_BINARY(eq, x == y)
JC_BINARY(ne, x != y)
JC_BINARY(lt, x < y)
JC_BINARY(le, x <= y)
JC_BINARY(gt, x > y)
JC_BINARY(ge, x >= y)
JC_UNARY(is_finite, x - x == T{})

JC_BINARY(bit_and, wrapping(x) & wrapping(y))
JC_BINARY(bit_or, wrapping(x) | wrapping(y))
JC_BINARY(bit_xor, wrapping(x) ^ wrapping(y))
JC_UNARY(bit_not, (kIsSame<T, bool> ? wrapping(x) ^ 1U : ~wrapping(x)))

JC_UNARY(floor, ::floor(x))
JC_UNARY(ceil, ::ceil(x))
JC_UNARY(round_away, ::round(x))
JC_UNARY(round_even, ::rint(x))

JC_UNARY(acos, ::acos(x))
JC_UNARY(acosh, ::acosh(x))
JC_UNARY(asin, ::asin(x))
JC_UNARY(asinh, ::asinh(x))
JC_UNARY(atan, ::atan(x))
JC_BINARY(atan2, ::atan2(x, y))
JC_UNARY(atanh, ::atanh(x))
JC_UNARY(cbrt, ::cbrt(x))
JC_UNARY(cos, ::cos(x))
JC_UNARY(cosh, ::cosh(x))
JC_UNARY(erf, ::erf(x))
JC_UNARY(erf_inv, inverse_erf(x))
JC_UNARY(erfc, ::erfc(x))
JC_UNARY(exp, ::exp(x))
JC_UNARY(exp2, ::exp2(x))
JC_UNARY(expm1, ::expm1(x))
JC_UNARY(log, ::log(x))
JC_UNARY(log1p, ::log1p(x))
JC_UNARY(log2, ::log2(x))
JC_UNARY(logistic, near_reciprocal(1 + ::exp(-x)))
JC_BINARY(pow, ::pow(x, y))
JC_UNARY(rsqrt, inverse_sqrt(x))
JC_UNARY(sin, ::sin(x))
JC_UNARY(sinh, ::sinh(x))
JC_UNARY(sqrt, ::sqrt(x))
JC_UNARY(tan, ::tan(x))
JC_UNARY(tanh, ::tanh(x))

#undef JC_UNARY
#undef JC_BINARY

// The relaxed functions are within 2^-14 of the true value, or give zero where that is subnormal.
JC_DEVICE float relaxed_exp(float x) { return quick_exp2(kLog2E * x); }

// This one errs by about 2^-11, so it stands in only for a bfloat16 function.
JC_DEVICE float relaxed_tanh(float x) { return quick_tanh(x); }

JC_DEVICE float relaxed_logistic(float x) {
  return quick_reciprocal(1.0F + quick_exp2(-kLog2E * x));
}

JC_DEVICE float relaxed_one_plus_tanh(float x) {
  return quick_reciprocal(::fma(quick_exp2(-2 * kLog2E * x), 0.5F, 0.5F));
}

// The polynomial is the minimax fit to exp(x^2) erfc(x) up to x = 10, and off by 6e-6 at most.
JC_DEVICE float relaxed_erfc(float x) {
  constexpr float kCoefficients[] = {0.350654422F, 0.0407290451F, 0.263587412F, 0.242569271F,
                                     0.248561045F};
  const float t = quick_reciprocal(::fma(::fabs(x), 0.44F, 1.0F));
  float scaled = -0.146106362F;
  JC_UNROLL
  for (const float coefficient : kCoefficients) scaled = ::fma(scaled, t, coefficient);
  const float tail = scaled * t * quick_exp2(-kLog2E * x * x);
  return x < 0 ? 2 - tail : tail;
}

template <class T>
JC_DEVICE T select(bool which, T if_false, T if_true) {
  return which ? if_true : if_false;
}

template <class T>
JC_DEVICE auto multiply_add(T x, T y, T z) {
  if constexpr (kIsFloat<T>) {
    return ::fma(x, y, z);
  } else {
    return wrapping(x) * wrapping(y) + wrapping(z);
  }
}

template <class T>
JC_DEVICE auto abs(T x) {
  if constexpr (kIsFloat<T>) {
    return ::fabs(x);
  } else {
    return x > T{} ? wrapping(x) : neg(x);
  }
}

template <class T>
JC_DEVICE T max(T x, T y) {
  if constexpr (kIsFloat<T>) {
    return maximum(x, y);
  } else {
    return max_of(x, y);
  }
}

template <class T>
JC_DEVICE T min(T x, T y) {
  if constexpr (kIsFloat<T>) {
    return minimum(x, y);
  } else {
    return min_of(x, y);
  }
}

// An integer divided by zero has all bits set, and the least one divided by -1 is itself.
template <class T>
JC_DEVICE T div(T x, T y) {
  if constexpr (!kIsFloat<T>) {
    if (y == 0) return static_cast<T>(-1);
    if (kIsSigned<T> && y == static_cast<T>(-1)) return static_cast<T>(neg(x));
  }
  return static_cast<T>(x / y);
}

template <class T>
JC_DEVICE T rem(T x, T y) {
  if constexpr (kIsFloat<T>) {
    return ::fmod(x, y);
  } else {
    return static_cast<T>(wrapping(x) - mul(div(x, y), y));
  }
}

// A shift by the width or more, or by a negative amount, moves all bits out.
template <class T>
JC_DEVICE auto shift_left(T x, T amount) {
  return wrapping(amount) < kBits<T> ? wrapping(x) << amount : 0;
}

template <class T>
JC_DEVICE auto shift_right_logical(T x, T amount) {
  constexpr int kSpare = kBits<decltype(wrapping(x))> - kBits<T>;
  return wrapping(amount) < kBits<T> ? wrapping(x) << kSpare >> kSpare >> amount : 0;
}

template <class T>
JC_DEVICE auto shift_right_arithmetic(T x, T amount) {
  const bool negative = (wrapping(x) >> (kBits<T> - 1) & 1U) != 0;
  const auto shifted = shift_right_logical(static_cast<T>(negative ? ~x : x), amount);
  return negative ? ~shifted : shifted;
}

}  // namespace jc::op
