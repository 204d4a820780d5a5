// These are the inputs that a visitor reads beside the accumulators. Each is constructed for one
// matrix of the batch. kByRow and kByColumn say along which axes it varies.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/epilogue/visitor.h"
#include "jax_cutlass/tile/element_map.h"
#include "jax_cutlass/tile/tensor_ref.h"

namespace jc {

// This input is an array that the user's function closes over. Map is an ElementMap.
template <class T, class Map>
class CapturedArray {
 public:
  struct Params {
    const T* data;
    Map map;
  };
  template <int kWidth>
  using Values = Vector<T, kWidth>;
  static constexpr bool kByRow = Map::kByRow;
  static constexpr bool kByColumn = Map::kByColumn;

  JC_DEVICE CapturedArray(const Params& params, const BatchCoord& batch)
      : map_(params.map), matrix_(params.data + params.map.batch(batch.linear)) {
    if constexpr (!Map::kVariesInMatrix) only_value_ = load_global<1>(matrix_)[0];
  }

  JC_DEVICE bool takes_vectors(int columns) const {
    return !Map::kContiguousColumns ||
           (is_vectorizable(matrix_, 0, columns) && map_.rows.steps_by_vectors());
  }

  JC_DEVICE const T* at(int row, int column) const {
    return matrix_ + map_.rows(row) + map_.columns(column);
  }

  template <int kWidth>
  JC_DEVICE Values<kWidth> load(int row, int column) const {
    const T* line = matrix_ + map_.rows(row);
    if constexpr (Map::kContiguousColumns) {
      return load_global<kWidth>(line + column);
    } else {
      Values<kWidth> values;
      JC_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        values[i] =
            Map::kVariesInMatrix ? load_global<1>(line + map_.columns(column + i))[0] : only_value_;
      }
      return values;
    }
  }

 private:
  const Map& map_;
  const T* matrix_;
  T only_value_{};
};

// This input is an iota along one axis of the result: the offset in an array of only that axis.
template <class Map>
class AxisIndex {
 public:
  using Params = Map;
  template <int kWidth>
  using Values = Vector<Offset, kWidth>;
  static constexpr bool kByRow = Map::kByRow;
  static constexpr bool kByColumn = Map::kByColumn;

  JC_DEVICE AxisIndex(const Map& map, const BatchCoord& batch)
      : map_(map), matrix_(map.batch(batch.linear)) {}

  JC_DEVICE bool takes_vectors(int /*columns*/) const { return true; }

  template <int kWidth>
  JC_DEVICE Values<kWidth> load(int row, int column) const {
    Values<kWidth> values;
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i)
      values[i] = matrix_ + map_.rows(row) + map_.columns(column + i);
    return values;
  }

 private:
  const Map& map_;
  Offset matrix_;
};

// An epilogue that flips knows this one's values when it is compiled.
template <class Map>
struct FlipIndex : AxisIndex<Map> {
  JC_DEVICE FlipIndex(const Map& map, const BatchCoord& batch) : AxisIndex<Map>(map, batch) {}
};

template <class Map>
inline constexpr bool kIsFlipIndex<FlipIndex<Map>> = true;

}  // namespace jc
