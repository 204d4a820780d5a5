// This is a further array of which a semiring's term takes a value, beside those of A and B.
#pragma once

#include "jax_cutlass/tile/element_map.h"
#include "jax_cutlass/tile/schedule.h"
#include "jax_cutlass/tile/thread_layout.h"

namespace jc {

// Each thread reads its own values from global memory. It keeps them in registers throughout if the
// array does not vary along K. Map is an ElementMap, and AlongK an AxisMap.
template <class Tile, class T, class Map, class AlongK>
class TermOperand {
  using Layout = SimtThreadLayout<Tile>;
  static constexpr int kRows = Map::kByRow ? Tile::kThreadM : 1;
  static constexpr int kColumns = Map::kByColumn ? Tile::kThreadN : 1;

 public:
  struct Params {
    const T* data;
    Map map;
    AlongK along_k;
  };

  // Past the matrix's edge a thread repeats the last row or column, whose results are not stored.
  JC_DEVICE TermOperand(const Params& params, const Work& work, ThreadPosition position)
      : along_k_(params.along_k) {
    const T* matrix = params.data + params.map.batch(work.operands.linear);
    const OutputWindow& window = work.window;
    JC_UNROLL
    for (int i = 0; i < kRows; ++i) {
      JC_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const int row = position.row + Layout::row_offset(i);
        const int column = position.column + Layout::column_offset(j);
        origins_[i][j] =
            matrix + params.map.rows(window.row + min_of(row, window.rows - 1 - window.row)) +
            params.map.columns(window.column + min_of(column, window.columns - 1 - window.column));
      }
    }
    if constexpr (!AlongK::kVaries) load(0);
  }

  JC_DEVICE void move_to(int k) {
    if constexpr (AlongK::kVaries) load(along_k_(k));
  }

  // Returns the value that goes with the thread's accumulator (i, j).
  JC_DEVICE T operator()(int i, int j) const { return values_[i % kRows][j % kColumns]; }

 private:
  JC_DEVICE void load(Offset offset) {
    JC_UNROLL
    for (int i = 0; i < kRows; ++i) {
      JC_UNROLL
      for (int j = 0; j < kColumns; ++j) values_[i][j] = load_global<1>(origins_[i][j] + offset)[0];
    }
  }

  const AlongK& along_k_;
  const T* origins_[kRows][kColumns]{};
  T values_[kRows][kColumns]{};
};

}  // namespace jc
