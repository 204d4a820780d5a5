// Maps an element of the result to the matching element of an array that broadcasts against it.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/divisor.h"

namespace jc {

// A kernel's row, column or batch index may stand for several axes of the result. A run is as many
// of those as the array steps through with one stride. With no run, it does not vary at all.
template <int kRuns, bool kUnitStride = false>
struct AxisMap {
  static constexpr bool kVaries = kRuns > 0;
  static constexpr bool kContiguous = kUnitStride;
  static_assert(kRuns == 1 || !kContiguous);

  struct Run {
    Offset stride;
    Divisor extent;
  };
  Run runs[max_of(kRuns, 1)];  // The innermost run comes first.

  JC_DEVICE Offset operator()(unsigned index) const {
    Offset offset = 0;
    JC_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const Division division = i + 1 < kRuns ? runs[i].extent.divide(index) : Division{0, index};
      offset += division.remainder * (kContiguous ? 1 : runs[i].stride);
      index = division.quotient;
    }
    return offset;
  }

  JC_DEVICE bool steps_by_vectors() const {
    Offset strides = 0;
    JC_UNROLL
    for (int i = 0; i < kRuns; ++i) strides |= runs[i].stride;
    return strides % kVectorWidth == 0;
  }
};

// An array of indices says which line goes with each row. As in XLA's gather, they are clamped.
struct IndexedAxisMap {
  static constexpr bool kVaries = true;

  const int* indices;
  Offset stride;
  int last;

  JC_DEVICE Offset operator()(unsigned index) const {
    return min_of(max_of(load_global<1>(indices + index)[0], 0), last) * stride;
  }

  JC_DEVICE bool steps_by_vectors() const { return stride % kVectorWidth == 0; }
};

template <class Batch, class Rows, class Columns>
struct ElementMap {
  static constexpr bool kByRow = Rows::kVaries;
  static constexpr bool kByColumn = Columns::kVaries;
  static constexpr bool kVariesInMatrix = kByRow || kByColumn;
  static constexpr bool kContiguousColumns = Columns::kContiguous;

  Batch batch;
  Rows rows;
  Columns columns;
};

}  // namespace jc
