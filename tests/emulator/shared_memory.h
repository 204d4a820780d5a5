// A block's shared memory. It starts out as NaN, and reports any two accesses that could race.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "emulator/fault.h"

namespace jc::emulator {

class SharedMemory {
 public:
  explicit SharedMemory(std::size_t bytes)
      : values_(bytes / sizeof(float), nan()), words_(values_.size()) {}

  float* data() { return values_.data(); }

  // Accesses in different epochs are ordered, and so are one warp's in different epochs of its own.
  void pass_barrier() { ++epoch_; }
  void pass_warp_barrier(int warp) { ++warp_epochs_.at(warp); }

  // The index of the access's first word.
  std::size_t locate(const void* address, std::size_t bytes, Site site) const {
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) -
                                  reinterpret_cast<std::uintptr_t>(values_.data());
    const std::size_t size = values_.size() * sizeof(float);
    if (offset >= size || offset + bytes > size)
      fault("access to shared memory out of bounds", site);
    if (offset % bytes != 0) fault("misaligned access to shared memory", site);
    return offset / sizeof(float);
  }

  void note_load(std::size_t first, std::size_t bytes, int thread, Site site) {
    for (std::size_t i = first; (i - first) * sizeof(float) < bytes; ++i) {
      Word& word = words_[i];
      if (word.in_flight) fault("race: load from shared memory that a copy is filling", site);
      if (races(word.store, thread)) fault("race: load after another thread's store", site);
      const bool shared = races(word.load, thread);
      const bool one_warp = !shared || word.load.thread / 32 == thread / 32;
      word.load = {one_warp ? thread : kSeveralWarps, epoch_, warp_epoch(thread), shared};
    }
  }

  void note_store(std::size_t first, std::size_t bytes, int thread, bool in_flight, Site site) {
    const bool is_part = bytes < sizeof(float);  // Two threads may each store a part of a word.
    for (std::size_t i = first; (i - first) * sizeof(float) < bytes; ++i) {
      Word& word = words_[i];
      const bool shared = races(word.store, thread);
      if (word.in_flight) fault("race: store to shared memory that a copy is filling", site);
      if (shared && !(is_part && word.has_part))
        fault("race: store after another thread's store", site);
      if (races(word.load, thread)) fault("race: store after another thread's load", site);
      word.store = {thread, epoch_, warp_epoch(thread), shared};
      word.has_part = is_part;
      word.in_flight = in_flight;
    }
  }

  void note_arrival(std::size_t first, std::size_t bytes, int thread) {
    for (std::size_t i = first; i < first + bytes / sizeof(float); ++i) {
      words_[i].store = {thread, epoch_, warp_epoch(thread)};
      words_[i].in_flight = false;
    }
  }

 private:
  static constexpr int kSeveralWarps = -32;

  // Each half of it is also NaN as a 16-bit float.
  static float nan() {
    float value = 0;
    std::memset(&value, '\xff', sizeof(value));
    return value;
  }

  struct Access {
    int thread = 0;
    int epoch = -1;
    int warp_epoch = 0;
    bool shared = false;  // With other threads.
  };

  struct Word {
    Access load;
    Access store;
    bool in_flight = false;
    bool has_part = false;  // Whether its last store was narrower than a word.
  };

  [[nodiscard]] bool races(Access earlier, int thread) const {
    const bool ordered =
        earlier.thread / 32 == thread / 32 && earlier.warp_epoch != warp_epoch(thread);
    return earlier.epoch == epoch_ && (earlier.thread != thread || earlier.shared) && !ordered;
  }

  [[nodiscard]] int warp_epoch(int thread) const { return warp_epochs_[thread / 32]; }

  std::vector<float> values_;
  std::vector<Word> words_;
  int epoch_ = 0;
  std::array<int, 32> warp_epochs_{};
};

}  // namespace jc::emulator
