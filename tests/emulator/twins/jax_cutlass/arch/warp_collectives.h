// Host twin of arch/warp_collectives.h.
#pragma once

#include "jax_cutlass/arch/memory.h"

namespace jc {

template <int kWidth = kWarpSize>
unsigned shfl_sync(unsigned word, int lane, Site site = Site::caller()) {
  const int first = emulator::thread_index() % kWarpSize / kWidth * kWidth;
  return emulator::words_of_warp({word}, site)[first + (lane & (kWidth - 1))][0];
}

inline bool any_sync(bool predicate, Site site = Site::caller()) {
  const auto* words = emulator::words_of_warp({predicate ? 1U : 0U}, site);
  for (int lane = 0; lane < kWarpSize; ++lane) predicate |= words[lane][0] != 0;
  return predicate;
}

inline unsigned max_sync(unsigned value, Site site = Site::caller()) {
  const auto* words = emulator::words_of_warp({value}, site);
  for (int lane = 0; lane < kWarpSize; ++lane) value = max_of(value, words[lane][0]);
  return value;
}

struct Peers {
  int lower;
  int all;
};

inline Peers match_sync(int value, Site site = Site::caller()) {
  const auto* words = emulator::words_of_warp({static_cast<unsigned>(value)}, site);
  Peers peers{};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if (lane == emulator::thread_index() % kWarpSize) peers.lower = peers.all;
    peers.all += words[lane][0] == static_cast<unsigned>(value) ? 1 : 0;
  }
  return peers;
}

// Calls visit(i, rows) for each matrix, where rows(r) is the address of its row r.
template <class Visit>
void for_each_matrix(const float* row, Site site, Visit visit) {
  if (!is_aligned(row)) emulator::stop("misaligned access to shared memory", site);
  const auto* rows = emulator::words_of_warp({static_cast<unsigned>(row - shared_memory())}, site);
  for (int i = 0; i < 4; ++i) visit(i, [&](int r) { return shared_memory() + rows[8 * i + r][0]; });
}

template <bool kTransposed = false>
Vector<unsigned, 4> ldmatrix(const float* row, Site site = Site::caller()) {
  const int lane = emulator::thread_index() % kWarpSize;
  // Racecheck counts a row as read by the lane that names it. Only Hopper's stmatrix matches that.
  if constexpr (JC_EMULATED_CAPABILITY != 90) load_shared<kVectorWidth>(row);
  Vector<unsigned, 4> words;
  for_each_matrix(row, site, [&](int i, auto rows) {
    const auto word = [&](int r, int column) {
      return reinterpreted<unsigned>(load_shared<1>(rows(r) + column, site));
    };
    const auto half = [&](int r) { return word(r, lane / 8) >> (lane / 4 % 2 * 16) & 0xffffU; };
    words[i] =
        kTransposed ? half(lane % 4 * 2) | half(lane % 4 * 2 + 1) << 16 : word(lane / 4, lane % 4);
  });
  return words;
}

inline void stmatrix(float* row, const Vector<unsigned, 4>& words, Site site = Site::caller()) {
  const int lane = emulator::thread_index() % kWarpSize;
  for_each_matrix(row, site, [&](int i, auto rows) {
    emulator::store_shared(rows(lane / 4) + lane % 4, &words[i], sizeof(float), site);
  });
}

}  // namespace jc
