// A warp's 16 x 64 tile of 16-bit values in shared memory, swizzled as TMA expects it. It turns
// wgmma's fragments into whole lines of global memory, and back.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/warp_exchange.h"
#include "jax_cutlass/epilogue/output_op.h"

namespace jc {

// Every lane of the warp calls each method.
class WarpTile {
 public:
  static constexpr int kRows = 16;
  static constexpr int kColumns = 64;
  static constexpr int kFloats = kRows * kColumns / 2;

  // A fragment is a lane's values in 16 columns, in the order of wgmma's accumulators.
  static constexpr int kFragments = 4;
  static constexpr int kFragment = 8;

  JC_DEVICE WarpTile(float* data, int lane) : data_(data), lane_(lane) {}

  JC_DEVICE float* data() const { return data_; }

  template <class T>
  JC_DEVICE void read(int fragment, Vector<T, kFragment>& values) const {
    values = reinterpreted<Vector<T, kFragment>>(load_matrices(matrix_row(fragment)));
  }

  template <class T>
  JC_DEVICE void write(int fragment, const Vector<T, kFragment>& values) const {
    store_matrices(matrix_row(fragment), reinterpreted<Vector<unsigned, 4>>(values));
  }

  // Starts to copy from a captured array. Places outside the matrix keep stale values, which reach
  // only results that are not stored.
  template <class Array>
  JC_DEVICE void fill(const Array& array, OutputWindow window) const {
    const int column = window.column + lane_ % kLineUnits * kUnit;
    if (fill_at_once(array, window, column)) return;
    const int rows = column < window.columns ? min_of(kRows, window.rows - window.row) : 0;
    JC_UNROLL_BY(1)
    for (int row = lane_ / kLineUnits; row < rows; row += kRowStep) {
      const auto* source = array.at(window.row + row, column);
      float* target = unit(row, lane_ % kLineUnits);
      if (is_aligned(source) && column + kUnit <= window.columns) {
        copy_async<kVectorWidth>(target, reinterpret_cast<const float*>(source), true);
      } else {
        typename Array::template Values<kUnit> values;
        JC_UNROLL
        for (int i = 0; i < kUnit; ++i) {
          values[i] = load_global<1>(source + min_of(i, window.columns - 1 - column))[0];
        }
        store_shared(target, reinterpreted<Vector<float, kVectorWidth>>(values));
      }
    }
  }

  // For a result that TMA cannot reach.
  template <class T>
  JC_DEVICE void store_elements(const ResultMatrix<T>& result, OutputWindow window) const {
    const int column = window.column + lane_;
    const int rows = column < window.columns ? min_of(kRows, window.rows - window.row) : 0;
    const bool both = column + kWarpSize < window.columns;
    T* target = result.at(window.row, column);
    JC_UNROLL_BY(4)
    for (int row = 0; row < rows; ++row, target += result.stride()) {
      const T* line = reinterpret_cast<const T*>(data_) + row * kColumns;
      const int first = lane_ ^ row % kLineUnits * kUnit;
      const Vector<T, 1> values[] = {load_shared<1>(line + first),
                                     load_shared<1>(line + (first ^ kWarpSize))};
      store_global(target, values[0]);
      if (both) store_global(target + kWarpSize, values[1]);
    }
  }

 private:
  static constexpr int kUnit = 8;  // The swizzle moves this many values together.
  static constexpr int kLineUnits = kColumns / kUnit;
  static constexpr int kRowStep = kWarpSize / kLineUnits;  // Between a lane's units.

  // If all of the lane's units are whole and aligned. A branch for each would expose its latency.
  template <class Array>
  JC_DEVICE bool fill_at_once(const Array& array, OutputWindow window, int column) const {
    const float* sources[kRows / kRowStep];
    // Nobody waits for a tile that lies below the matrix, so it must start no copy.
    bool whole = window.row < window.rows && column + kUnit <= window.columns;
    JC_UNROLL
    for (int i = 0; i < kRows / kRowStep; ++i) {
      const int row = min_of(window.row + lane_ / kLineUnits + i * kRowStep, window.rows - 1);
      sources[i] = reinterpret_cast<const float*>(array.at(row, column));
      whole &= is_aligned(sources[i]);
    }
    if (!whole) return false;
    JC_UNROLL
    for (int i = 0; i < kRows / kRowStep; ++i) {
      float* target = unit(lane_ / kLineUnits + i * kRowStep, lane_ % kLineUnits);
      copy_async<kVectorWidth>(target, sources[i], true);
    }
    return true;
  }

  JC_DEVICE float* unit(unsigned row, unsigned index) const {
    return data_ + (row * kLineUnits + (index ^ row % kLineUnits)) * kVectorWidth;
  }

  JC_DEVICE float* matrix_row(int fragment) const {
    return unit(lane_ % kRows, 2 * fragment + lane_ / kRows);
  }

  float* data_;
  int lane_;
};

}  // namespace jc
