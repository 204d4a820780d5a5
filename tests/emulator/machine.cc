// Each CUDA thread is a fiber, which runs alone from one barrier to the next.
#include "emulator/machine.h"

#include <ucontext.h>

#include <cstring>
#include <deque>
#include <exception>
#include <memory>
#include <vector>

#include "emulator/grid.h"
#include "emulator/shared_memory.h"

namespace jc::emulator {
namespace {

constexpr std::size_t kStackBytes = std::size_t{64} * 1024;

// An asynchronous copy lands as late as it may: when its thread waits for it.
struct Copy {
  std::size_t first_word;
  const void* source;
  std::size_t bytes;
};

struct Thread {
  ucontext_t context;
  bool finished;
  Site barrier;
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> groups;
};

struct Block {
  const Grid& grid;
  std::array<unsigned, 3> index;
  SharedMemory shared;
  std::vector<Thread> threads;
  BankCounter banks;
  ucontext_t scheduler;
  int running;
  std::exception_ptr failure;

  Thread& thread() { return threads[running]; }

  std::size_t touch(const void* address, std::size_t bytes, Site site) {
    const std::size_t first = shared.locate(address, bytes, site);
    if (grid.bank_uses != nullptr) banks.note(running, first, bytes, site);
    return first;
  }
};

thread_local Block* block = nullptr;

void run_thread() {
  try {
    block->grid.kernel(block->grid.params);
  } catch (...) {
    block->failure = std::current_exception();
  }
  block->thread().finished = true;
}

// Whether the threads have all finished, rather than all come to one barrier.
bool have_finished(const std::vector<Thread>& threads) {
  const Thread& first = threads.front();
  for (const Thread& thread : threads) {
    if (thread.finished != first.finished ||
        (!first.finished && (thread.barrier.line != first.barrier.line ||
                             thread.barrier.file != first.barrier.file))) {
      fault("deadlock: some threads never come to the barrier",
            (first.finished ? thread : first).barrier);
    }
  }
  return first.finished;
}

void run_block(const Grid& grid, std::array<unsigned, 3> index, char* stacks) {
  Block current{
      grid, index, SharedMemory(grid.shared_bytes), std::vector<Thread>(grid.threads), {}, {},
      0,    {}};
  block = &current;
  for (Thread& thread : current.threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {stacks, 0, kStackBytes};
    thread.context.uc_link = &current.scheduler;
    makecontext(&thread.context, run_thread, 0);
    stacks += kStackBytes;
  }
  do {
    for (current.running = 0; current.running < static_cast<int>(grid.threads); ++current.running) {
      swapcontext(&current.scheduler, &current.thread().context);
      if (current.failure) std::rethrow_exception(current.failure);
    }
    if (grid.bank_uses != nullptr) current.banks.add_to(*grid.bank_uses);
    current.shared.pass_barrier();
  } while (!have_finished(current.threads));
  block = nullptr;
}

}  // namespace

void run_grid(const Grid& grid) {
  const std::unique_ptr<char[]> stacks(new char[grid.threads * kStackBytes]);
  for (unsigned z = 0; z < grid.blocks[2]; ++z) {
    for (unsigned y = 0; y < grid.blocks[1]; ++y) {
      for (unsigned x = 0; x < grid.blocks[0]; ++x) run_block(grid, {x, y, z}, stacks.get());
    }
  }
}

int thread_index() { return block->running; }

unsigned block_index(int axis) { return block->index[axis]; }

void sync_block(Site site) {
  block->thread().barrier = site;
  swapcontext(&block->thread().context, &block->scheduler);
}

float* shared_memory() { return block->shared.data(); }

void load_shared(void* target, const void* source, std::size_t bytes, Site site) {
  block->shared.note_load(block->touch(source, bytes, site), bytes, block->running, site);
  std::memcpy(target, source, bytes);
}

void store_shared(void* target, const void* source, std::size_t bytes, Site site) {
  block->shared.note_store(block->touch(target, bytes, site), bytes, block->running, false, site);
  std::memcpy(target, source, bytes);
}

void load_global(void* target, const void* source, std::size_t bytes, Site site) {
  block->grid.global->check_load(source, bytes, site);
  std::memcpy(target, source, bytes);
}

void store_global(void* target, const void* source, std::size_t bytes, Site site) {
  block->grid.global->check_store(target, bytes, site);
  std::memcpy(target, source, bytes);
}

void copy_async(void* target, const void* source, std::size_t bytes, Site site) {
  static constexpr std::array<float, 4> kZeros{};
  if (source != nullptr) block->grid.global->check_load(source, bytes, site);
  const std::size_t first = block->touch(target, bytes, site);
  block->shared.note_store(first, bytes, block->running, true, site);
  block->thread().uncommitted.push_back({first, source != nullptr ? source : kZeros.data(), bytes});
}

void commit_copies() {
  Thread& thread = block->thread();
  thread.groups.emplace_back().swap(thread.uncommitted);
}

void wait_for_copies(int pending) {
  for (auto& groups = block->thread().groups; static_cast<int>(groups.size()) > pending;
       groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      std::memcpy(block->shared.data() + copy.first_word, copy.source, copy.bytes);
      block->shared.note_arrival(copy.first_word, copy.bytes, block->running);
    }
  }
}

}  // namespace jc::emulator
