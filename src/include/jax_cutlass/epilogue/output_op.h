// The output operator: what becomes of finished sums.
//
// An output operator has Params, is constructed from them for one matrix of the batch, and offers
//
//   bool takes_vectors(int columns)          whether `apply` may be called with kWidth = 4
//   void apply<kWidth>(row, column, sums)    consumes kWidth sums of one row, all inside the matrix
//
// For a dense batch it also has static run_takes_vectors and apply_to_run, which take an element's
// index in the whole output, so that a vector may straddle rows.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/numeric.h"
#include "jax_cutlass/tile/tensor_ref.h"

namespace jc {

// A sum that underflows to -0 becomes +0 if its tile pads K with zeros. Making it +0 always keeps
// a result's bits independent of the tile.
JC_DEVICE float finished_sum(float sum) { return sum + 0.0F; }

// Rounds each sum to T and stores it.
template <class T>
class StoreOutput {
 public:
  using Params = TensorRef<T>;

  JC_DEVICE StoreOutput(const Params& params, const BatchCoord& batch)
      : matrix_(params.matrix(batch)), stride_(params.stride) {}

  JC_DEVICE bool takes_vectors(int columns) const {
    return is_vectorizable(matrix_, stride_, columns);
  }

  template <int kWidth>
  JC_DEVICE void apply(int row, int column, const Vector<float, kWidth>& sums) const {
    store(matrix_ + row * stride_ + column, sums);
  }

  static JC_DEVICE bool run_takes_vectors(const Params& params, Offset first) {
    return is_vectorizable(params.data + first, 0, 0);
  }

  template <int kWidth>
  static JC_DEVICE void apply_to_run(const Params& params, Offset first,
                                     const Vector<float, kWidth>& sums) {
    store(params.data + first, sums);
  }

 private:
  template <int kWidth>
  static JC_DEVICE void store(T* target, const Vector<float, kWidth>& sums) {
    Vector<T, kWidth> values;
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] = from_float<T>(sums[i]);
    store_global(target, values);
  }

  T* matrix_;
  Offset stride_;
};

}  // namespace jc
