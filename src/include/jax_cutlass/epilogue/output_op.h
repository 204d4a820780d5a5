// The output operator: what becomes of finished sums.
//
// An output operator has Params, is constructed from them for one matrix of the batch, and offers
//
//   kAccumulators                      sums for each element: two for a pair of weights, else one
//   takes_vectors(columns)             whether kWidth may be 4 as well as 1
//   fetch_column<kWidth>(column)       loads what it needs for kWidth columns, in every row alike
//   fetch_row(row, column, fetched)    adds what it needs for them in one row
//   kFetchAhead                        how many rows to fetch before the first is applied
//   apply(row, column, sums, fetched)  consumes kWidth elements
//
// All those elements are inside the matrix. If kTakesRuns, it also has static run_takes_vectors and
// apply_to_run. They take an index into a whole dense batch, so that a vector may straddle rows.
//
// Python generates the operators that apply a user's function.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/numeric.h"
#include "jax_cutlass/tile/tensor_ref.h"

namespace jc {

// A sum that underflows to -0 becomes +0 if its tile pads K with zeros. Making it +0 always keeps
// a result's bits independent of the tile.
JC_DEVICE float finished_sum(float sum) { return sum + 0.0F; }

// For kernels that visit each place once, and so have nothing to fetch ahead.
template <class OutputOp, int kWidth, int kCount>
JC_DEVICE void fetch_and_apply(const OutputOp& op, int row, int column,
                               const Vector<float, kWidth> (&sums)[kCount]) {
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

  template <int kWidth>
  JC_DEVICE void store(int row, int column, const Vector<T, kWidth>& values) const {
    store_global(matrix_ + row * stride_ + column, values);
  }

 private:
  T* matrix_;
  Offset stride_;
};

// Rounds each sum to T and stores it.
template <class T>
class StoreOutput : public ResultMatrix<T> {
 public:
  using ResultMatrix<T>::ResultMatrix;
  using Params = TensorRef<T>;
  static constexpr int kAccumulators = 1;
  static constexpr int kFetchAhead = 4;
  static constexpr bool kTakesRuns = true;

  template <int kWidth>
  struct Fetched {};

  template <int kWidth>
  JC_DEVICE Fetched<kWidth> fetch_column(int /*column*/) const {
    return {};
  }

  template <int kWidth>
  JC_DEVICE Fetched<kWidth> fetch_row(int /*row*/, int /*column*/, Fetched<kWidth> fetched) const {
    return fetched;
  }

  template <int kWidth>
  JC_DEVICE void apply(int row, int column, const Vector<float, kWidth> (&sums)[1],
                       Fetched<kWidth> /*fetched*/) const {
    this->store(row, column, rounded(sums[0]));
  }

  static JC_DEVICE bool run_takes_vectors(const Params& params, Offset first) {
    return is_vectorizable(params.data + first, 0, 0);
  }

  template <int kWidth>
  static JC_DEVICE void apply_to_run(const Params& params, Offset first,
                                     const Vector<float, kWidth>& sums) {
    store_global(params.data + first, rounded(sums));
  }

 private:
  template <int kWidth>
  static JC_DEVICE Vector<T, kWidth> rounded(const Vector<float, kWidth>& sums) {
    Vector<T, kWidth> values;
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] = from_float<T>(sums[i]);
    return values;
  }
};

}  // namespace jc
