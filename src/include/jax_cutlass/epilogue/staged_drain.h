// The second half of an epilogue: shared storage -> sum over K-partitions -> output operator.
#pragma once

#include "jax_cutlass/epilogue/output_op.h"
#include "jax_cutlass/epilogue/skewed_tile_reader.h"

namespace jc {

template <class T, int kWidth>
JC_DEVICE Vector<T, kWidth> swap_pairs(const Vector<T, kWidth>& values) {
  Vector<T, kWidth> swapped;
  JC_UNROLL
  for (int i = 0; i < kWidth; ++i) swapped[i] = values[i ^ 1];
  return swapped;
}

// The accumulators of a pair of weights lie side by side in the storage. If kSwapped, neighbouring
// columns were staged exchanged.
//
// A branch on each row leaves its latency exposed, so a tile whose rows are all inside takes
// several at a time without one. Where few warps are resident, kUnguarded says how many. With zero,
// it is as many as the operator fetches ahead.
template <class Storage, int kThreads, bool kSwapped, int kUnguarded = 0,
          class Reduction = Addition>
class StagedDrain {
 public:
  template <class OutputOp>
  static JC_DEVICE void run(const OutputOp& op, const Storage& storage, int thread,
                            OutputWindow window) {
    constexpr int kWidth = kVectorWidth / kWordsOf<typename OutputOp::Sum>;
    const bool whole = window.rows - window.row >= Storage::kRows;
    if constexpr (kUnguarded > 0) {
      if (!whole) return drain<1, 1, true>(op, storage, thread, window);
      if (op.takes_vectors(window.columns)) {
        drain<kWidth, kUnguarded, false>(op, storage, thread, window);
      } else {
        drain<1, kUnguarded, false>(op, storage, thread, window);
      }
    } else {
      constexpr int kRows = OutputOp::kFetchAhead;
      if (!op.takes_vectors(window.columns))
        return drain<1, kRows, true>(op, storage, thread, window);
      if constexpr (kRows > 1) {
        if (whole) return drain<kWidth, kRows, false>(op, storage, thread, window);
      }
      drain<kWidth, 1, true>(op, storage, thread, window);
    }
  }

 private:
  template <int kWidth, class Reader>
  static JC_DEVICE auto total(const Reader& reader, int c, int s, int part) {
    auto sums = reader.load(0, c, s, part);
    JC_UNROLL
    for (int v = 0; v < kWidth; ++v) sums[v] = Reduction::finished(sums[v]);
    JC_UNROLL
    for (int slice = 1; slice < Storage::kSlices; ++slice) {
      const auto more = reader.load(slice, c, s, part);
      JC_UNROLL
      for (int v = 0; v < kWidth; ++v) sums[v] = Reduction::combine(sums[v], more[v]);
    }
    if constexpr (kSwapped && kWidth > 1) sums = swap_pairs(sums);
    return sums;
  }

  template <int kWidth, int kRows, bool kGuarded, class OutputOp>
  static JC_DEVICE void drain(const OutputOp& op, const Storage& storage, int thread,
                              OutputWindow window) {
    constexpr int kParts = OutputOp::kAccumulators;
    using Sum = typename OutputOp::Sum;
    using Reader = SkewedTileReader<Storage, kThreads, kWidth, kParts, Sum>;
    constexpr int kGroup = min_of(kRows, Reader::Map::kIterationsStrided);
    if (!Reader::Map::is_active(thread)) return;
    const Reader reader(storage, thread);
    JC_UNROLL_BY(1)
    for (int c = 0; c < Reader::Map::kIterationsContiguous; ++c) {
      const int column = window.column + (reader.column(c) ^ (kSwapped && kWidth == 1 ? 1 : 0));
      if (column >= window.columns) continue;
      const auto row = [&](int s) { return window.row + reader.row(s); };
      const auto common = op.template fetch_column<kWidth>(column);
      JC_UNROLL_BY(1)
      for (int s = 0; s < Reader::Map::kIterationsStrided; s += kGroup) {
        if (kGuarded && row(s) >= window.rows) break;
        typename OutputOp::template Fetched<kWidth> fetched[kGroup];
        JC_UNROLL
        for (int g = 0; g < kGroup; ++g) {
          const int inside = kGuarded ? min_of(row(s + g), window.rows - 1) : row(s + g);
          // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it loses the value of kGroup.
          fetched[g] = op.template fetch_row<kWidth>(inside, column, common);
        }
        JC_UNROLL
        for (int g = 0; g < kGroup; ++g) {
          Vector<Sum, kWidth> sums[kParts];
          JC_UNROLL
          for (int part = 0; part < kParts; ++part) {
            sums[part] = total<kWidth>(reader, c, s + g, part);
          }
          if (!kGuarded || row(s + g) < window.rows) op.apply(row(s + g), column, sums, fetched[g]);
        }
      }
    }
  }
};

}  // namespace jc
