// Loads boxes of bytes into a stage with cp.async, where Hopper would use TMA. Whatever lies
// outside a matrix becomes zero.
#pragma once

#include "jax_cutlass/mainloop/vector_tile_loader.h"

namespace jc {

// It describes a batch of matrices of bytes, whose lines are whole multiples of 16.
struct AsyncBytes {
  TensorRef<const Uint8> matrices;
  PitchLinear extent;
  int stage_lines;  // It is as in TmaOperand.
};

// This is the `By` of mainloop/code_readers.h, for a block of kThreads. A target counts from
// `stage`. Without kAligned, the matrices may start at any address.
template <int kThreads, bool kAligned>
struct ByCpAsync {
  float* stage;
  const BatchCoord& batch;
  int thread;
  bool wanted;

  template <class Tile, int kMulticast>
  JC_DEVICE void tile(const AsyncBytes& bytes, SharedAddress target, int outer, int k) const {
    const PitchLinear in_runs{0, outer + k / Tile::kTileK * bytes.stage_lines};
    copy<Tile::kLineBytes, Tile::kOuter, 8>(
        bytes, target, bytes.stage_lines != 0 ? in_runs : PitchLinear{k, outer});
  }

  template <int kBytes, int kLines>
  JC_DEVICE void box(const AsyncBytes& bytes, SharedAddress target, PitchLinear at) const {
    copy<kBytes, kLines, 1>(bytes, target, at);
  }

 private:
  // The swizzle repeats after kPeriod lines.
  template <unsigned kBytes, unsigned kLines, unsigned kPeriod>
  JC_DEVICE void copy(const AsyncBytes& bytes, SharedAddress target, PitchLinear at) const {
    constexpr unsigned kLineVectors = kBytes / 16;
    constexpr unsigned kVectors = kLines * kLineVectors;
    static_assert(kBytes % 16 == 0);
    const Uint8* corner =
        bytes.matrices.matrix(batch) + at.strided * bytes.matrices.stride + at.contiguous;
    JC_UNROLL_BY(kAligned ? (kVectors + kThreads - 1) / kThreads : 1)
    for (unsigned first = 0; first < kVectors; first += kThreads) {
      const unsigned vector = first + static_cast<unsigned>(thread) % kThreads;
      const int line = static_cast<int>(vector / kLineVectors);
      const int along = static_cast<int>(vector % kLineVectors * 16);
      const bool valid = along < bytes.extent.contiguous - at.contiguous &&
                         line < bytes.extent.strided - at.strided;
      const Uint8* source = corner + line * bytes.matrices.stride + along;
      float* place = stage + target / 4 + (vector ^ line % kPeriod) * kVectorWidth;
      if constexpr (kAligned) {
        cp_async_if(place, source, wanted && vector < kVectors, valid);
      } else if (wanted && vector < kVectors) {
        copy_unaligned(place, source, valid);
      }
    }
  }
};

}  // namespace jc
