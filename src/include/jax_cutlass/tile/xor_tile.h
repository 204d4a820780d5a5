// Describes the layout of one stage of an operand in shared memory, for mma.sync, without padding.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/thread_map.h"

namespace jc {

// A tile is kExtentOuter rows of A or columns of B, by kExtentK values of K. It keeps the order of
// global memory, except that an XOR swizzle permutes the 16-byte vectors of each line. The lines
// that a warp reads together then fall in different banks. Sizes and offsets count words.
template <class T, int kExtentOuter, int kExtentK, bool kSourceKMajor>
struct XorTile {
  using Value = T;
  static constexpr int kOuter = kExtentOuter;
  static constexpr int kTileK = kExtentK;
  static constexpr bool kKMajor = kSourceKMajor;
  static constexpr int kContiguous = kKMajor ? kTileK : kOuter;
  static constexpr int kStrided = kKMajor ? kOuter : kTileK;
  static constexpr int kPitch = kContiguous * sizeof(T) / 4;
  static constexpr int kSize = kStrided * kPitch;
  static_assert(kPitch >= kWarpSize / 2 && (kPitch & (kPitch - 1)) == 0);

  static JC_CONSTEXPR int offset(PitchLinear source) {
    return source.strided * kPitch + (words(source.contiguous) ^ swizzle(source.strided));
  }

  // Returns the place that lies `delta` past the offset `first`. Their coordinates must have no bit
  // in common, and the tile must start at a multiple of 128 bytes. The swizzle is linear over XOR,
  // so a constant `delta` takes at most one instruction.
  static JC_DEVICE float* moved(const float* tile, int first, PitchLinear delta) {
    const SharedAddress swizzled =
        shared_address(tile + first) ^ 4 * (offset(delta) & kSwizzledBits);
    return shared_pointer(swizzled + 4 * (offset(delta) & ~kSwizzledBits));
  }

 private:
  static constexpr int kSwizzledBits = min_of(kPitch, kWarpSize) - kVectorWidth;

  static JC_CONSTEXPR int words(unsigned elements) {
    return static_cast<int>(elements * static_cast<unsigned>(sizeof(T)) / 4);
  }

  // ldmatrix reads one vector from each of eight lines. It cannot transpose words, of which a warp
  // reads two vectors from each of four lines.
  static JC_CONSTEXPR int swizzle(unsigned line) {
    const unsigned vector = !kKMajor && sizeof(T) == 4 ? 2 * line
                            : kPitch < kWarpSize       ? line / 2
                                                       : line;
    return static_cast<int>(vector * kVectorWidth & kSwizzledBits);
  }
};

}  // namespace jc
