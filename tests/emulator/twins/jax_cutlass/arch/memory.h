// Host twin of arch/memory.h.
#pragma once

#include <string.h>

#include "emulator/machine.h"
#include "jax_cutlass/arch/types.h"

namespace jc {

using emulator::cp_async_commit;
using emulator::shared_memory;
using emulator::Site;

inline constexpr bool kHasCpAsync = JC_EMULATED_CAPABILITY >= 80;

inline SharedAddress shared_address(const float* pointer) {
  return static_cast<SharedAddress>((pointer - emulator::shared_memory()) * sizeof(float));
}

inline float* shared_pointer(SharedAddress address) { return shared_memory() + address / 4; }

template <int kCount, class T>
Vector<T, kCount> load_global(const T* source, Site site = Site::caller()) {
  Vector<T, kCount> value;
  emulator::load_global(&value, source, sizeof(value), site);
  return value;
}

template <int kCount, class T>
void store_global(T* target, const Vector<T, kCount>& value, Site site = Site::caller()) {
  emulator::store_global(target, &value, sizeof(value), site);
}

inline unsigned atomic_increment(unsigned* counter, Site site = Site::caller()) {
  const unsigned old = load_global<1>(counter, site)[0];
  *counter = old + 1;
  return old;
}

inline void prefetch_l2(const void* address, Site site = Site::caller()) {
  emulator::prefetch(address, site);
}

template <int kCount, class T>
Vector<T, kCount> load_shared(const T* source, Site site = Site::caller()) {
  Vector<T, kCount> value;
  emulator::load_shared(&value, source, sizeof(value), site);
  return value;
}

template <int kCount, class T = float>
void store_shared(float* target, const Vector<T, kCount>& value, Site site = Site::caller()) {
  emulator::store_shared(target, &value, sizeof(value), site);
}

template <int kCount, bool kThroughL1 = false>
void cp_async(float* target, const float* source, bool valid, Site site = Site::caller()) {
  static_assert(kHasCpAsync || kCount == 0);
  emulator::cp_async(target, source, kCount * sizeof(float), valid, site);
}

template <bool kThroughL1>
void cp_async_if(float* target, const void* source, bool wanted, Site site = Site::caller()) {
  if (wanted) emulator::cp_async(target, source, 16, true, site);
}

inline void cp_async_if(float* target, const void* source, bool wanted, bool valid,
                        Site site = Site::caller()) {
  if (wanted) emulator::cp_async(target, source, 16, valid, site);
}

inline void store_global_if(void* target, const Vector<unsigned, 4>& words, bool wanted,
                            Site site = Site::caller()) {
  if (wanted) store_global(static_cast<unsigned*>(target), words, site);
}

template <int kBytes>
void copy_to_global(void* target, const void* source, bool wanted, Site site = Site::caller()) {
  if (wanted)
    store_global(static_cast<char*>(target),
                 load_shared<kBytes>(static_cast<const char*>(source), site), site);
}

template <int kPending>
void cp_async_wait() {
  emulator::cp_async_wait(kPending);
}

}  // namespace jc
