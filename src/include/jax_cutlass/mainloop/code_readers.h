// These bring quantised weights' codes through a stage into the layout of A for wgmma or mma.sync.
//
// The weights' outputs are the rows of A. A chunk is 64 values of K, for which a lane has 16
// registers of two codes each. Register i belongs to half i % 2 of the warp's rows, and to the
// eight values of K from 8 (i / 2) on. A reader has these members:
//
//   Operand, kBytes  one weight's parameters, and its part of a stage
//   copy             loads that part
//   Words, load      a lane's codes for one chunk, and their load from the stage
//   pair             the codes of one register, as the Dequantizer takes them
//
// Config gives the types of the operands that come as boxes and as swizzled tiles, ByteBoxes and
// ByteTiles. docs/formats.md has the order of the codes within a run.
#pragma once

#include "jax_cutlass/arch/stage.h"
#include "jax_cutlass/mainloop/dequantizer.h"
#include "jax_cutlass/tile/schedule.h"
#include "jax_cutlass/tile/swizzled_tile.h"
#include "jax_cutlass/tile/thread_map.h"

namespace jc {

inline constexpr int kChunkK = 64;
inline constexpr int kChunkRegisters = 16;
inline constexpr int kNibbleRun = 32;
inline constexpr int kNibbleRunBytes = 16;

// A warp's 16 rows are two halves. With kParts = 2 they are the same 8 outputs of both weights.
template <int kParts>
class WarpOutputs {
 public:
  JC_DEVICE WarpOutputs(unsigned warp_row, unsigned lane)
      : first_(warp_row / kParts), lane_(lane) {}

  static JC_DEVICE unsigned part(unsigned half) { return kParts == 2 ? half : 0; }

  // These return the first of a half's 8 outputs and the lane's own, counted within the tile.
  JC_DEVICE unsigned first(unsigned half) const { return first_ + (kParts == 2 ? 0 : 8 * half); }
  JC_DEVICE unsigned own(unsigned half) const { return first(half) + lane_ / 4; }

  JC_DEVICE unsigned lane() const { return lane_; }

 private:
  unsigned first_;
  unsigned lane_;
};

// The runs lie along K. Bytes come as a swizzled tile. Nibbles come as a box, which has a line for
// each run, with 16 bytes for each output.
template <class Config, int kParts>
class KMajorCodes {
  static constexpr bool kNibbles = kIsNibble<typename Config::Code>;
  static constexpr int kWidth = Config::kTileM / kParts;
  static constexpr int kBoxLine = kNibbleRunBytes * kWidth;
  using ByteTile = SwizzledTile<Uint8, kWidth, true>;
  static_assert(kNibbles || Config::kTileK == ByteTile::kTileK);

 public:
  using Operand = Select<kNibbles, typename Config::ByteBoxes, typename Config::ByteTiles>;
  using Words = Vector<unsigned, kNibbles ? 4 : kChunkRegisters>;
  static constexpr int kBytes = kWidth * Config::kTileK / (kNibbles ? 2 : 1);

  template <class By>
  static JC_DEVICE void copy(const By& by, const Operand& operand, SharedAddress target, int output,
                             int k) {
    if constexpr (kNibbles) {
      by.template box<kBoxLine, Config::kTileK / kNibbleRun>(
          operand, target, {kNibbleRunBytes * output, k / kNibbleRun});
    } else {
      by.template tile<ByteTile, 1>(operand, target, output, k);
    }
  }

  JC_DEVICE KMajorCodes(WarpOutputs<kParts> outputs, const Work& /*work*/) : outputs_(outputs) {}

  JC_DEVICE Words load(SharedAddress stage, int /*step*/, int chunk) const {
    const unsigned lane = outputs_.lane();
    const auto start = [&](unsigned half) { return stage + outputs_.part(half) * kBytes; };
    if constexpr (kNibbles) {
      const unsigned half = lane / 8 % 2;
      return ldmatrix_from_stage(start(half) + (2 * chunk + lane / 16) * kBoxLine +
                                 (outputs_.first(half) + lane % 8) * kNibbleRunBytes);
    } else {
      Words found;
      JC_UNROLL
      for (int i = 0; i < kChunkRegisters; ++i) {
        const unsigned unit = (chunk * kChunkK / 16 + i / 4) ^ lane / 4;
        found[i] =
            load_from_stage<Uint16>(start(i % 2) + outputs_.own(i % 2) * ByteTile::kLineBytes +
                                    unit * 16 + i % 4 / 2 * 8 + lane % 4 * 2);
      }
      return found;
    }
  }

  JC_DEVICE CodePair pair(const Words& words, int i) const {
    if constexpr (kNibbles) {
      return {words[i / 8 * 2 + i % 2] >> (i % 8 / 4 * 8), i % 4 / 2 * 4};
    } else {
      return {words[i]};
    }
  }

 private:
  WarpOutputs<kParts> outputs_;
};

// The runs lie along the outputs, as in a product with the packed matrix's transpose.
//
// Bytes come as a swizzled tile with a whole run for each value of K. Nibbles come in boxes, which
// have a line for each run, with 16 bytes for each value of K. Each 16 bits of those hold the
// outputs g, g + 8, g + 16 and g + 24, so a transposing ldmatrix gives each lane its own.
template <class Config, int kParts>
class MMajorCodes {
  static constexpr bool kNibbles = kIsNibble<typename Config::Code>;
  static constexpr int kRuns = Config::kTileM / kParts / kNibbleRun;
  static constexpr int kBoxK = 128;  // TMA allows no longer line.
  static constexpr int kBoxLine = kNibbleRunBytes * kBoxK;
  using ByteTile = SwizzledTile<Uint8, kBoxK, true>;
  static_assert(kNibbles || Config::kTileK == kBoxK);

 public:
  using Operand = Select<kNibbles, typename Config::ByteBoxes, typename Config::ByteTiles>;
  using Words = Vector<unsigned, kChunkRegisters>;
  static constexpr int kBytes =
      kNibbles ? kRuns * kNibbleRunBytes * Config::kTileK : ByteTile::kBytes;

  template <class By>
  static JC_DEVICE void copy(const By& by, const Operand& operand, SharedAddress target, int output,
                             int k) {
    if constexpr (kNibbles) {
      JC_UNROLL
      for (int box = 0; box < Config::kTileK / kBoxK; ++box) {
        by.template box<kBoxLine, kRuns>(
            operand, target + box * kRuns * kBoxLine,
            {kNibbleRunBytes * (k + box * kBoxK), output / kNibbleRun});
      }
    } else {
      by.template tile<ByteTile, 1>(operand, target, k, output);
    }
  }

  JC_DEVICE MMajorCodes(WarpOutputs<kParts> outputs, const Work& work)
      : outputs_(outputs),
        in_run_(static_cast<unsigned>(work.window.row) % ByteTile::kLineBytes),
        k_extent_(work.k_extent) {}

  JC_DEVICE Words load(SharedAddress stage, int step, int chunk) const {
    const unsigned lane = outputs_.lane();
    Words found;
    if constexpr (kNibbles) {
      JC_UNROLL
      for (int i = 0; i < 2 * kParts; ++i) {
        const int part = i / 2;
        const int k = chunk * kChunkK + i % 2 * 32;
        const unsigned line = k / kBoxK * kRuns + outputs_.first(0) / kNibbleRun;
        const Vector<unsigned, 4> words = ldmatrix_from_stage<true>(
            stage + part * kBytes + line * kBoxLine + (k % kBoxK + lane) * kNibbleRunBytes);
        JC_UNROLL
        for (int j = 0; j < 4; ++j) found[(i % 2 * 4 + j) * 2 + part] = words[j];
      }
    } else {
      JC_UNROLL
      for (int i = 0; i < kChunkRegisters; ++i) {
        const unsigned output = in_run_ + outputs_.own(i % 2);
        const auto code = [&](int which) -> unsigned {
          const int k = chunk * kChunkK + i / 2 * 8 + which;
          const unsigned unit = output / 16 ^ (lane % 4 * 2 + which);
          const SharedAddress line =
              stage + outputs_.part(i % 2) * kBytes + (k + lane % 4 * 2) * ByteTile::kLineBytes;
          return load_from_stage<Uint8>(line + unit * 16 + output % 16);
        };
        found[i] = code(0) + (code(1) << 8);
      }
      // The lines past K hold the next run, whose codes may be NaN.
      const int left = k_extent_ - step * Config::kTileK - chunk * kChunkK;
      if (left < kChunkK) {
        JC_UNROLL
        for (int i = 0; i < kChunkRegisters; ++i) {
          const int valid = left - i / 2 * 8 - static_cast<int>(lane % 4 * 2);
          found[i] &= valid > 1 ? 0xffffU : valid == 1 ? 0xffU : 0;
        }
      }
    }
    return found;
  }

  JC_DEVICE CodePair pair(const Words& words, int i) const {
    if constexpr (kNibbles) {
      const unsigned word = words[i / 2 * 2 + outputs_.part(i % 2)];
      return {word >> (outputs_.first(0) % kNibbleRun / 2), kParts == 1 ? i % 2 * 4 : 0};
    } else {
      return {words[i]};
    }
  }

 private:
  WarpOutputs<kParts> outputs_;
  unsigned in_run_;
  int k_extent_;
};

}  // namespace jc
