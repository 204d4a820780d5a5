// Each row of the result is a weighted sum of a table's rows, such as a token's experts' outputs.
// One thread adds all the terms of its elements in their order, so nothing needs an atomic.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/visitor.h"
#include "jax_cutlass/tile/row_index.h"

namespace jc {

// Config gives Element, Weight and Output, which are floats of 16 or 32 bits; kThreads; kWeighted;
// kHasStarts; and kTerms, which is how many terms a thread loads at once.
template <class Config>
struct RowSum {
  using Element = typename Config::Element;
  using Output = typename Config::Output;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedFloats = 0;
  static constexpr int kTerms = Config::kTerms;
  // A thread takes this many adjacent columns, which are one vector of the wider type.
  static constexpr int kWidth = 16 / max_of(sizeof(Element), sizeof(Output));

  struct Params {
    const Element* table;
    RowIndex terms;  // A term outside the table is left out, whatever its weight.
    const typename Config::Weight* weights;
    const int* starts;  // Row i has the terms from starts[i] to before starts[i + 1].
    Output* result;
    int row_terms;  // Without starts, each row has this many.
    int columns;
    unsigned vectors;
    Divisor row_vectors;
  };

  template <int kCount>
  static JC_DEVICE void sum(const Params& params, int row, int column) {
    int first = row * params.row_terms;
    int end = first + params.row_terms;
    if constexpr (Config::kHasStarts) {
      first = load_global<1>(params.starts + row)[0];
      end = load_global<1>(params.starts + row + 1)[0];
    }
    Vector<float, kCount> total{};
    JC_UNROLL_BY(1)
    for (; first < end; first += kTerms) {
      int entries[kTerms];
      float weights[kTerms];
      JC_UNROLL
      for (int i = 0; i < kTerms; ++i) {
        const int term = min_of(first + i, end - 1);
        entries[i] = params.terms.load(term);
        weights[i] = Config::kWeighted ? to_float(load_global<1>(params.weights + term)[0]) : 1.0F;
      }
      Vector<Element, kCount> values[kTerms] = {};
      JC_UNROLL
      for (int i = 0; i < kTerms; ++i) {
        if (first + i < end && params.terms.has(entries[i])) {
          values[i] =
              load_global<kCount>(params.table + Offset{entries[i]} * params.columns + column);
        } else {
          weights[i] = 0;
        }
      }
      JC_UNROLL
      for (int i = 0; i < kTerms * kCount; ++i) {
        float& own = total[i % kCount];
        own = multiply_add(to_float(values[i / kCount][i % kCount]), weights[i / kCount], own);
      }
    }
    store_global(params.result + Offset{row} * params.columns + column, narrowed<Output>(total));
  }

  static JC_DEVICE void run(const Params& params) {
    const unsigned vector = block_index_x() * kThreads + thread_index();
    if (vector >= params.vectors) return;
    const Division place = params.row_vectors.divide(vector);
    const auto row = static_cast<int>(place.quotient);
    if (is_vectorizable<kWidth>(params.table, 0, params.columns) &&
        is_vectorizable<kWidth>(params.result, 0, 0)) {
      return sum<kWidth>(params, row, static_cast<int>(place.remainder) * kWidth);
    }
    JC_UNROLL_BY(1)
    for (auto column = static_cast<int>(place.remainder); column < params.columns;
         column += static_cast<int>(params.row_vectors.value)) {
      sum<1>(params, row, column);
    }
  }
};

}  // namespace jc
