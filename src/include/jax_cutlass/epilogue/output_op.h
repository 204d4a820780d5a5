// The output operator: what becomes of finished sums.
//
// An output operator has Params, is constructed from them for one matrix of the batch, and offers
//
//   bool takes_vectors(int columns)          whether `apply` may be called with kWidth = 4
//   void apply<kWidth>(row, column, sums)    consumes kWidth sums of one row, all inside the matrix
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/numeric.h"
#include "jax_cutlass/tile/tensor_ref.h"

namespace jc {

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
    Vector<T, kWidth> values;
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] = from_float<T>(sums[i]);
    store_global(matrix_ + row * stride_ + column, values);
  }

 private:
  T* matrix_;
  Offset stride_;
};

}  // namespace jc
