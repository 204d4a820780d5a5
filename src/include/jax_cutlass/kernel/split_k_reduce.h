// The second step of split-K: adds the partial sums, always in the order of K.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/output_op.h"

namespace jc {

// One thread for each element of the result. Config gives OutputOp, Reduction, kThreads, and
// Total: the type in which the parts are added.
template <class Config>
struct SplitKReduce {
  using OutputOp = typename Config::OutputOp;
  using Reduction = typename Config::Reduction;
  using Sum = typename OutputOp::Sum;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedFloats = 0;

  // Loads in flight for each thread: with so few threads, latency is the whole cost.
  static constexpr int kGroup = 16 / kWordsOf<Sum>;

  struct Params {
    const Sum* partials[OutputOp::kAccumulators];  // Dense, as [split][batch][row][column].
    unsigned elements;                             // In one split.
    int splits;
    Divisor columns;
    Divisor rows;
    BatchShape batch;
    typename OutputOp::Params output;
  };

  static JC_DEVICE Sum add_splits(const Params& params, const Sum* source) {
    const auto nothing = Reduction::template identity<Sum>();
    typename Config::Total total = nothing;
    for (int left = params.splits; left > 0; left -= kGroup) {
      Sum parts[kGroup];
      JC_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        parts[i] = i < left ? load_global<1>(source)[0] : nothing;
        source += params.elements;
      }
      JC_UNROLL
      for (const Sum part : parts) total = Reduction::combine(total, decltype(total){part});
    }
    return static_cast<Sum>(total);
  }

  static JC_DEVICE void run(const Params& params) {
    const unsigned element = block_index_x() * kThreads + thread_index();
    if (element >= params.elements) return;

    Vector<Sum, 1> sums[OutputOp::kAccumulators];
    JC_UNROLL
    for (int i = 0; i < OutputOp::kAccumulators; ++i) {
      sums[i][0] = add_splits(params, params.partials[i] + element);
    }
    const Division line = params.columns.divide(element);
    const Division matrix = params.rows.divide(line.quotient);
    const auto row = static_cast<int>(matrix.remainder);
    const auto column = static_cast<int>(line.remainder);
    const OutputOp op(params.output, params.batch.unravel(matrix.quotient));
    fetch_and_apply(op, row, column, sums);
  }
};

}  // namespace jc
