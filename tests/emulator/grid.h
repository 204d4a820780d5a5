// Runs a kernel's grid on the calling thread.
#pragma once

#include <array>
#include <map>
#include <string>

#include "emulator/bank_counter.h"
#include "emulator/global_memory.h"

namespace jc::emulator {

struct Grid {
  void (*kernel)(const void* params);
  const void* params;
  std::array<unsigned, 3> blocks;
  unsigned cluster;  // Blocks along x that run together.
  unsigned threads;
  unsigned shared_bytes;
  GlobalMemory* global;
  std::map<std::string, BankUse>* bank_uses;  // Null unless they are wanted: counting is slow.
};

// Throws std::runtime_error at the kernel's first fault.
void run_grid(const Grid& grid);

}  // namespace jc::emulator
