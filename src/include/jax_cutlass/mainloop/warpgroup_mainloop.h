// Hopper's mainloop: one thread loads stages with TMA, and warpgroups multiply them with wgmma.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warpgroup_mma.h"
#include "jax_cutlass/mainloop/mapped_operand.h"
#include "jax_cutlass/mainloop/stage_ring.h"
#include "jax_cutlass/tile/schedule.h"

namespace jc {

// Config gives Element, the tile (kRows, kColumns), kKContiguousA, kKContiguousB, kStages and
// kCluster. A cluster's blocks lie one below the other, and share B. B is kParts operands side by
// side.
//
// With a ragged depth, K may end anywhere in the operands. Each then is mapped as a batch of
// windows, one stage deep, of which one starts at every value of K. The last stage begins before
// its window, so that TMA fills in zeros there and never reads what follows the end.
template <class Config, int kParts, class Schedule>
struct WarpgroupMainloop {
  using Element = typename Config::Element;
  using TileA = SwizzledTile<Element, Config::kRows, Config::kKContiguousA>;
  using TileB = SwizzledTile<Element, Config::kColumns, Config::kKContiguousB>;
  using PartB = SwizzledTile<Element, Config::kColumns / kParts, Config::kKContiguousB>;
  static constexpr int kDepth = TileA::kDepth;
  static constexpr int kStageBytes = TileA::kBytes + TileB::kBytes;
  using Ring = StageRing<Config::kStages, kStageBytes, Config::kCluster>;
  static constexpr int kSharedBytes = Ring::kBytes;

  struct Operands {
    MappedOperand<Element> a;
    MappedOperand<Element> b[kParts];
    // TMA is slow at filling lines with zeros, so A's box ends where a short matrix does. The rest
    // of the stage keeps stale values, which reach only rows that are not stored.
    int copied_bytes;

    template <class Visit>
    JC_DEVICE void for_each(Visit visit) const {
      visit(a);
      for (const auto& part : b) visit(part);
    }
  };

  // Without depth, one stage from outside the operands gives the zeros. Setting the sums in any
  // other way would make every wgmma wait for the one before it.
  static JC_DEVICE int steps(const Work& work) {
    const int steps = (work.depth + kDepth - 1) / kDepth;
    return Schedule::kRagged ? max_of(steps, 1) : steps;
  }

  static JC_DEVICE void load(const Operands& operands, const Work& work, int rank, Ring& ring) {
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      const Source a = source<TileA>(work, step);
      const Source b = source<TileB>(work, step);
      ring.wait_until_empty();
      const SharedAddress barrier = ring.expect_copies(operands.copied_bytes);
      operands.a.template load<TileA, 1>(ring.data(), barrier, a.batch, work.window.row, a.k, 0);
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const SharedAddress target = ring.data() + TileA::kBytes + part * PartB::kBytes;
        operands.b[part].template load<PartB, Config::kCluster>(target, barrier, b.batch,
                                                                work.window.column, b.k, rank);
      }
    }
  }

  // In place of `load`, by kThreads threads that each arrive at the ring.
  template <int kThreads>
  static JC_DEVICE void gather(const Operands& operands, const Work& work, int thread, Ring& ring) {
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      const Source a = source<TileA>(work, step);
      const Source b = source<TileB>(work, step);
      float* stage = shared_memory() + ring.stage() * (kStageBytes / 4);
      ring.wait_until_empty();
      operands.a.template gather<TileA, kThreads>(stage, a.batch, work.window.row, a.k, thread);
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        float* target = stage + (TileA::kBytes + part * PartB::kBytes) / 4;
        operands.b[part].template gather<PartB, kThreads>(target, b.batch, work.window.column, b.k,
                                                          thread);
      }
      publish_stores();
      ring.fill();
    }
  }

  // A warpgroup multiplies kBands times 64 rows, from `row` in the tile. It calls `issued` when it
  // has started its last instruction.
  template <int kBands, int kCount, class Issued>
  static JC_DEVICE void multiply(const Operands& /*operands*/, const Work& work, int row,
                                 unsigned lane, Ring& ring, float (&sums)[kBands][kCount],
                                 Issued issued) {
    if constexpr (TileA::kSuitsWgmma) {
      multiply_in_place(steps(work), row, lane, ring, sums, issued);
    } else {
      static_assert(kBands == 1 && !Config::kPingPong);
      multiply_through_registers(steps(work), row, lane, ring, sums[0]);
    }
    JC_UNROLL
    for (auto& band : sums) pin_sums(band);
  }

 protected:
  static constexpr int kInstructions = kDepth / TileA::kStepDepth;  // For a band, in one stage.

  // The thread's part of 64 rows of a 32-bit A, as wgmma takes it from registers.
  static JC_DEVICE void read_rows(SharedAddress stage, int row, unsigned lane,
                                  Vector<unsigned, 4> (&a)[kInstructions]) {
    const unsigned first_row = row + thread_index() / kWarpSize % 4 * 16;
    if constexpr (TileA::kKContiguous) {
      const SharedAddress line = stage + (first_row + lane % 16) * TileA::kLineBytes;
      JC_UNROLL
      for (int i = 0; i < kInstructions; ++i) {
        a[i] = load_matrices_from_stage(line + ((2 * i + lane / 16) ^ lane % 8) * 16);
      }
    } else {
      // Neighbouring lines of a stage would meet in the same banks, so odd lanes read in another
      // order.
      const bool odd = lane % 2 != 0;
      JC_UNROLL
      for (int i = 0; i < 2 * kInstructions; ++i) {
        const auto read = [&](bool deeper) {
          const unsigned k = lane % 4 + (deeper ? 4 : 0);
          return load_from_stage<unsigned>(stage + i / 2 * TileA::kPeriodBytes +
                                           TileA::offset(first_row + lane / 4 + i % 2 * 8, k));
        };
        const unsigned first = read(odd);
        const unsigned second = read(!odd);
        pin_word(a[i / 2][i % 2] = odd ? second : first);
        pin_word(a[i / 2][i % 2 + 2] = odd ? first : second);
      }
    }
  }

 private:
  struct Source {
    BatchCoord batch;
    int k;
  };

  template <class Tile>
  static JC_DEVICE Source source(const Work& work, int step) {
    const int k = work.k + step * kDepth;
    if constexpr (!Schedule::kRaggedDepth) {
      return {work.operands, k};
    } else if constexpr (Tile::kKContiguous) {  // kernel/group_transpose.h has made its stages.
      return {{{work.operands.index[0] + step}, 0}, work.depth > 0 ? 0 : kDepth};
    } else {
      return {{{static_cast<unsigned>(k)}, 0}, min_of(0, work.depth - (step + 1) * kDepth)};
    }
  }

  template <int kBands, int kCount, class Issued>
  static JC_DEVICE void multiply_in_place(int steps, int row, unsigned lane, Ring& ring,
                                          float (&sums)[kBands][kCount], Issued issued) {
    unsigned previous = 0;
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      open_mma_group();
      JC_UNROLL
      for (int i = 0; i < kInstructions; ++i) {
        JC_UNROLL
        for (int band = 0; band < kBands; ++band) {
          start_mma<Element, !TileA::kKContiguous, !TileB::kKContiguous>(
              sums[band], TileA::descriptor(ring.data(), row + band * kMmaRows, i),
              TileB::descriptor(ring.data() + TileA::kBytes, 0, i), step > 0 || i > 0);
        }
      }
      commit_mma_group();
      wait_for_mma<1>();  // The step before this one is done, and its stage is free.
      if (step > 0) ring.release(previous, lane);
      previous = ring.stage();
    }
    issued();
    wait_for_mma<0>();
    ring.release(previous, lane);
  }

  // While one warpgroup reads its part of A, the other keeps the tensor cores busy.
  template <int kCount>
  static JC_DEVICE void multiply_through_registers(int steps, int row, unsigned lane, Ring& ring,
                                                   float (&sums)[kCount]) {
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      Vector<unsigned, 4> a[kInstructions];
      read_rows(ring.data(), row, lane, a);
      open_mma_group();
      JC_UNROLL
      for (int i = 0; i < kInstructions; ++i) {
        start_mma<Element>(sums, a[i], TileB::descriptor(ring.data() + TileA::kBytes, 0, i),
                           step > 0 || i > 0);
      }
      commit_mma_group();
      wait_for_mma<0>();
      ring.release(ring.stage(), lane);
    }
  }
};

}  // namespace jc
