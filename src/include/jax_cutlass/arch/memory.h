// Kernels make their ordinary and cp.async accesses to global and shared memory through these.
#pragma once

#include "jax_cutlass/arch/types.h"

namespace jc {

#if JC_ARCH < 800
inline constexpr bool kHasCpAsync = false;
#else
inline constexpr bool kHasCpAsync = true;
#endif

// Returns the block's dynamic shared memory.
JC_DEVICE float* shared_memory() {
  extern __shared__ __align__(1024) float jc_shared[];
  return jc_shared;
}

JC_DEVICE SharedAddress shared_address(const float* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

JC_DEVICE float* shared_pointer(SharedAddress address) {
  return static_cast<float*>(__cvta_shared_to_generic(address));
}

template <int kCount, class T>
JC_DEVICE Vector<T, kCount> load_global(const T* source) {
  __builtin_assume(__isGlobal(source));
  return *reinterpret_cast<const Vector<T, kCount>*>(source);
}

template <int kCount, class T>
JC_DEVICE void store_global(T* target, const Vector<T, kCount>& value) {
  __builtin_assume(__isGlobal(target));
  *reinterpret_cast<Vector<T, kCount>*>(target) = value;
}

// Adds 1 to a counter in global memory, and returns its old value.
JC_DEVICE unsigned atomic_increment(unsigned* counter) { return atomicAdd(counter, 1U); }

// Prefetches the cache line at `address` into L2.
JC_DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <int kCount, class T>
JC_DEVICE Vector<T, kCount> load_shared(const T* source) {
  return *reinterpret_cast<const Vector<T, kCount>*>(source);
}

template <int kCount, class T = float>
JC_DEVICE void store_shared(float* target, const Vector<T, kCount>& value) {
  *reinterpret_cast<Vector<T, kCount>*>(target) = value;
}

// Starts a copy from global to shared memory. Unless `valid`, it writes zeros and reads nothing.
// Only a whole vector can bypass L1.
template <int kCount, bool kThroughL1 = false>
JC_DEVICE void cp_async(float* target, const float* source, bool valid) {
  static_assert(kCount == 1 || kCount == 2 || kCount == kVectorWidth);
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(target));
  const int skip = valid ? 0 : 1;
  if constexpr (kCount == kVectorWidth && !kThroughL1) {
    asm volatile(
        "{ .reg .pred skip; setp.ne.b32 skip, %2, 0;"
        "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(address),
        "l"(source), "r"(skip));
  } else {
    asm volatile(
        "{ .reg .pred skip; setp.ne.b32 skip, %2, 0;"
        "  cp.async.ca.shared.global.L2::128B [%0], [%1], %3, skip; }" ::"r"(address),
        "l"(source), "r"(skip), "n"(kCount * 4));
  }
}

// If `wanted`, it starts to copy a vector. The condition is a predicate and not a branch, so that
// several copies overlap.
template <bool kThroughL1>
JC_DEVICE void cp_async_if(float* target, const void* source, bool wanted) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(target));
  if constexpr (kThroughL1) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
        "  @p cp.async.ca.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(address),
        "l"(source), "r"(wanted ? 1 : 0));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
        "  @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(address),
        "l"(source), "r"(wanted ? 1 : 0));
  }
}

// Does the same past L1. Unless `valid`, the copy writes zeros and reads nothing.
JC_DEVICE void cp_async_if(float* target, const void* source, bool wanted, bool valid) {
  asm volatile(
      "{ .reg .pred p, skip; setp.ne.b32 p, %2, 0; setp.eq.b32 skip, %3, 0;"
      "  @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(
          shared_address(target)),
      "l"(source), "r"(wanted ? 1 : 0), "r"(valid ? 1 : 0));
}

// If `wanted`, it stores a vector. In C++, the compiler sometimes takes that apart.
JC_DEVICE void store_global_if(void* target, const Vector<unsigned, 4>& words, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          target),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(wanted ? 1 : 0)
      : "memory");
}

// If `wanted`, it copies 16 or fewer bytes from shared to global memory, likewise.
template <int kBytes>
JC_DEVICE void copy_to_global(void* target, const void* source, bool wanted) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(source));
#define JC_COPY(registers, type, values)                                   \
  asm volatile("{ .reg .pred p; .reg " registers                           \
               "; setp.ne.b32 p, %2, 0;"                                   \
               "  @p ld.shared" type " " values                            \
               ", [%1];"                                                   \
               "  @p st.global" type " [%0], " values "; }" ::"l"(target), \
               "r"(address), "r"(wanted ? 1 : 0)                           \
               : "memory")
  if constexpr (kBytes == 16) {
    JC_COPY(".b32 a, b, c, d", ".v4.b32", "{a, b, c, d}");
  } else if constexpr (kBytes == 4) {
    JC_COPY(".b32 a", ".b32", "a");
  } else {
    static_assert(kBytes == 2);
    JC_COPY(".b16 a", ".b16", "a");
  }
#undef JC_COPY
}

// Commits the copies that this thread has started since its last commit, as one group.
JC_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;"); }

// Waits until at most the kPending newest of this thread's groups are unfinished.
template <int kPending>
JC_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jc
