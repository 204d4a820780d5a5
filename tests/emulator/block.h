// The state of the blocks that are running, which machine.cc and hopper.cc share.
#pragma once

#include <ucontext.h>

#include <csetjmp>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "emulator/grid.h"
#include "emulator/hopper.h"
#include "emulator/shared_memory.h"

namespace jc::emulator {

// Whatever is asynchronous happens as late as it may: when a thread waits for it.
struct Copy {
  std::size_t first_word;
  char source[16];
  std::size_t bytes;
};

struct BoxCopy {
  unsigned target;
  std::vector<char> bytes;
  bool swizzled;
};

struct BoxStore {
  unsigned source;
  std::vector<char> bytes;
  Site site;
};

// Operations that a thread has started, in the groups that it has committed.
template <class Operation>
struct Groups {
  std::vector<Operation> open;
  std::deque<std::vector<Operation>> committed;

  void commit() { committed.emplace_back().swap(open); }

  template <class Finish>
  void finish_all_but(int pending, Finish finish) {
    for (; static_cast<int>(committed.size()) > pending; committed.pop_front()) {
      for (const Operation& operation : committed.front()) finish(operation);
    }
  }
};

struct Thread {
  std::jmp_buf context;
  char* unused_stack;  // Null once it has started.
  bool finished;
  std::function<bool()> ready;  // Empty until it first waits.
  Site waiting_at;
  Groups<Copy> copies;
  Groups<BoxStore> box_stores;
  Groups<Mma> products;
};

// Where a fixed number of threads meet.
struct Meeting {
  unsigned arrived;
  unsigned held;
  Site site;
};

struct Warp {
  Meeting meeting;
  std::array<LaneWords, 32> offered;
  std::array<LaneWords, 32> words;
};

struct PhaseBarrier {
  int arrivals;
  int missing;
  long long bytes;
  unsigned phase;
  std::vector<BoxCopy> copies;
  std::vector<std::pair<int, Copy>> thread_copies;  // Each has the thread that started it.
};

// What TMA and wgmma are doing to 128 bytes of shared memory.
struct Line {
  bool filling;
  int readers;
};

struct Block {
  std::array<unsigned, 3> index;
  SharedMemory shared;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Line> lines;
  unsigned unfinished;
  Meeting meeting{};
  BankCounter banks{};
  std::map<unsigned, PhaseBarrier> barriers{};
};

struct Cluster {
  const Grid& grid;
  std::deque<Block> blocks{};
  Meeting meeting{};
  ucontext_t entry{};
  std::jmp_buf scheduler{};
  Block* block = nullptr;  // The one that is running, and its thread.
  int running = 0;
  std::exception_ptr failure{};

  Thread& thread() { return block->threads[running]; }
};

Cluster& cluster();

// Lets other threads run until `ready` holds.
void wait_until(std::function<bool()> ready, Site site);

}  // namespace jc::emulator
