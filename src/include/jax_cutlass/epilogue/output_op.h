// The output operator: what becomes of finished sums.
//
// An output operator has Params, is constructed from them for one matrix of the batch, and offers
//
//   kAccumulators                      sums for each element: two for a pair of weights, else one
//   Sum                                their type, of 32 bits or more
//   takes_vectors(columns)             whether kWidth may be 2 or 4 as well as 1
//   fetch_column<kWidth>(column)       loads what it needs for kWidth columns, in every row alike
//   fetch_row(row, column, fetched)    adds what it needs for them in one row
//   kFetchAhead                        how many rows to fetch before the first is applied
//   apply(row, column, sums, fetched)  consumes kWidth elements
//
// All those elements are inside the matrix. If kTakesRuns, it also has static run_takes_vectors and
// apply_to_run. They take an index into a whole dense batch, so that a vector may straddle rows.
//
// An epilogue that moves the data itself uses these instead:
//
//   kResults, kMatrices                the arrays it writes, and the whole matrices it reads
//   for_each_operand(visit, lists...)  visits each with its member of every Fetched in `lists`
//   compute(sums, fetched)             the Results for kWidth elements, wherever they lie
//   for_each_result(visit, lists...)   visits each ResultMatrix with its member of every Results
//
// Python generates the operators that apply a user's function.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/arithmetic.h"
#include "jax_cutlass/tile/tensor_ref.h"

namespace jc {

template <class Operand>
inline constexpr bool kIsMatrix = Operand::kByRow && Operand::kByColumn;

// Gives results their type. 16-bit floats are rounded from float32, and integers wrap around.
template <class T, class Held, int kWidth>
JC_DEVICE Vector<T, kWidth> narrowed(const Vector<Held, kWidth>& values) {
  if constexpr (kIsSame<T, Held>) {
    return values;
  } else if constexpr (!kIsSame<Held, float>) {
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

// For kernels that visit each place once, and so have nothing to fetch ahead.
template <class OutputOp, int kWidth, int kCount>
JC_DEVICE void fetch_and_apply(const OutputOp& op, int row, int column,
                               const Vector<typename OutputOp::Sum, kWidth> (&sums)[kCount]) {
  op.apply(row, column, sums, op.fetch_row(row, column, op.template fetch_column<kWidth>(column)));
}

// One matrix of a result.
template <class T>
class ResultMatrix {
 public:
  using Params = TensorRef<T>;

  JC_DEVICE ResultMatrix(const Params& params, const BatchCoord& batch)
      : matrix_(params.matrix(batch)), stride_(params.stride) {}

  JC_DEVICE bool takes_vectors(int columns) const {
    return is_vectorizable(matrix_, stride_, columns);
  }

  JC_DEVICE Offset stride() const { return stride_; }
  JC_DEVICE T* at(int row, int column) const { return matrix_ + row * stride_ + column; }

  template <int kWidth>
  JC_DEVICE void store(int row, int column, const Vector<T, kWidth>& values) const {
    store_global(at(row, column), values);
  }

 private:
  T* matrix_;
  Offset stride_;
};

// Narrows each sum to T and stores it.
template <class T, class Held = float>
class StoreOutput : public ResultMatrix<T> {
 public:
  using ResultMatrix<T>::ResultMatrix;
  using Params = TensorRef<T>;
  using Sum = Held;
  static constexpr int kAccumulators = 1;
  static constexpr int kResults = 1;
  static constexpr int kMatrices = 0;
  static constexpr int kFetchAhead = 4;
  static constexpr bool kTakesRuns = true;

  template <int kWidth>
  struct Fetched {};
  template <int kWidth>
  using Results = Vector<T, kWidth>;

  template <int kWidth>
  JC_DEVICE Fetched<kWidth> fetch_column(int /*column*/) const {
    return {};
  }

  template <int kWidth>
  JC_DEVICE Fetched<kWidth> fetch_row(int /*row*/, int /*column*/, Fetched<kWidth> fetched) const {
    return fetched;
  }

  template <int kWidth>
  JC_DEVICE void apply(int row, int column, const Vector<Sum, kWidth> (&sums)[1],
                       Fetched<kWidth> /*fetched*/) const {
    this->store(row, column, compute(sums, {}));
  }

  template <class Visit, class... Lists>
  JC_DEVICE void for_each_operand(Visit /*visit*/, Lists&... /*lists*/) const {}

  template <int kWidth>
  JC_DEVICE Results<kWidth> compute(const Vector<Sum, kWidth> (&sums)[1],
                                    Fetched<kWidth> /*fetched*/) const {
    return narrowed<T>(sums[0]);
  }

  template <class Visit, class... Lists>
  JC_DEVICE void for_each_result(Visit visit, Lists&... lists) const {
    visit(*this, lists...);
  }

  static JC_DEVICE bool run_takes_vectors(const Params& params, Offset first) {
    return is_vectorizable(params.data + first, 0, 0);
  }

  template <int kWidth>
  static JC_DEVICE void apply_to_run(const Params& params, Offset first,
                                     const Vector<Sum, kWidth>& sums) {
    store_global(params.data + first, narrowed<T>(sums));
  }
};

}  // namespace jc
