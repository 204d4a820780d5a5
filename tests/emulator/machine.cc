// Each CUDA thread is a fiber, which runs alone until it has to wait. One cluster runs at a time.
#include "emulator/machine.h"

#include <cfenv>
#include <cstring>
#include <memory>
#include <utility>

#include "emulator/block.h"
#include "emulator/fake_driver.h"

namespace jc::emulator {
namespace {

constexpr std::size_t kStackBytes = std::size_t{64} * 1024;
constexpr unsigned kWarpSize = 32;

thread_local Cluster* running_cluster = nullptr;

Block& block() { return *cluster().block; }

std::size_t touch(const void* address, std::size_t bytes, Site site) {
  const std::size_t first = block().shared.locate(address, bytes, site);
  if (cluster().grid.bank_uses != nullptr) block().banks.note(thread_index(), first, bytes, site);
  return first;
}

void count_banks(Block& counted) {
  if (cluster().grid.bank_uses != nullptr) counted.banks.add_to(*cluster().grid.bank_uses);
}

// The last thread to come runs `complete`.
template <class Complete>
void meet(Meeting& meeting, std::size_t threads, Site site, Complete complete) {
  if (meeting.arrived > 0 && (site.line != meeting.site.line || site.file != meeting.site.file)) {
    fault("deadlock: threads wait at different barriers", site);
  }
  const unsigned held = meeting.held;
  meeting.site = site;
  if (++meeting.arrived == threads) {
    complete();
    meeting = {0, held + 1, site};
  }
  wait_until([&meeting, held] { return meeting.held != held; }, site);
}

void run_thread() {
  try {
    cluster().grid.kernel(cluster().grid.params);
    for (const auto& group : cluster().thread().box_stores.committed) {
      if (!group.empty()) fault("race: a thread exits before its box is stored", group[0].site);
    }
  } catch (...) {
    cluster().failure = std::current_exception();
  }
  cluster().thread().finished = true;
  if (--block().unfinished == 0) count_banks(block());
  _longjmp(cluster().scheduler, 1);
}

// By _longjmp, since swapcontext makes a system call for every switch.
void give_turn(Cluster& current, Thread& thread) {
  if (_setjmp(current.scheduler) != 0) return;
  if (thread.unused_stack == nullptr) _longjmp(thread.context, 1);
  current.entry.uc_stack = {std::exchange(thread.unused_stack, nullptr), 0, kStackBytes};
  makecontext(&current.entry, run_thread, 0);
  setcontext(&current.entry);
}

// Gives each thread that can run one turn. Returns whether any is left.
bool run_round(Cluster& current) {
  const Thread* waiting = nullptr;
  bool ran = false;
  for (Block& member : current.blocks) {
    current.block = &member;
    for (current.running = 0; current.running < static_cast<int>(member.threads.size());
         ++current.running) {
      Thread& thread = current.thread();
      if (!thread.finished && (!thread.ready || thread.ready())) {
        give_turn(current, thread);
        if (current.failure) std::rethrow_exception(current.failure);
        ran = true;
      }
      if (!thread.finished) waiting = &thread;
    }
  }
  if (waiting != nullptr && !ran) fault("deadlock: a thread waits for ever", waiting->waiting_at);
  return waiting != nullptr;
}

void run_cluster(const Grid& grid, std::array<unsigned, 3> index, char* stacks) {
  Cluster current{grid};
  running_cluster = &current;
  getcontext(&current.entry);
  for (unsigned rank = 0; rank < grid.cluster; ++rank, ++index[0]) {
    current.blocks.push_back({index, SharedMemory(grid.shared_bytes),
                              std::vector<Thread>(grid.threads),
                              std::vector<Warp>(grid.threads / kWarpSize),
                              std::vector<Line>(grid.shared_bytes / kLineBytes), grid.threads});
    for (Thread& thread : current.blocks.back().threads) {
      thread.unused_stack = stacks;
      stacks += kStackBytes;
    }
  }
  while (run_round(current)) {
  }
  running_cluster = nullptr;
}

}  // namespace

Cluster& cluster() { return *running_cluster; }

void wait_until(std::function<bool()> ready, Site site) {
  Thread& thread = cluster().thread();
  thread.ready = std::move(ready);
  thread.waiting_at = site;
  if (_setjmp(thread.context) == 0) _longjmp(cluster().scheduler, 1);
}

void run_grid(const Grid& grid) {
  // XLA's threads flush subnormal values to zero, and our kernels do not.
  std::fenv_t theirs;
  std::fegetenv(&theirs);
  std::fesetenv(FE_DFL_ENV);
  const std::unique_ptr<std::fenv_t, decltype(&std::fesetenv)> restore(&theirs, &std::fesetenv);
  const std::unique_ptr<char[]> stacks(new char[grid.cluster * grid.threads * kStackBytes]);
  for (unsigned z = 0; z < grid.blocks[2]; ++z) {
    for (unsigned y = 0; y < grid.blocks[1]; ++y) {
      for (unsigned x = 0; x < grid.blocks[0]; x += grid.cluster)
        run_cluster(grid, {x, y, z}, stacks.get());
    }
  }
}

int thread_index() { return cluster().running; }

unsigned block_index(int axis) { return block().index[axis]; }

void sync_warp(Site site) {
  const int warp = thread_index() / static_cast<int>(kWarpSize);
  meet(block().warps[warp].meeting, kWarpSize, site,
       [&] { block().shared.pass_warp_barrier(warp); });
}

const LaneWords* words_of_warp(const LaneWords& words, Site site) {
  Warp& warp = block().warps[thread_index() / kWarpSize];
  std::memcpy(warp.offered.at(thread_index() % kWarpSize), words, sizeof(words));
  meet(warp.meeting, kWarpSize, site, [&] { warp.words = warp.offered; });
  return warp.words.data();
}

void sync_block(Site site) {
  meet(block().meeting, block().threads.size(), site, [] {
    count_banks(block());
    block().shared.pass_barrier();
  });
}

void sync_cluster(Site site) {
  meet(cluster().meeting, cluster().blocks.size() * block().threads.size(), site, [] {
    for (Block& member : cluster().blocks) member.shared.pass_barrier();
  });
}

float* shared_memory() { return block().shared.data(); }

void load_shared(void* target, const void* source, std::size_t bytes, Site site) {
  block().shared.note_load(touch(source, bytes, site), bytes, thread_index(), site);
  std::memcpy(target, source, bytes);
}

void store_shared(void* target, const void* source, std::size_t bytes, Site site) {
  block().shared.note_store(touch(target, bytes, site), bytes, thread_index(), false, site);
  std::memcpy(target, source, bytes);
}

void load_global(void* target, const void* source, std::size_t bytes, Site site) {
  cluster().grid.global->check_load(source, bytes, site);
  std::memcpy(target, source, bytes);
}

void prefetch(const void* address, Site site) {
  cluster().grid.global->check_load(address, 1, site);
  ++instruments().prefetches;
}

void store_global(void* target, const void* source, std::size_t bytes, Site site) {
  cluster().grid.global->check_store(target, bytes, site);
  std::memcpy(target, source, bytes);
}

void stop(const char* what, Site site) { fault(what, site); }

void cp_async(void* target, const void* source, std::size_t bytes, bool valid, Site site) {
  if (valid) cluster().grid.global->check_load(source, bytes, site);
  Copy copy{touch(target, bytes, site), {}, bytes};
  block().shared.note_store(copy.first_word, bytes, thread_index(), true, site);
  if (valid) std::memcpy(copy.source, source, bytes);
  cluster().thread().copies.open.push_back(copy);
}

void cp_async_commit() { cluster().thread().copies.commit(); }

void cp_async_wait(int pending) {
  cluster().thread().copies.finish_all_but(pending, [](const Copy& copy) {
    std::memcpy(block().shared.data() + copy.first_word, copy.source, copy.bytes);
    block().shared.note_arrival(copy.first_word, copy.bytes, thread_index());
  });
}

}  // namespace jc::emulator
