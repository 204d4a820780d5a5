// This is the second half of a staged epilogue: shared storage -> sum over K-partitions -> visitor.
#pragma once

#include "jax_cutlass/epilogue/skewed_tile_reader.h"
#include "jax_cutlass/epilogue/visitor.h"

namespace jc {

template <class T, int kWidth>
JC_DEVICE Vector<T, kWidth> swap_pairs(const Vector<T, kWidth>& values) {
  Vector<T, kWidth> swapped;
  JC_UNROLL
  for (int i = 0; i < kWidth; ++i) swapped[i] = values[i ^ 1];
  return swapped;
}

// Visits the subtile that is in the storage. The accumulators of a weight pair lie side
// by side there. If kSwapped, neighbouring columns were swapped as they were staged.
//
// A branch on each row exposes its latency, so a subtile whose rows are all inside the matrix takes
// several rows at a time without a predicate. Where few warps are resident, kUnpredicated says how
// many. If it is zero, the visitor's kPrefetchRows does.
template <class Storage, int kThreads, bool kSwapped, int kUnpredicated = 0,
          class Reduction = Addition>
class SubtileWriter {
 public:
  // All kThreads threads call it together.
  template <class Visitor>
  static JC_DEVICE void run(const Visitor& visitor, const Storage& storage, int thread,
                            OutputWindow window) {
    constexpr int kWidth = kVectorWidth / kWordsOf<typename Visitor::Accumulator>;
    const bool whole = window.rows - window.row >= Storage::kRows;
    if constexpr (kUnpredicated > 0) {
      if (!whole) return visit_rows<1, 1, true>(visitor, storage, thread, window);
      if (visitor.takes_vectors(window.columns)) {
        visit_rows<kWidth, kUnpredicated, false>(visitor, storage, thread, window);
      } else {
        visit_rows<1, kUnpredicated, false>(visitor, storage, thread, window);
      }
    } else {
      constexpr int kRows = Visitor::kPrefetchRows;
      if (!visitor.takes_vectors(window.columns))
        return visit_rows<1, kRows, true>(visitor, storage, thread, window);
      if constexpr (kRows > 1) {
        if (whole) return visit_rows<kWidth, kRows, false>(visitor, storage, thread, window);
      }
      visit_rows<kWidth, 1, true>(visitor, storage, thread, window);
    }
  }

 private:
  template <int kWidth, class Reader>
  static JC_DEVICE auto sum_slices(const Reader& reader, int c, int s, int part) {
    auto accum = reader.load(0, c, s, part);
    JC_UNROLL
    for (int v = 0; v < kWidth; ++v) accum[v] = Reduction::finished(accum[v]);
    JC_UNROLL
    for (int slice = 1; slice < Storage::kSlices; ++slice) {
      const auto more = reader.load(slice, c, s, part);
      JC_UNROLL
      for (int v = 0; v < kWidth; ++v) accum[v] = Reduction::combine(accum[v], more[v]);
    }
    if constexpr (kSwapped && kWidth > 1) accum = swap_pairs(accum);
    return accum;
  }

  template <int kWidth, int kRows, bool kPredicated, class Visitor>
  static JC_DEVICE void visit_rows(const Visitor& visitor, const Storage& storage, int thread,
                                   OutputWindow window) {
    constexpr int kParts = Visitor::kAccumulators;
    using Accumulator = typename Visitor::Accumulator;
    using Inputs = typename Visitor::template Inputs<kWidth>;
    using Reader = SkewedTileReader<Storage, kThreads, kWidth, kParts, Accumulator>;
    constexpr int kBatchRows = min_of(kRows, Reader::Map::kIterationsStrided);
    if (!Reader::Map::is_active(thread)) return;
    const Reader reader(storage, thread);
    JC_UNROLL_BY(1)
    for (int c = 0; c < Reader::Map::kIterationsContiguous; ++c) {
      const int column = window.column + (reader.column(c) ^ (kSwapped && kWidth == 1 ? 1 : 0));
      if (column >= window.columns) continue;
      const auto row = [&](int s) { return window.row + reader.row(s); };
      const Inputs common = load_inputs<false, kWidth>(visitor, 0, column, Inputs{});
      JC_UNROLL_BY(1)
      for (int s = 0; s < Reader::Map::kIterationsStrided; s += kBatchRows) {
        if (kPredicated && row(s) >= window.rows) break;
        Inputs inputs[kBatchRows];
        JC_UNROLL
        for (int g = 0; g < kBatchRows; ++g) {
          const int inside = kPredicated ? min_of(row(s + g), window.rows - 1) : row(s + g);
          // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it loses the value of kBatchRows.
          inputs[g] = load_inputs<true, kWidth>(visitor, inside, column, common);
        }
        JC_UNROLL
        for (int g = 0; g < kBatchRows; ++g) {
          Vector<Accumulator, kWidth> accum[kParts];
          JC_UNROLL
          for (int part = 0; part < kParts; ++part) {
            accum[part] = sum_slices<kWidth>(reader, c, s + g, part);
          }
          if (!kPredicated || row(s + g) < window.rows) {
            store_outputs(visitor, row(s + g), column, visitor.visit(accum, inputs[g]));
          }
        }
      }
    }
  }
};

}  // namespace jc
