// A box lands when a thread waits for its barrier, and wgmma reads when a thread waits for it. So a
// stage that is read or refilled too early is caught.
#include "emulator/hopper.h"

#include <cmath>
#include <cstring>
#include <utility>

#include "emulator/block.h"

namespace jc::emulator {
namespace {

unsigned swizzled(unsigned address) { return address ^ (address / kLineBytes % 8 * 16); }

char* bytes_of(Block& block) { return reinterpret_cast<char*>(block.shared.data()); }

Block& block_of(int rank, Site site) {
  Block& block = rank < 0 ? *cluster().block : cluster().blocks.at(rank);
  if (block.unfinished == 0) fault("access to a block that has exited", site);
  return block;
}

PhaseBarrier& barrier_at(Block& block, unsigned address, Site site) {
  const auto found = block.barriers.find(address);
  if (found == block.barriers.end()) fault("use of a barrier that is not initialised", site);
  return found->second;
}

Line& line_at(Block& block, unsigned address, Site site) {
  if (address / kLineBytes >= block.lines.size())
    fault("access to shared memory out of bounds", site);
  return block.lines[address / kLineBytes];
}

void complete_if_due(PhaseBarrier& barrier) {
  if (barrier.missing == 0 && barrier.bytes == 0) {
    barrier.missing = barrier.arrivals;
    ++barrier.phase;
  }
}

void land_copies(Block& block, PhaseBarrier& barrier) {
  for (const BoxCopy& copy : barrier.copies) {
    for (unsigned i = 0; i < copy.bytes.size(); i += 16) {
      std::memcpy(bytes_of(block) + (copy.swizzled ? swizzled(copy.target + i) : copy.target + i),
                  &copy.bytes[i], 16);
      block.lines[(copy.target + i) / kLineBytes].filling = false;
    }
    barrier.bytes -= static_cast<long long>(copy.bytes.size());
  }
  barrier.copies.clear();
  for (const auto& [thread, copy] : barrier.thread_copies) {
    std::memcpy(block.shared.data() + copy.first_word, copy.source, copy.bytes);
    block.shared.note_arrival(copy.first_word, copy.bytes, thread);
    block.lines[copy.first_word * sizeof(float) / kLineBytes].filling = false;
    barrier.bytes -= static_cast<long long>(copy.bytes);
  }
  barrier.thread_copies.clear();
  complete_if_due(barrier);
}

// Calls visit(offset in the box, address) for each element that lies inside the tensor.
template <class Visit>
void for_each_element(const EncodedTensorMap& tensor, const int* at, Visit visit) {
  const std::size_t size = tensor.strides[0];
  if (at[0] * size % 16 != 0) throw std::runtime_error("a box starts inside a unit of 16 bytes");
  for (std::size_t byte = 0; byte < std::size_t{tensor.box_lines} * tensor.line_bytes;
       byte += size) {
    const std::array<std::size_t, 5> within{byte % tensor.line_bytes / size,
                                            byte / tensor.line_bytes, 0, 0, 0};
    char* element = tensor.data;
    bool inside = true;
    for (std::size_t axis = 0; inside && axis < within.size(); ++axis) {
      const std::uint64_t index = at[axis] + within[axis];
      inside = index < tensor.extents[axis];
      if (inside) element += index * tensor.strides[axis];
    }
    if (inside) visit(byte, element);
  }
}

std::vector<char> read_box(const EncodedTensorMap& tensor, const int* at, Site site) {
  const std::size_t size = tensor.strides[0];
  std::vector<char> box(std::size_t{tensor.box_lines} * tensor.line_bytes);
  for_each_element(tensor, at, [&](std::size_t byte, const char* source) {
    std::array<float, 2> value{};
    load_global(value.data(), source, size, site);
    if (tensor.rounds) value[0] = round_to_tf32(value[0]);
    std::memcpy(&box[byte], value.data(), size);
  });
  return box;
}

// As loads by this thread, so that they race with what other threads store.
std::vector<char> read_lines(unsigned source, std::size_t bytes, Site site) {
  Block& block = *cluster().block;
  std::vector<char> box(bytes);
  for (unsigned i = 0; i < bytes; i += 16) {
    const char* unit = bytes_of(block) + swizzled(source + i);
    block.shared.note_load(block.shared.locate(unit, 16, site), 16, thread_index(), site);
    std::memcpy(&box[i], unit, 16);
  }
  return box;
}

// Calls visit(operand, index, k, address) for the two rows and all the columns that this thread
// has. Operand 0 is A, and 1 is B. With `whole_units`, one k stands for the 16 bytes that it
// starts.
template <class Visit>
void for_each_input(const Mma& mma, bool whole_units, Visit visit) {
  const unsigned lane = thread_index() % 32;
  const unsigned warp = thread_index() / 32 % 4;
  const unsigned size = mma.element_bytes;
  for (int operand = mma.descriptors[0] == 0 ? 1 : 0; operand < 2; ++operand) {
    const auto field = [&](unsigned shift) {
      return static_cast<unsigned>(mma.descriptors[operand] >> shift & 0x3fffU) * 16;
    };
    const unsigned start = field(0);
    const unsigned leading = field(16);
    const unsigned stride = field(32);
    const bool transposed = mma.transposed[operand];
    const unsigned step = whole_units && !transposed ? mma.k_extent() / 2 : 1;
    for (int i = 0; i < (operand == 0 ? 2 : mma.columns / 4); ++i) {
      const unsigned outer =
          operand == 0 ? 16 * warp + lane / 4 + 8 * i : i / 2 * 8 + lane % 4 * 2 + i % 2;
      for (unsigned k = 0; k < mma.k_extent(); k += step) {
        const unsigned offset =
            transposed ? outer / 64 * leading + k / 8 * stride + k % 8 * kLineBytes + outer % 64 * 2
                       : outer / 8 * stride + outer % 8 * kLineBytes + k * size;
        visit(operand, i, k, swizzled(start + offset));
      }
    }
  }
}

void finish_mma(const Mma& mma) {
  Block& block = *cluster().block;
  float values[2][64][kMmaBytes] = {};
  for (int i = 0; i < 2; ++i) std::memcpy(values[0][i], mma.held[i], sizeof(mma.held[i]));
  for_each_input(mma, false, [&](int operand, int index, unsigned k, unsigned address) {
    values[operand][index][k] = mma.to_float(bytes_of(block) + address);
  });
  for_each_input(mma, true, [&](int, int, unsigned, unsigned address) {
    --block.lines[address / kLineBytes].readers;
  });
  for (int i = 0; i < mma.columns / 2; ++i) {
    const float old = mma.accumulate ? mma.accum[i] : 0.0F;
    float sum = mma.integers ? 0.0F : old;
    for (unsigned k = 0; k < mma.k_extent(); ++k)
      sum += values[0][i / 2 % 2][k] * values[1][i / 4 * 2 + i % 2][k];
    const auto whole = __builtin_bit_cast(unsigned, old) + static_cast<int>(mma.integers ? sum : 0);
    mma.accum[i] = mma.integers ? __builtin_bit_cast(float, whole) : sum;
  }
}

}  // namespace

float round_to_tf32(float value) {
  if (std::isnan(value)) return NAN;
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  bits = (bits + 0xfffU + (bits >> 13 & 1U)) & ~0x1fffU;
  std::memcpy(&value, &bits, sizeof(bits));
  return value;
}

void mbarrier_init(unsigned barrier, int arrivals) {
  cluster().block->barriers[barrier] = {arrivals, arrivals, 0, 0, {}, {}};
}

void mbarrier_wait(unsigned barrier, unsigned parity, Site site) {
  Block& block = *cluster().block;
  PhaseBarrier& state = barrier_at(block, barrier, site);
  const auto ready = [&block, &state, parity] {
    if (state.phase % 2 == parity && state.missing == 0) land_copies(block, state);
    return state.phase % 2 != parity;
  };
  if (!ready()) wait_until(ready, site);
}

void mbarrier_arrive(unsigned barrier, int rank, int expected_bytes, Site site) {
  PhaseBarrier& state = barrier_at(block_of(rank, site), barrier, site);
  if (state.missing-- == 0) fault("race: one arrival too many at a barrier", site);
  state.bytes += expected_bytes;
  complete_if_due(state);
  wait_until([] { return true; }, site);  // Whoever waits for this goes first.
}

void mbarrier_arrive_after_copies(unsigned barrier, Site site) {
  Block& block = *cluster().block;
  int bytes = 0;
  for (const Copy& copy : std::exchange(cluster().thread().copies.open, {})) {
    Line& line = line_at(block, copy.first_word * sizeof(float), site);
    if (line.readers > 0) fault("race: copy to a stage that is still in use", site);
    line.filling = true;
    barrier_at(block, barrier, site).thread_copies.emplace_back(thread_index(), copy);
    bytes += static_cast<int>(copy.bytes);
  }
  mbarrier_arrive(barrier, -1, bytes, site);
}

void tma_load(unsigned target, const EncodedTensorMap& tensor, const int* at, unsigned barrier,
              int blocks, Site site) {
  if (target % ((tensor.swizzled ? 8 : 1) * kLineBytes) != 0)
    fault("misaligned access to shared memory", site);
  const std::vector<char> box = read_box(tensor, at, site);
  for (int rank = 0; rank < blocks; ++rank) {
    Block& block = block_of(blocks > 1 ? rank : -1, site);
    for (unsigned byte = 0; byte < box.size(); byte += kLineBytes) {
      Line& line = line_at(block, target + byte, site);
      if (line.filling || line.readers > 0)
        fault("race: copy to a stage that is still in use", site);
      line.filling = true;
    }
    barrier_at(block, barrier, site).copies.push_back({target, box, tensor.swizzled});
  }
}

void tma_store(const EncodedTensorMap& tensor, const int* at, unsigned source, Site site) {
  if (source % (8 * kLineBytes) != 0) fault("misaligned access to shared memory", site);
  if (tensor.data == nullptr) fault("use of an empty tensor map", site);
  const auto box = read_lines(source, std::size_t{tensor.box_lines} * kLineBytes, site);
  for_each_element(tensor, at, [&](std::size_t byte, char* target) {
    store_global(target, &box[byte], tensor.strides[0], site);
  });
  cluster().thread().box_stores.open.push_back({source, box, site});
}

void tma_store_commit() { cluster().thread().box_stores.commit(); }

void tma_store_wait(int pending) {
  cluster().thread().box_stores.finish_all_but(pending, [](const BoxStore& store) {
    if (read_lines(store.source, store.bytes.size(), store.site) != store.bytes)
      fault("race: store to a box that TMA is still reading", store.site);
  });
}

void load_from_stage(void* value, unsigned address, unsigned bytes, Site site) {
  if (address % bytes != 0) fault("misaligned access to shared memory", site);
  Block& block = *cluster().block;
  if (line_at(block, address, site).filling)
    fault("race: load from a stage that a copy is filling", site);
  if (cluster().grid.bank_uses != nullptr) block.banks.note(thread_index(), address / 4, 4, site);
  std::memcpy(value, bytes_of(block) + address, bytes);
}

void wgmma_async(const Mma& mma) {
  for (const std::uint64_t descriptor : mma.descriptors) {
    if (descriptor != 0 && descriptor >> 62 != 1)
      fault("only the 128-byte swizzle is emulated", mma.site);
  }
  Block& block = *cluster().block;
  for_each_input(mma, true, [&](int, int, unsigned, unsigned address) {
    Line& line = line_at(block, address, mma.site);
    if (line.filling) fault("race: wgmma reads a stage that a copy is filling", mma.site);
    ++line.readers;
  });
  cluster().thread().products.open.push_back(mma);
}

void wgmma_commit() { cluster().thread().products.commit(); }

void wgmma_wait(int pending, Site site) {
  cluster().thread().products.finish_all_but(pending, finish_mma);
  sync_warp(site);
}

}  // namespace jc::emulator
