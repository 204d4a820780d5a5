// This is Hopper's mainloop for a ragged product of which one operand has a row index. TMA cannot
// gather, so the whole producer warpgroup copies those rows with cp.async, while one of its threads
// loads the other operand with TMA.
#pragma once

#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/mainloop/warpgroup_mainloop.h"

namespace jc {

// Config also gives kGathersA and kGathersB, of which one is set. The gathered rows are the lines
// of a stage: they run along M or N if the operand is K-major, and along a ragged K if it is not.
// cp.async does not round to TF32, so a float32 table must be rounded already. Its rows must be
// shorter than 4 GiB.
template <class Config, int kParts, class Schedule>
struct GatheringMainloop : WarpgroupMainloop<Config, kParts, Schedule> {
  using Base = WarpgroupMainloop<Config, kParts, Schedule>;
  using typename Base::Element;
  using typename Base::Operands;
  using typename Base::Ring;

  // Each of the producer's threads arrives at the full barrier, and so does TMA's announcement.
  static JC_DEVICE void gather(const Operands& operands, const Work& work, int thread, Ring& ring) {
    const TmaOperand<Element>& table = table_of(operands);
    const auto row_bytes = static_cast<unsigned>(table.matrices.stride * sizeof(Element));
    Entries entries(operands.row_index, work, thread);
    JC_UNROLL_BY(1)
    for (int step = 0; step < Base::steps(work); ++step, ring.advance()) {
      const int column = first_column(work, step, thread);
      const auto* first = reinterpret_cast<const char*>(table.matrices.data + column);
      entries.begin(step);
      ring.wait_until_empty();
      if (thread == 0) {
        const SharedAddress barrier = ring.expect_transaction(operands.transaction_bytes);
        for_each_other(operands, work, step, [&](const auto& other, int bytes, auto... at) {
          other.template load<OtherTile, 1>(ring.data() + bytes, barrier, at..., 0);
        });
      }
      JC_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const unsigned entry = entries.at(step, pass);
        const auto* source = reinterpret_cast<const float*>(first + Address{entry} * row_bytes);
        JC_UNROLL
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          const bool valid = operands.row_index.has(static_cast<int>(entry)) &&
                             column + chunk * Tile::kLine < table.extent.contiguous;
          cp_async<kVectorWidth>(target_of(ring, thread, chunk, pass),
                                 source + chunk * (Tile::kLineBytes / 4), valid);
        }
      }
      ring.fill_after_copies();
    }
  }

  template <int kThreads>
  static JC_DEVICE void load_unaligned(const Operands& operands, const Work& work, int thread,
                                       Ring& ring) {
    static_assert(kThreads == kProducerThreads);
    const TmaOperand<Element>& table = table_of(operands);
    JC_UNROLL_BY(1)
    for (int step = 0; step < Base::steps(work); ++step, ring.advance()) {
      ring.wait_until_empty();
      for_each_other(operands, work, step, [&](const auto& other, int bytes, auto... at) {
        other.template load_unaligned<OtherTile, kThreads>(stage_of(ring) + bytes / 4, at...,
                                                           thread);
      });
      JC_UNROLL_BY(1)
      for (int i = 0; i < kChunks * kPasses; ++i) {
        const int line = i % kPasses * kPassLines + thread / kLineUnits;
        const int entry = entry_of(operands.row_index, work, step, line);
        const int column = first_column(work, step, thread) + i / kPasses * Tile::kLine;
        Vector<Element, kUnit> values{};
        if (operands.row_index.has(entry) && column < table.extent.contiguous) {
          const Element* source = table.matrices.data + entry * table.matrices.stride + column;
          JC_UNROLL
          for (int j = 0; j < kUnit; ++j) values[j] = load_global<1>(source + j)[0];
        }
        store_shared(target_of(ring, thread, i / kPasses, i % kPasses),
                     reinterpreted<Vector<float, kVectorWidth>>(values));
      }
      fence_proxy_async();
      ring.fill();
    }
  }

 private:
  static constexpr bool kGathersA = Config::kGathersA;
  static_assert(kGathersA != Config::kGathersB && (kGathersA || kParts == 1));
  static_assert(Config::kCluster == 1);

  using Tile = Select<kGathersA, typename Base::TileA, typename Base::TileB>;
  using OtherTile = Select<kGathersA, typename Base::PartB, typename Base::TileA>;
  static_assert(Tile::kKMajor != Schedule::kRaggedK);

  static constexpr int kProducerThreads = 4 * kWarpSize;
  static constexpr int kUnit = TmaOperand<Element>::kUnit;
  static constexpr int kLineUnits = Tile::kLine / kUnit;
  // In one pass, the warpgroup copies this many lines.
  static constexpr int kPassLines = kProducerThreads / kLineUnits;
  static constexpr int kPasses = Tile::kChunkLines / kPassLines;
  static constexpr int kChunks = Tile::kOuter / Tile::kChunkLines;

  // Returns the row index's entry for a line of a stage.
  static JC_DEVICE int entry_of(const RowIndex& index, const Work& work, int step, int line) {
    if constexpr (Tile::kKMajor) {
      const int row = first_outer(work) + line;
      const int end = kGathersA ? work.window.rows : work.window.columns;
      return row < end ? index.load(row) : RowIndex::kNoRow;
    } else {
      // As in the other operand's windows, a short stage begins with zeros.
      const int k = step * Tile::kTileK;
      const int within = line + min_of(0, work.k_extent - k - Tile::kTileK);
      return within >= 0 ? index.load(work.k + k + within) : RowIndex::kNoRow;
    }
  }

  static JC_DEVICE int first_outer(const Work& work) {
    return kGathersA ? work.window.row : work.window.column;
  }

  // Returns the column of the table at which a thread's units start.
  static JC_DEVICE int first_column(const Work& work, int step, int thread) {
    const int first = Tile::kKMajor ? work.k + step * Tile::kTileK : first_outer(work);
    return first + thread % kLineUnits * kUnit;
  }

  static JC_DEVICE const TmaOperand<Element>& table_of(const Operands& operands) {
    return kGathersA ? operands.a : operands.b[0];
  }

  static JC_DEVICE float* stage_of(const Ring& ring) {
    return shared_memory() + ring.stage() * (Base::kStageBytes / 4);
  }

  // Returns where a thread's unit goes in one pass over one chunk.
  static JC_DEVICE float* target_of(const Ring& ring, int thread, int chunk, int pass) {
    const int line = thread / kLineUnits;
    const int own = (line * kLineUnits + ((thread ^ line) % kLineUnits)) * kVectorWidth;
    const int lines = chunk * Tile::kChunkLines + pass * kPassLines;
    return stage_of(ring) + own +
           ((kGathersA ? 0 : Base::TileA::kBytes) + lines * Tile::kLineBytes) / 4;
  }

  // Calls load(operand, its offset in the stage, batch, outer, k) for each part of the other
  // operand.
  template <class Load>
  static JC_DEVICE void for_each_other(const Operands& operands, const Work& work, int step,
                                       Load load) {
    const auto from = Base::template source<OtherTile>(work, step);
    JC_UNROLL
    for (int part = 0; part < kParts; ++part) {
      load(kGathersA ? operands.b[part] : operands.a,
           kGathersA ? Base::TileA::kBytes + part * OtherTile::kBytes : 0, from.batch,
           kGathersA ? work.window.column : work.window.row, from.k);
    }
  }

  // The lanes that share a line hold their entries for kSteps stages, and load those of the next
  // kSteps meanwhile. A K-major tile has the same entries in every stage.
  class Entries {
   public:
    JC_DEVICE Entries(const RowIndex& index, const Work& work, int thread)
        : index_(index), work_(work), thread_(thread), next_(load(0)), held_(next_) {}

    JC_DEVICE void begin(int step) {
      if (!Tile::kKMajor && step % kSteps == 0) {
        held_ = next_;
        next_ = load(step + kSteps);
      }
    }

    // Returns the entry of the thread's line in one pass.
    JC_DEVICE unsigned at(int step, int pass) const {
      const int slot = (Tile::kKMajor ? 0 : step % kSteps * kPasses) + pass;
      return shfl_sync<kLineUnits>(held_, slot);
    }

   private:
    static constexpr int kSteps = kLineUnits / kPasses;
    static_assert(kSteps > 0);

    JC_DEVICE int load(int first_step) const {
      const int slot = thread_ % kLineUnits;
      const int line = slot % kPasses * kPassLines + thread_ / kLineUnits;
      return entry_of(index_, work_, first_step + slot / kPasses, line);
    }

    const RowIndex& index_;
    const Work& work_;
    int thread_;
    unsigned next_;
    unsigned held_;
  };
};

}  // namespace jc
