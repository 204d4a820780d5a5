// The epilogue visitor, which decides what becomes of finished accumulators.
//
// A visitor is constructed from its Params and a BatchCoord, for one matrix of the batch. An
// epilogue loads the visitor's inputs, calls visit(accum, inputs) for vectors of elements, and
// stores the outputs. If the visitor has reducers (see reducer.h), each tile takes these steps:
//
//   begin   each reducer gives a state for each of the thread's rows or columns
//   visit   the outputs also hold the values for each reducer
//   reduce  the reducer adds those to the states
//   end     the threads that share a row or a column combine their states, and one stores that
//
// A visitor declares the following. VisitorBase has defaults for all but visit and takes_vectors.
//
//   Accumulator, kAccumulators     their type, and how many an element has (two for a weight pair)
//   kFlipDistance                  unless it is 0, columns form pairs that lie so far apart, and an
//                                  element's second accumulator is that of its pair's other column
//   kTablePeriod, kTablesRepeat    its matrix inputs then repeat after so many columns, and whether
//                                  each odd column of them equals the one before
//   Inputs<kWidth>                 a struct with kWidth values of each input
//   Outputs<kWidth>                a struct with kWidth values of each output and each reducer
//   States<kCount>                 a struct with kCount states of each reducer
//   for_each_input(f, structs...)  calls f(input, its member of each struct); see visitor_inputs.h
//   for_each_output(f, structs...) does the same with each OutputMatrix,
//   for_each_reducer(f, structs...) and this with each reducer
//   takes_vectors(columns)         whether they all allow 16-byte vectors along a row
//   is_skipped(params)             whether a kernel that reduces should return at once
//   kOutputs, kMatrixInputs        the number of outputs, and of inputs for which kIsMatrix holds
//   kRowStateWords                 the size of one state of each reducer that keeps the rows,
//   kColumnStateWords              and of each that keeps the columns
//   kPrefetchRows                  how many rows of inputs to load before the first is visited
//   kIgnoresCoords                 whether a dense batch may be visited as if it were one long row
//
// Python generates the FusedVisitor that applies a user's function.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/arithmetic.h"
#include "jax_cutlass/tile/tensor_ref.h"

namespace jc {

// The defaults describe a visitor that has no inputs, no outputs and no reducers.
struct VisitorBase {
  using Accumulator = float;
  static constexpr int kAccumulators = 1;
  static constexpr int kFlipDistance = 0;
  static constexpr int kTablePeriod = 0;
  static constexpr bool kTablesRepeat = false;
  static constexpr int kOutputs = 0;
  static constexpr int kMatrixInputs = 0;
  static constexpr int kRowStateWords = 0;
  static constexpr int kColumnStateWords = 0;
  static constexpr int kPrefetchRows = 4;
  static constexpr bool kIgnoresCoords = false;

  template <int kWidth>
  struct Inputs {};
  template <int kWidth>
  struct Outputs {};
  template <int kCount>
  struct States {};

  template <class Params>
  static JC_DEVICE bool is_skipped(const Params& /*params*/) {
    return false;
  }

  template <class F, class... Structs>
  JC_DEVICE void for_each_input(F /*f*/, Structs&... /*structs*/) const {}
  template <class F, class... Structs>
  JC_DEVICE void for_each_output(F /*f*/, Structs&... /*structs*/) const {}
  template <class F, class... Structs>
  JC_DEVICE void for_each_reducer(F /*f*/, Structs&... /*structs*/) const {}
};

template <class Visitor>
inline constexpr bool kReduces = Visitor::kRowStateWords + Visitor::kColumnStateWords > 0;

// Finishing makes a zero's sign independent of the tile, as only batch invariance needs. No
// batch-invariant kernel reduces, so those that do spare the instruction.
template <class Visitor, class Reduction, class T>
JC_DEVICE T finished(T accumulator) {
  if constexpr (kReduces<Visitor> && kIsSame<Reduction, Addition>) {
    return accumulator;
  } else {
    return Reduction::finished(accumulator);
  }
}

template <class Input>
inline constexpr bool kIsMatrix = Input::kByRow && Input::kByColumn;

// It holds for the input that is 0 in the first column of a flip's pair, and 1 in the second.
template <class Input>
inline constexpr bool kIsFlipIndex = false;

// Converts values to an output's type. 16-bit floats are rounded, and integers wrap around.
template <class T, class From, int kWidth>
JC_DEVICE Vector<T, kWidth> narrowed(const Vector<From, kWidth>& values) {
  if constexpr (kIsSame<T, From>) {
    return values;
  } else if constexpr (!kIsSame<From, float>) {
    Vector<T, kWidth> results;
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) results[i] = static_cast<T>(values[i]);
    return results;
  } else if constexpr (kWidth == 1) {
    return {{from_float<T>(values[0])}};
  } else {
    Vector<T, 2> pairs[kWidth / 2];
    JC_UNROLL
    for (int i = 0; i < kWidth; i += 2) pairs[i / 2] = from_floats<T>(values[i], values[i + 1]);
    return reinterpreted<Vector<T, kWidth>>(pairs);
  }
}

// One matrix of an output's batch.
template <class T>
class OutputMatrix {
 public:
  using Params = TensorRef<T>;

  JC_DEVICE OutputMatrix(const Params& params, const BatchCoord& batch)
      : matrix_(params.matrix(batch)), stride_(params.stride) {}

  JC_DEVICE bool takes_vectors(int columns) const {
    return is_vectorizable(matrix_, stride_, columns);
  }

  JC_DEVICE Offset stride() const { return stride_; }
  JC_DEVICE T* at(int row, Offset column) const { return matrix_ + row * stride_ + column; }

  // Stores those of kWidth adjacent values that lie before the column `end`.
  template <int kWidth>
  JC_DEVICE void store_clipped(int row, int column, int end, const T* values) const {
    T* target = at(row, column);
    Vector<T, kWidth> vector;
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) vector[i] = values[i];
    if (end - column >= kWidth && is_vectorizable<kWidth>(target, 0, 0))
      return store_global(target, vector);
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (i < end - column) store_global<1>(target + i, {{vector[i]}});
    }
  }

 private:
  T* matrix_;
  Offset stride_;
};

// The visitor of a plain product converts each accumulator to T, its only output.
template <class T, class From = float>
class StoreVisitor : public VisitorBase {
 public:
  using Params = TensorRef<T>;
  using Accumulator = From;
  static constexpr int kOutputs = 1;
  static constexpr bool kIgnoresCoords = true;

  template <int kWidth>
  using Outputs = Vector<T, kWidth>;

  JC_DEVICE StoreVisitor(const Params& params, const BatchCoord& batch) : output_(params, batch) {}

  JC_DEVICE bool takes_vectors(int columns) const { return output_.takes_vectors(columns); }

  template <class F, class... Structs>
  JC_DEVICE void for_each_output(F f, Structs&... structs) const {
    f(output_, structs...);
  }

  template <int kWidth>
  JC_DEVICE Outputs<kWidth> visit(const Vector<From, kWidth> (&accum)[1],
                                  Inputs<kWidth> /*inputs*/) const {
    return narrowed<T>(accum[0]);
  }

 private:
  OutputMatrix<T> output_;
};

// The functions below move data for the epilogues that visit along rows.

// Returns `inputs` with those loaded that vary by row, or else those that are the same in every
// row.
template <bool kByRow, int kWidth, class Visitor, class Inputs>
JC_DEVICE Inputs load_inputs(const Visitor& visitor, int row, int column, Inputs inputs) {
  visitor.for_each_input(
      [&](const auto& input, auto& values) {
        if (input.kByRow == kByRow) values = input.template load<kWidth>(row, column);
      },
      inputs);
  return inputs;
}

template <class Visitor, class Outputs>
JC_DEVICE void store_outputs(const Visitor& visitor, int row, Offset column,
                             const Outputs& outputs) {
  static_assert(!kReduces<Visitor>, "only the epilogues that work in registers reduce");
  visitor.for_each_output(
      [&](const auto& output, const auto& values) { store_global(output.at(row, column), values); },
      outputs);
}

// Visits one vector, for the kernels whose neighbouring threads may be in different matrices.
template <class Visitor, int kWidth, int kCount>
JC_DEVICE void visit_single_vector(
    const Visitor& visitor, int row, int column,
    const Vector<typename Visitor::Accumulator, kWidth> (&accum)[kCount]) {
  typename Visitor::template Inputs<kWidth> inputs{};
  inputs = load_inputs<false, kWidth>(visitor, 0, column, inputs);
  inputs = load_inputs<true, kWidth>(visitor, row, column, inputs);
  store_outputs(visitor, row, column, visitor.visit(accum, inputs));
}

}  // namespace jc
