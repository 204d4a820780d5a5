// The second step of split-K adds the partial results, always in the same order.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/visitor.h"

namespace jc {

// A thread takes kWidth elements of the result, and one slice of the splits. A small result has
// several slices, so that all its loads are in flight at once.
//
// Config gives Visitor, Reduction, kThreads, kWidth and Total, which is the type in which partial
// results are added. If kIsFlat, the visitor only stores, and its output is as dense as a split.
template <class Config>
struct SplitKReduce {
  using Visitor = typename Config::Visitor;
  using Reduction = typename Config::Reduction;
  using Accumulator = typename Visitor::Accumulator;
  using Total = typename Config::Total;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kWidth = Config::kWidth;
  static constexpr int kParts = Visitor::kAccumulators;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedFloats = kWidth == 1 ? kParts * kThreads * kWordsOf<Total> : 0;
  static constexpr int kLoadsInFlight = max_of(8 / kWordsOf<Accumulator>, 4);
  static_assert(kWidth == 1 || Config::kIsFlat);

  // What a flat result needs comes first, in one line of the constant cache.
  struct Params {
    // They are dense, as [split][batch][row][column].
    const Accumulator* partials[kParts];
    unsigned elements;  // One split has this many.
    int splits;
    int slice_bits;  // There are 2 to this power slices. Vectors take only one.
    typename Visitor::Params visitor;
    Divisor columns;
    Divisor rows;
    BatchShape batch;
  };

  static JC_DEVICE void add_splits(const Params& params, const Accumulator* source, int slice,
                                   Total (&totals)[kWidth]) {
    const auto nothing = Reduction::template identity<Accumulator>();
    const int slices = kWidth == 1 ? 1 << params.slice_bits : 1;
    source += Offset{slice} * params.elements;
    JC_UNROLL
    for (Total& total : totals) total = nothing;
    JC_UNROLL_BY(1)
    for (int split = slice; split < params.splits;) {
      Vector<Accumulator, kWidth> parts[kLoadsInFlight];
      JC_UNROLL
      for (auto& part : parts) {
        JC_UNROLL
        for (int i = 0; i < kWidth; ++i) part[i] = nothing;
        if (split < params.splits) part = load_global<kWidth>(source);
        source += Offset{slices} * params.elements;
        split += slices;
      }
      JC_UNROLL
      for (const auto& part : parts) {
        JC_UNROLL
        for (int i = 0; i < kWidth; ++i) totals[i] = Reduction::combine(totals[i], Total{part[i]});
      }
    }
  }

  // Gives the first slice's threads the sums over all slices. Slices lie `width` threads apart.
  static JC_DEVICE void add_slices(int width, Total (&totals)[kParts][kWidth]) {
    const auto place = [](int part, int thread) {
      return shared_memory() + (part * kThreads + thread) * kWordsOf<Total>;
    };
    JC_UNROLL
    for (int part = 0; part < kParts; ++part)
      store_shared<1, Total>(place(part, thread_index()), {{totals[part][0]}});
    sync_block();  // Every slice has stored its sums.
    if (thread_index() >= width) return;
    JC_UNROLL_BY(8)
    for (int other = thread_index() + width; other < kThreads; other += width) {
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const auto* theirs = reinterpret_cast<const Total*>(place(part, other));
        totals[part][0] = Reduction::combine(totals[part][0], load_shared<1>(theirs)[0]);
      }
    }
  }

  static JC_DEVICE void run(const Params& params) {
    const int bits = kWidth == 1 ? params.slice_bits : 0;
    const int width = kThreads >> bits;
    const int slice = (thread_index() << bits) / kThreads;
    const unsigned element = (block_index_x() * width + (thread_index() & (width - 1))) * kWidth;
    const bool is_inside = element < params.elements;

    Total totals[kParts][kWidth];
    JC_UNROLL
    for (int part = 0; part < kParts; ++part)
      add_splits(params, params.partials[part] + (is_inside ? element : 0), slice, totals[part]);
    if constexpr (kWidth == 1) {
      if (bits > 0) add_slices(width, totals);
    }
    if (!is_inside || slice > 0) return;

    Vector<Accumulator, kWidth> accum[kParts];
    JC_UNROLL
    for (int i = 0; i < kParts * kWidth; ++i)
      accum[i / kWidth][i % kWidth] = static_cast<Accumulator>(totals[i / kWidth][i % kWidth]);
    if constexpr (Config::kIsFlat) {
      const Visitor visitor(params.visitor, BatchCoord{});
      const auto results = visitor.visit(accum, typename Visitor::template Inputs<kWidth>{});
      visitor.for_each_output([&](const auto& output) {
        output.template store_clipped<kWidth>(0, element, element + kWidth, results.values);
      });
    } else {
      const Division line = params.columns.divide(element);
      const Division matrix = params.rows.divide(line.quotient);
      const Visitor visitor(params.visitor, params.batch.unravel(matrix.quotient));
      visit_single_vector(visitor, static_cast<int>(matrix.remainder),
                          static_cast<int>(line.remainder), accum);
    }
  }
};

}  // namespace jc
