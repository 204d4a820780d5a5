// Host twin of arch/warp_exchange.h.
#pragma once

#include "jax_cutlass/arch/memory.h"

namespace jc {

inline unsigned word_of_lane(unsigned word, int lane, Site site = Site::caller()) {
  return emulator::words_of_warp(word, site)[lane];
}

// Where this lane's word of each matrix is.
inline Vector<float*, 4> matrix_words(const float* row, Site site) {
  const unsigned* rows = emulator::words_of_warp(row - shared_memory(), site);
  const int lane = emulator::thread_index() % kWarpSize;
  Vector<float*, 4> words;
  for (int i = 0; i < 4; ++i) words[i] = shared_memory() + rows[8 * i + lane / 4] + lane % 4;
  return words;
}

inline Vector<unsigned, 4> load_matrices(const float* row, Site site = Site::caller()) {
  const Vector<float*, 4> places = matrix_words(row, site);
  Vector<unsigned, 4> words;
  for (int i = 0; i < 4; ++i) emulator::load_shared(&words[i], places[i], sizeof(float), site);
  return words;
}

inline void store_matrices(float* row, const Vector<unsigned, 4>& words,
                           Site site = Site::caller()) {
  const Vector<float*, 4> places = matrix_words(row, site);
  for (int i = 0; i < 4; ++i) emulator::store_shared(places[i], &words[i], sizeof(float), site);
}

}  // namespace jc
