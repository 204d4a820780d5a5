// What an emulated kernel calls for Hopper's mbarriers, TMA and wgmma. Addresses in shared memory
// count bytes from the start of the block's.
#pragma once

#include <array>
#include <cstdint>

#include "emulator/machine.h"

namespace jc::emulator {

inline constexpr unsigned kLineBytes = 128;
inline constexpr unsigned kMmaBytes = 32;  // Of one wgmma, along K.

void mbarrier_init(unsigned barrier, int arrivals);
void mbarrier_wait(unsigned barrier, unsigned parity, Site site);
// A negative rank is this block.
void mbarrier_arrive(unsigned barrier, int rank, int expected_bytes, Site site);
void mbarrier_arrive_after_copies(unsigned barrier, Site site);

// What the fake driver puts into a tensor map. A swizzled box's lines are kLineBytes long.
struct EncodedTensorMap {
  char* data;
  std::array<std::uint64_t, 5> extents;
  std::array<std::uint64_t, 5> strides;  // The first is the size of an element.
  unsigned box_lines;
  unsigned line_bytes;
  bool swizzled;
  bool rounds;  // To tf32.
};

// As TMA does.
float round_to_tf32(float value);

void tma_load(unsigned target, const EncodedTensorMap& tensor, const int* at, unsigned barrier,
              int blocks, Site site);
void tma_store(const EncodedTensorMap& tensor, const int* at, unsigned source, Site site);
void tma_store_commit();
void tma_store_wait(int pending);

// One thread's part in one wgmma.
struct Mma {
  float* accum;
  int columns;
  std::array<std::uint64_t, 2> descriptors;
  std::array<bool, 2> transposed;
  bool accumulate;
  unsigned element_bytes;
  float (*to_float)(const char* element);
  Site site;
  bool integers;      // Whether the accumulators hold the bits of an int.
  float held[2][16];  // The thread's two rows of A, if that has no descriptor.

  [[nodiscard]] unsigned k_extent() const { return kMmaBytes / element_bytes; }
};

void load_from_stage(void* value, unsigned address, unsigned bytes, Site site);

void wgmma_async(const Mma& mma);
void wgmma_commit();
void wgmma_wait(int pending, Site site);

}  // namespace jc::emulator
