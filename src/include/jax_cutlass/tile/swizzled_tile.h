// How one stage of an operand lies in shared memory for TMA and wgmma.
#pragma once

#include "jax_cutlass/arch/types.h"

namespace jc {

// kTileOuter rows of A or columns of B, in lines of 128 bytes. If K is contiguous, a line is a
// stage's whole depth. If not, it runs along the rows or columns, and one such line for each value
// of K makes a chunk.
template <class Element, int kTileOuter, bool kSourceKContiguous>
struct SwizzledTile {
  static constexpr bool kKContiguous = kSourceKContiguous;
  static constexpr int kOuter = kTileOuter;
  static constexpr int kLineBytes = 128;
  static constexpr int kLine = kLineBytes / sizeof(Element);
  static constexpr int kDepth = kLine;
  static constexpr int kStepBytes = 32;  // Along K, of one wgmma.
  static constexpr int kStepDepth = kStepBytes / sizeof(Element);
  static constexpr int kBytes = kOuter * kLineBytes;
  static_assert(kOuter % (kKContiguous ? 8 : kMmaRows) == 0);
  // wgmma transposes only 16-bit values. Others must pass through registers.
  static constexpr bool kSuitsWgmma = kKContiguous || sizeof(Element) == 2;

  static constexpr int kChunkLines = kKContiguous ? kOuter : kDepth;  // K-major, it is one chunk.
  static constexpr int kChunkBytes = kLine * kLineBytes;
  // The swizzle repeats after eight lines, and a tile must start where it does.
  static constexpr int kPeriodBytes = 8 * kLineBytes;

  // wgmma's descriptor for the values from `outer`, a multiple of 64, in one step of K.
  static JC_CONSTEXPR Uint64 descriptor(SharedAddress tile, int outer, int step) {
    static_assert(kSuitsWgmma);
    constexpr Uint64 kSwizzle128 = 1;
    constexpr Uint64 kFields =
        Uint64{kChunkBytes / 16} << 16 | Uint64{kPeriodBytes / 16} << 32 | kSwizzle128 << 62;
    const int offset =
        outer * kLineBytes + step * (kKContiguous ? kStepBytes : kStepDepth * kLineBytes);
    // In a cluster, an address's upper bits name the block.
    return kFields | ((tile & 0x3ffffU) / 16 + offset / 16);
  }

  // For so many bytes further on. Only the lower word changes, which saves instructions.
  static JC_CONSTEXPR Uint64 advanced(Uint64 descriptor, int bytes) {
    return descriptor >> 32 << 32 | (static_cast<unsigned>(descriptor) + bytes / 16);
  }

  // Where one value is, if K is not contiguous.
  static JC_CONSTEXPR unsigned offset(unsigned outer, unsigned k) {
    const unsigned along = outer % kLine * sizeof(Element);
    return outer / kLine * kChunkBytes + k * kLineBytes + (along ^ k % 8 * 16);
  }
};

}  // namespace jc
