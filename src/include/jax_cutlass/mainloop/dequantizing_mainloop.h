// Hopper's mainloop for quantised weights and 16-bit activations.
//
// Only wgmma's A may come from registers, so the operands are exchanged: a tile's rows are the
// weights' columns, and its columns are the activations' rows. A warpgroup dequantises 64 values of
// K while the tensor cores multiply the 64 before them.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warpgroup_mma.h"
#include "jax_cutlass/mainloop/dequantizer.h"
#include "jax_cutlass/mainloop/mapped_bytes.h"
#include "jax_cutlass/mainloop/mapped_operand.h"
#include "jax_cutlass/mainloop/stage_ring.h"
#include "jax_cutlass/tile/schedule.h"

namespace jc {

// Config gives Element, Code, Scale, kZeroPoints, the tile (kRows, kColumns, kDepth), kStages,
// kCluster, and kBlockDepth: the values of K in a stage that share a scale. A cluster's blocks
// share the activations.
//
// A warp's 16 rows are two halves. With kParts = 2 they are the same 8 columns of both weights.
template <class Config, int kParts, class Schedule>
struct DequantizingMainloop {
  using Element = typename Config::Element;
  using Code = typename Config::Code;
  using Scale = typename Config::Scale;
  static constexpr bool kNibbles = kIsSame<Code, Int4>;
  static constexpr int kDepth = Config::kDepth;
  static constexpr int kWidth = Config::kRows / kParts;  // In columns of one weight.
  static constexpr int kBlocks = kDepth / Config::kBlockDepth;

  // A stage has the activations in chunks of K, and then each weight's codes.
  using Chunk = SwizzledTile<Element, Config::kColumns, true>;
  static constexpr int kChunks = kDepth / Chunk::kDepth;
  static_assert(kChunks % 2 == 0);
  static constexpr int kCodesStart = kChunks * Chunk::kBytes;
  static constexpr int kCodeBytes = kWidth * kDepth / (kNibbles ? 2 : 1);
  using Ring = StageRing<Config::kStages, kCodesStart + kParts * kCodeBytes, Config::kCluster>;

  // The scales and zero points lie after all stages, which must start at multiples of 1024 bytes.
  static constexpr int kScaleLine = kWidth * sizeof(Scale);
  static constexpr int kZerosStart = kBlocks * kScaleLine;
  static constexpr int kSideBytes =
      kZerosStart + (Config::kZeroPoints ? (kBlocks * kWidth + 127) / 128 * 128 : 0);
  static constexpr int kSharedBytes = Ring::kBytes + Config::kStages * kParts * kSideBytes;

  struct Operands {
    MappedOperand<Element> activations;
    Select<kNibbles, MappedBytes, MappedOperand<Uint8>> codes[kParts];
    MappedBytes sides[kParts][Config::kZeroPoints ? 2 : 1];  // Scales, and zero points.
    Divisor block_depth;
    int copied_bytes;  // As in WarpgroupMainloop, the box may end where the activations do.

    template <class Visit>
    JC_DEVICE void for_each(Visit visit) const {
      visit(activations);
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        visit(codes[part]);
        for (const MappedBytes& side : sides[part]) visit(side);
      }
    }
  };

  static JC_DEVICE int steps(const Work& work) { return (work.depth + kDepth - 1) / kDepth; }

  static JC_DEVICE void load(const Operands& operands, const Work& work, int rank, Ring& ring) {
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      ring.wait_until_empty();
      copy(operands, work, step, ring,
           ByTma{work.operands, ring.expect_copies(operands.copied_bytes), rank});
    }
  }

  template <int kThreads>
  static JC_DEVICE void gather(const Operands& operands, const Work& work, int thread, Ring& ring) {
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      ring.wait_until_empty();
      copy(operands, work, step, ring, ByThreads<kThreads>{work.operands, thread});
      publish_stores();
      ring.fill();
    }
  }

  template <int kCount, class Issued>
  static JC_DEVICE void multiply(const Operands& /*operands*/, const Work& work, int row,
                                 unsigned lane, Ring& ring, float (&sums)[1][kCount],
                                 Issued /*issued*/) {
    static_assert(!Config::kPingPong);
    const Reader reader(row + thread_index() / kWarpSize % 4 * 16, lane);
    // wgmma reads one set of fragments while the other is being made.
    Vector<unsigned, 4> fragments[2][kInstructions];
    unsigned previous = 0;
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      const Uint64 activations = Chunk::descriptor(ring.data(), 0, 0);
      ring.wait_until_full();
      Codes codes = reader.codes(ring.data(), 0);
      Dequantizer<Element, Code, Scale> blocks[kBlocks][2];
      JC_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i)
        blocks[i / 2][i % 2] = reader.block(sides(ring), i / 2, i % 2);
      JC_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        auto& a = fragments[chunk % 2];
        JC_UNROLL
        for (int i = 0; i < 4 * kInstructions; ++i) {
          const int k = chunk * Chunk::kDepth + i / 4 * Chunk::kStepDepth;
          pin_word(a[i / 4][i % 4] = blocks[k / Config::kBlockDepth][i % 2](pair(codes, i)));
        }
        if (chunk + 1 < kChunks) codes = reader.codes(ring.data(), chunk + 1);
        open_mma_group();
        JC_UNROLL
        for (int i = 0; i < kInstructions; ++i) {
          const int bytes = chunk * Chunk::kBytes + i * Chunk::kStepBytes;
          start_mma<Element>(sums[0], a[i], Chunk::advanced(activations, bytes),
                             step > 0 || bytes > 0);
        }
        commit_mma_group();
        wait_for_mma<1>();  // The chunk before this one is done, and its fragments are free.
        if (chunk == 0 && step > 0) ring.release(previous, lane);
      }
      previous = ring.stage();
    }
    wait_for_mma<0>();
    ring.release(previous, lane);
    pin_sums(sums[0]);
  }

 private:
  static constexpr int kInstructions = Chunk::kDepth / Chunk::kStepDepth;  // For a chunk.

  // Bytes lie in a swizzled tile. Nibbles lie in a box, which has a line for each run of 32 values
  // of K, with 16 bytes for each column.
  using ByteTile = SwizzledTile<Uint8, kWidth, true>;
  static_assert(kNibbles || kDepth == ByteTile::kDepth);
  static constexpr int kRun = 32;
  static constexpr int kBoxLine = 16 * kWidth;

  static JC_DEVICE SharedAddress sides(const Ring& ring) {
    return ring.end() + ring.stage() * (kParts * kSideBytes);
  }

  struct ByTma {
    const BatchCoord& batch;
    SharedAddress barrier;
    int rank;

    template <class Tile, int kSharers, class Operand>
    JC_DEVICE void tile(const Operand& operand, SharedAddress target, int outer, int k) const {
      operand.template load<Tile, kSharers>(target, barrier, batch, outer, k,
                                            kSharers > 1 ? rank : 0);
    }

    template <int kBytes, int kLines>
    JC_DEVICE void box(const MappedBytes& bytes, SharedAddress target, PitchLinear at) const {
      bytes.load(target, barrier, batch, at);
    }
  };

  template <int kThreads>
  struct ByThreads {
    const BatchCoord& batch;
    int thread;

    static JC_DEVICE float* place(SharedAddress address) {
      return shared_memory() + (address - shared_address(shared_memory())) / 4;
    }

    template <class Tile, int kSharers, class Operand>
    JC_DEVICE void tile(const Operand& operand, SharedAddress target, int outer, int k) const {
      operand.template gather<Tile, kThreads>(place(target), batch, outer, k, thread);
    }

    template <int kBytes, int kLines>
    JC_DEVICE void box(const MappedBytes& bytes, SharedAddress target, PitchLinear at) const {
      bytes.gather<kBytes, kLines, kThreads>(place(target), batch, at, thread);
    }
  };

  template <class By>
  static JC_DEVICE void copy(const Operands& operands, const Work& work, int step, const Ring& ring,
                             const By& by) {
    const int k = work.k + step * kDepth;
    const int column = work.window.row;
    const auto block = static_cast<int>(operands.block_depth.divide(k).quotient);
    JC_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const SharedAddress codes = ring.data() + kCodesStart + part * kCodeBytes;
      if constexpr (kNibbles) {
        by.template box<kBoxLine, kDepth / kRun>(operands.codes[part], codes,
                                                 {16 * column, k / kRun});
      } else {
        by.template tile<ByteTile, 1>(operands.codes[part], codes, column, k);
      }
      const SharedAddress side = sides(ring) + part * kSideBytes;
      by.template box<kScaleLine, kBlocks>(operands.sides[part][0], side,
                                           {column * static_cast<int>(sizeof(Scale)), block});
      if constexpr (Config::kZeroPoints) {
        by.template box<kWidth, kBlocks>(operands.sides[part][1], side + kZerosStart,
                                         {column, block});
      }
    }
    JC_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      by.template tile<Chunk, Config::kCluster>(operands.activations,
                                                ring.data() + chunk * Chunk::kBytes,
                                                work.window.column, k + chunk * Chunk::kDepth);
    }
  }

  // A lane's codes for one chunk.
  using Codes = Vector<unsigned, kNibbles ? 4 : 4 * kInstructions>;

  // Those for word i % 4 of instruction i / 4. docs/quantized.md has the order of the nibbles.
  static JC_DEVICE unsigned pair(const Codes& codes, int i) {
    return kNibbles ? codes[i / 8 * 2 + i % 2] >> (i % 8 / 2 * 4) : codes[i];
  }

  // Finds a lane's codes and scales in a stage.
  class Reader {
   public:
    JC_DEVICE Reader(unsigned warp_row, unsigned lane) : column_(warp_row / kParts), lane_(lane) {}

    JC_DEVICE Codes codes(SharedAddress stage, int chunk) const {
      const auto start = [&](unsigned half) {
        return stage + kCodesStart + part(half) * kCodeBytes;
      };
      if constexpr (kNibbles) {
        const unsigned half = lane_ / 8 % 2;
        return load_matrices_from_stage(start(half) + (2 * chunk + lane_ / 16) * kBoxLine +
                                        (column(half) + lane_ % 8) * 16);
      } else {
        Codes found;
        JC_UNROLL
        for (int i = 0; i < 4 * kInstructions; ++i) {
          const unsigned unit = (chunk * kInstructions + i / 4) ^ lane_ / 4;
          const unsigned line = column(i % 2) + lane_ / 4;
          found[i] = load_from_stage<Uint16>(start(i % 2) + line * ByteTile::kLineBytes +
                                             unit * 16 + i % 4 / 2 * 8 + lane_ % 4 * 2);
        }
        return found;
      }
    }

    JC_DEVICE Dequantizer<Element, Code, Scale> block(SharedAddress sides, int index,
                                                      unsigned half) const {
      const SharedAddress side = sides + part(half) * kSideBytes;
      const unsigned entry = index * kWidth + column(half) + lane_ / 4;
      return {load_from_stage<Scale>(side + entry * sizeof(Scale)),
              Config::kZeroPoints ? load_from_stage<Int8>(side + kZerosStart + entry) : 0};
    }

   private:
    static JC_DEVICE unsigned part(unsigned half) { return kParts == 2 ? half : 0; }

    // The first of a half's 8.
    JC_DEVICE unsigned column(unsigned half) const {
      return column_ + (kParts == 2 ? 0 : 8 * half);
    }

    unsigned column_;
    unsigned lane_;
  };
};

}  // namespace jc
