// NVRTC has no standard library, so the few scalar and vector types that kernels need are here.
#pragma once

#ifdef __CUDACC__
#define JC_DEVICE __device__ __forceinline__
#define JC_RARE \
  __device__ __noinline__  // Such a function stays out of the way of its caller's code.
#define JC_CONSTEXPR __host__ __device__ constexpr
#define JC_PRAGMA(text) _Pragma(#text)
#else
#include <string.h>
#define JC_DEVICE inline
#define JC_RARE inline
#define JC_CONSTEXPR constexpr
#define JC_PRAGMA(text)
#endif

// Kernels use the instructions of this architecture. It differs from the compiler's target where
// one GPU stands in for another.
#ifndef JC_ARCH
#define JC_ARCH __CUDA_ARCH__
#endif

#define JC_UNROLL JC_PRAGMA(unroll)
#define JC_UNROLL_BY(count) JC_PRAGMA(unroll count)

// NVRTC has no offsetof, and __INTADDR__ is its compiler's way to make an address a constant.
#ifdef __CUDACC_RTC__
#define JC_OFFSETOF(Struct, path) __INTADDR__(&((Struct*)0)->path)
#else
#define JC_OFFSETOF(Struct, path) __builtin_offsetof(Struct, path)
#endif

// Asserts where a member lies in a struct that the host fills in, and its size, both in bytes.
// `path` may be nested, as in operands.b[0].matrices.stride.
#define JC_ASSERT_MEMBER(Struct, path, offset, size)                                 \
  static_assert(JC_OFFSETOF(Struct, path) == (offset) &&                             \
                    sizeof(decltype(static_cast<Struct*>(nullptr)->path)) == (size), \
                #Struct " has " #path " at another offset or with another size")

namespace jc {

using Offset = long long;  // An offset into global memory counts elements.
using Address = unsigned long long;

using Int8 = signed char;
using Int16 = short;
using Int32 = int;
using Int64 = long long;
using Uint8 = unsigned char;
using Uint16 = unsigned short;
using Uint32 = unsigned;
using Uint64 = unsigned long long;

// 16-bit floats are storage only: arithmetic on them is done in float32.
struct Float16 {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

// The format is e4m3fn, e5m2 or e8m0fnu.
template <int kExponentBits>
struct Float8 {
  unsigned char bits;
};

// These only name types, since 4-bit values exist only packed into words.
struct Int4 {};
struct Float4 {};  // The format is e2m1.
struct NormalFloat4 {};

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T real;
  T imag;
};

// An address in the shared state space counts bytes.
using SharedAddress = unsigned;

// This is a CUtensorMap. The handler has the driver encode it.
struct alignas(64) TensorMap {
  Uint64 opaque[16];
};
inline constexpr int kTensorRank = 5;

// One wgmma computes 64 rows, of which each of its four warps holds 16.
inline constexpr int kWgmmaM = 64;
inline constexpr int kWgmmaWarpM = 16;

inline constexpr float kLog2E = 1.44269504F;

inline constexpr int kWarpSize = 32;
inline constexpr int kVectorWidth = 4;  // The widest access is 16 bytes, or four floats.

// A vector's elements move to or from memory in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];

  JC_CONSTEXPR T& operator[](int index) { return values[index]; }
  JC_CONSTEXPR const T& operator[](int index) const { return values[index]; }
};

template <class T>
JC_CONSTEXPR T min_of(T a, T b) {
  return a < b ? a : b;
}

template <class T>
JC_CONSTEXPR T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
JC_DEVICE To reinterpreted(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// Returns whether a 16-byte access, or TMA, may start at `pointer`.
JC_DEVICE bool is_aligned(const void* pointer) {
  return reinterpret_cast<Address>(pointer) % (kVectorWidth * sizeof(float)) == 0;
}

// Shared memory is counted in floats, whatever it holds.
template <class T>
inline constexpr int kWordsOf = sizeof(T) / 4;

template <class A, class B>
inline constexpr bool kIsSame = false;
template <class A>
inline constexpr bool kIsSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Selection {
  using Type = A;
};
template <class A, class B>
struct Selection<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Select = typename Selection<kFirst, A, B>::Type;

}  // namespace jc
