// The second step of split-K adds the partial results, always in the order of K.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/visitor.h"

namespace jc {

// Each thread takes one element of the result. Config gives Visitor, Reduction, kThreads, and
// Total, which is the type in which the partial results are added.
template <class Config>
struct SplitKReduce {
  using Visitor = typename Config::Visitor;
  using Reduction = typename Config::Reduction;
  using Accumulator = typename Visitor::Accumulator;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedFloats = 0;

  // With so few threads latency is the whole cost, so each keeps 64 bytes of loads in flight.
  static constexpr int kLoadsInFlight = 16 / kWordsOf<Accumulator>;

  struct Params {
    // They are dense, as [split][batch][row][column].
    const Accumulator* partials[Visitor::kAccumulators];
    unsigned elements;  // One split has this many.
    int splits;
    Divisor columns;
    Divisor rows;
    BatchShape batch;
    typename Visitor::Params visitor;
  };

  static JC_DEVICE Accumulator add_splits(const Params& params, const Accumulator* source) {
    const auto nothing = Reduction::template identity<Accumulator>();
    typename Config::Total total = nothing;
    for (int left = params.splits; left > 0; left -= kLoadsInFlight) {
      Accumulator parts[kLoadsInFlight];
      JC_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        parts[i] = i < left ? load_global<1>(source)[0] : nothing;
        source += params.elements;
      }
      JC_UNROLL
      for (const Accumulator part : parts) total = Reduction::combine(total, decltype(total){part});
    }
    return static_cast<Accumulator>(total);
  }

  static JC_DEVICE void run(const Params& params) {
    const unsigned element = block_index_x() * kThreads + thread_index();
    if (element >= params.elements) return;

    Vector<Accumulator, 1> accum[Visitor::kAccumulators];
    JC_UNROLL
    for (int i = 0; i < Visitor::kAccumulators; ++i) {
      accum[i][0] = add_splits(params, params.partials[i] + element);
    }
    const Division line = params.columns.divide(element);
    const Division matrix = params.rows.divide(line.quotient);
    const Visitor visitor(params.visitor, params.batch.unravel(matrix.quotient));
    visit_single_vector(visitor, static_cast<int>(matrix.remainder),
                        static_cast<int>(line.remainder), accum);
  }
};

}  // namespace jc
