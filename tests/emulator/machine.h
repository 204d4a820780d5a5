// What an emulated kernel calls: the host twins of arch/ are thin wrappers over these.
#pragma once

#include <cstddef>

namespace jc::emulator {

// The place in a kernel's source that an operation comes from.
struct Site {
  const char* file;
  int line;

  static Site caller(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

int thread_index();
unsigned block_index(int axis);
void sync_warp(Site site);
void sync_block(Site site);
void sync_cluster(Site site);

// The words of each lane, until the next call. It orders no access to memory.
using LaneWords = unsigned[6];
const LaneWords* words_of_warp(const LaneWords& words, Site site);

// As `fault`, whose headers would slow the compiling of every kernel.
[[noreturn]] void stop(const char* what, Site site);

float* shared_memory();
void load_shared(void* target, const void* source, std::size_t bytes, Site site);
void store_shared(void* target, const void* source, std::size_t bytes, Site site);

void load_global(void* target, const void* source, std::size_t bytes, Site site);
void prefetch(const void* address, Site site);
void store_global(void* target, const void* source, std::size_t bytes, Site site);

// It reads `read` bytes, and writes zeros after those.
void cp_async(void* target, const void* source, std::size_t bytes, bool valid, Site site);
void cp_async_commit();
void cp_async_wait(int pending);

}  // namespace jc::emulator
