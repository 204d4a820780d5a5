// A block sums the prefixes of an array of words in shared memory.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/thread.h"

namespace jc {

JC_DEVICE unsigned load_word(const float* word) {
  return reinterpreted<unsigned>(load_shared<1>(word));
}

JC_DEVICE void store_word(float* word, unsigned value) {
  store_shared(word, reinterpreted<Vector<float, 1>>(value));
}

// Returns the array that holds the inclusive prefix sums, which saturate at `limit`. The other
// array is then `spare`. All kThreads threads call it together.
template <int kThreads>
JC_DEVICE float* prefix_sum(float* values, float*& spare, int count, unsigned limit) {
  for (int distance = 1; distance < count; distance *= 2) {
    sync_block();  // The values are whole, and nothing reads the spare array any more.
    for (int i = thread_index(); i < count; i += kThreads) {
      const unsigned earlier = i < distance ? 0 : load_word(values + i - distance);
      store_word(spare + i, min_of(load_word(values + i) + earlier, limit));
    }
    float* sums = spare;
    spare = values;
    values = sums;
  }
  sync_block();  // The sums are whole.
  return values;
}

// Returns the sum of the values before value i, given their inclusive prefix sums.
JC_DEVICE unsigned sum_before(const float* sums, int i) {
  return i == 0 ? 0 : load_word(sums + i - 1);
}

}  // namespace jc
