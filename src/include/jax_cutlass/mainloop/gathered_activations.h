// The producer warpgroup gathers the activations of mainloop/dequantizing_mainloop.h by a row
// index.
#pragma once

#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/mainloop/tma_operand.h"
#include "jax_cutlass/tile/row_index.h"
#include "jax_cutlass/tile/schedule.h"

namespace jc {

// A stage starts with kChunks swizzled tiles, each of which has a line for each row. Eight threads
// copy one line, and each of them holds the entry for one of their passes over the lines.
template <class Element, class Chunk, int kChunks>
class GatheredActivations {
  static constexpr int kUnit = TmaOperand<Element>::kUnit;
  static constexpr int kLineUnits = Chunk::kLine / kUnit;
  static constexpr int kPassLines = 4 * kWarpSize / kLineUnits;
  static constexpr int kPasses = Chunk::kOuter / kPassLines;

 public:
  JC_DEVICE GatheredActivations(const TmaOperand<Element>& table, const RowIndex& index,
                                const Work& work, int thread)
      : table_(table), index_(index), thread_(thread) {
    static_assert(kPasses <= kLineUnits);
    const int line = min_of(thread % kLineUnits, kPasses - 1) * kPassLines + thread / kLineUnits;
    const int row = work.window.column + line;
    entry_ = row < work.window.columns ? index.load(row) : RowIndex::kNoRow;
  }

  // Fills the stage from `k` on. Without kAsync, the table may start at any address.
  template <bool kAsync>
  JC_DEVICE void load(float* stage, int k) const {
    const int line = thread_ / kLineUnits;
    float* own = stage + (line * kLineUnits + (thread_ ^ line) % kLineUnits) * kVectorWidth;
    k += thread_ % kLineUnits * kUnit;
    JC_UNROLL_BY(1)
    for (int pass = 0; pass < kPasses; ++pass, own += kPassLines * Chunk::kLineBytes / 4) {
      const auto entry = static_cast<int>(shfl_sync<kLineUnits>(entry_, pass));
      const Element* row = table_.matrices.data + entry * table_.matrices.stride + k;
      JC_UNROLL_BY(kAsync ? kChunks : 1)
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const bool valid = index_.has(entry) && k + chunk * Chunk::kLine < table_.extent.contiguous;
        copy<kAsync>(own + chunk * Chunk::kBytes / 4, row + chunk * Chunk::kLine, valid);
      }
    }
  }

 private:
  template <bool kAsync>
  static JC_DEVICE void copy(float* target, const Element* source, bool valid) {
    if constexpr (kAsync) {
      cp_async<kVectorWidth>(target, reinterpret_cast<const float*>(source), valid);
    } else {
      Vector<Element, kUnit> values{};
      JC_UNROLL
      for (int i = 0; i < kUnit; ++i) values[i] = valid ? load_global<1>(source + i)[0] : Element{};
      store_shared(target, reinterpreted<Vector<float, kVectorWidth>>(values));
    }
  }

  const TmaOperand<Element>& table_;
  const RowIndex& index_;
  int thread_;
  unsigned entry_;
};

}  // namespace jc
