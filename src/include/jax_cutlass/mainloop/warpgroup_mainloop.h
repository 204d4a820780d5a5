// In Hopper's mainloop, one thread loads stages with TMA, and warpgroups multiply them with wgmma.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warpgroup_mma.h"
#include "jax_cutlass/mainloop/stage_ring.h"
#include "jax_cutlass/mainloop/tma_operand.h"
#include "jax_cutlass/tile/row_index.h"
#include "jax_cutlass/tile/schedule.h"

namespace jc {

// Config gives Element, the tile (kTileM, kTileN), kKMajorA, kKMajorB, kStages and kCluster. A
// cluster's blocks lie one below the other, and share B. B is kParts operands side by side.
//
// With ragged K, a group may end anywhere in the operands. Each tensor map then describes a batch
// of windows of kTileK values, of which one starts at every value of K. The last stage begins
// before its window, so that TMA fills in zeros there and never reads what follows the end.
template <class Config, int kParts, class Schedule>
struct WarpgroupMainloop {
  using Element = typename Config::Element;
  using TileA = SwizzledTile<Element, Config::kTileM, Config::kKMajorA>;
  using TileB = SwizzledTile<Element, Config::kTileN, Config::kKMajorB>;
  using PartB = SwizzledTile<Element, Config::kTileN / kParts, Config::kKMajorB>;
  static constexpr int kTileK = TileA::kTileK;
  static constexpr int kStageBytes = TileA::kBytes + TileB::kBytes;
  using Ring = StageRing<Config::kStages, kStageBytes, Config::kCluster>;
  static constexpr int kSharedBytes = Ring::kBytes;

  struct Operands {
    TmaOperand<Element> a;
    TmaOperand<Element> b[kParts];
    // TMA is slow at filling lines with zeros, so A's box ends where a short matrix does. The rest
    // of the stage keeps stale values, which reach only rows that are not stored.
    int transaction_bytes;
    RowIndex row_index;  // Only mainloop/gathering_mainloop.h reads it.

    template <class Visit>
    JC_DEVICE void for_each(Visit visit) const {
      visit(a);
      for (const auto& part : b) visit(part);
    }
  };

  // If K is empty, one stage from outside the operands gives the zeros. Clearing the accumulators
  // in any other way would make ptxas serialise the wgmma instructions.
  static JC_DEVICE int steps(const Work& work) {
    const int steps = (work.k_extent + kTileK - 1) / kTileK;
    return Schedule::kRagged ? max_of(steps, 1) : steps;
  }

  static JC_DEVICE void load(const Operands& operands, const Work& work, int rank, Ring& ring) {
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      const Source a = source<TileA>(work, step);
      const Source b = source<TileB>(work, step);
      ring.wait_until_empty();
      const SharedAddress barrier = ring.expect_transaction(operands.transaction_bytes);
      operands.a.template load<TileA, 1>(ring.data(), barrier, a.batch, work.window.row, a.k, 0);
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const SharedAddress target = ring.data() + TileA::kBytes + part * PartB::kBytes;
        operands.b[part].template load<PartB, Config::kCluster>(target, barrier, b.batch,
                                                                work.window.column, b.k, rank);
      }
    }
  }

  // Replaces `load` where TMA cannot reach an operand. Each of kThreads threads arrives at the full
  // barrier.
  template <int kThreads>
  static JC_DEVICE void load_unaligned(const Operands& operands, const Work& work, int thread,
                                       Ring& ring) {
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      const Source a = source<TileA>(work, step);
      const Source b = source<TileB>(work, step);
      float* stage = shared_memory() + ring.stage() * (kStageBytes / 4);
      ring.wait_until_empty();
      operands.a.template load_unaligned<TileA, kThreads>(stage, a.batch, work.window.row, a.k,
                                                          thread);
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        float* target = stage + (TileA::kBytes + part * PartB::kBytes) / 4;
        operands.b[part].template load_unaligned<PartB, kThreads>(target, b.batch,
                                                                  work.window.column, b.k, thread);
      }
      fence_proxy_async();
      ring.fill();
    }
  }

  // A warpgroup multiplies kMmasM times 64 rows, from `row` in the tile. It calls `issued` when it
  // has started its last instruction.
  template <int kMmasM, int kCount, class Issued>
  static JC_DEVICE void multiply(const Operands& /*operands*/, const Work& work, int row,
                                 unsigned lane, Ring& ring, float (&accum)[kMmasM][kCount],
                                 Issued issued) {
    if constexpr (TileA::kSuitsWgmma) {
      multiply_in_place(steps(work), row, lane, ring, accum, issued);
    } else {
      static_assert(kMmasM == 1 && !Config::kPingPong);
      multiply_through_registers(steps(work), row, lane, ring, accum[0]);
    }
    JC_UNROLL
    for (auto& registers : accum) fence_operands(registers);
  }

 protected:
  // Each 64 rows of a stage take this many wgmma instructions.
  static constexpr int kInstructions = kTileK / TileA::kMmaK;

  // Loads the thread's fragments of 64 rows of a 32-bit A, as wgmma takes them from registers.
  static JC_DEVICE void load_a_fragments(SharedAddress stage, int row, unsigned lane,
                                         Vector<unsigned, 4> (&a)[kInstructions]) {
    const unsigned first_row = row + thread_index() / kWarpSize % 4 * 16;
    if constexpr (TileA::kKMajor) {
      const SharedAddress line = stage + (first_row + lane % 16) * TileA::kLineBytes;
      JC_UNROLL
      for (int i = 0; i < kInstructions; ++i) {
        a[i] = ldmatrix_from_stage(line + ((2 * i + lane / 16) ^ lane % 8) * 16);
      }
    } else {
      // Neighbouring lines of a stage would meet in the same banks, so odd lanes read in another
      // order.
      const bool odd = lane % 2 != 0;
      JC_UNROLL
      for (int i = 0; i < 2 * kInstructions; ++i) {
        const auto read = [&](bool upper_k) {
          const unsigned k = lane % 4 + (upper_k ? 4 : 0);
          return load_from_stage<unsigned>(stage + i / 2 * TileA::kPeriodBytes +
                                           TileA::offset(first_row + lane / 4 + i % 2 * 8, k));
        };
        const unsigned first = read(odd);
        const unsigned second = read(!odd);
        fence_operand(a[i / 2][i % 2] = odd ? second : first);
        fence_operand(a[i / 2][i % 2 + 2] = odd ? first : second);
      }
    }
  }

  struct Source {
    BatchCoord batch;
    int k;
  };

  template <class Tile>
  static JC_DEVICE Source source(const Work& work, int step) {
    const int k = work.k + step * kTileK;
    if constexpr (!Schedule::kRaggedK) {
      return {work.operands, k};
    } else if constexpr (Tile::kKMajor) {  // kernel/group_transpose.h has made its stages.
      return {{{work.operands.index[0] + step}, 0}, work.k_extent > 0 ? 0 : kTileK};
    } else {
      return {{{static_cast<unsigned>(k)}, 0}, min_of(0, work.k_extent - (step + 1) * kTileK)};
    }
  }

 private:
  static JC_DEVICE void wait_for_stage(const Ring& ring) {
    ring.wait_until_full();
    // wgmma must see what cp.async wrote, for which the producer does not wait.
    if constexpr (Config::kGathersA || Config::kGathersB) fence_proxy_async();
  }

  template <int kMmasM, int kCount, class Issued>
  static JC_DEVICE void multiply_in_place(int steps, int row, unsigned lane, Ring& ring,
                                          float (&accum)[kMmasM][kCount], Issued issued) {
    unsigned previous = 0;
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps; ++step, ring.advance()) {
      wait_for_stage(ring);
      wgmma_fence();
      JC_UNROLL
      for (int i = 0; i < kInstructions; ++i) {
        JC_UNROLL
        for (int m = 0; m < kMmasM; ++m) {
          wgmma_async<Element, !TileA::kKMajor, !TileB::kKMajor>(
              accum[m], TileA::descriptor(ring.data(), row + m * kWgmmaM, i),
              TileB::descriptor(ring.data() + TileA::kBytes, 0, i), step > 0 || i > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();  // The step before this one is done, and its stage is free.
      if (step > 0) ring.release(previous, lane);
      previous = ring.stage();
    }
    issued();
    wgmma_wait<0>();
    ring.release(previous, lane);
  }

  // While one warpgroup reads its part of A, the other keeps the tensor cores busy.
  template <int kCount>
  static JC_DEVICE void multiply_through_registers(int steps, int row, unsigned lane, Ring& ring,
                                                   float (&accum)[kCount]) {
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps; ++step, ring.advance()) {
      wait_for_stage(ring);
      Vector<unsigned, 4> a[kInstructions];
      load_a_fragments(ring.data(), row, lane, a);
      wgmma_fence();
      JC_UNROLL
      for (int i = 0; i < kInstructions; ++i) {
        wgmma_async<Element>(accum, a[i], TileB::descriptor(ring.data() + TileA::kBytes, 0, i),
                             step > 0 || i > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      sync_warp();  // Every lane has read its part of A, so the next load may overwrite it.
      ring.release(ring.stage(), lane);
    }
  }
};

}  // namespace jc
