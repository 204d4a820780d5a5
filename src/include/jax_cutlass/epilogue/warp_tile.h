// A warp tile holds 16 x 64 16-bit values in shared memory, swizzled as TMA expects them. It
// converts between wgmma's fragments and whole lines of global memory.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/epilogue/visitor.h"

namespace jc {

// Every lane of the warp calls each method.
class WarpTile {
 public:
  static constexpr int kRows = kWgmmaWarpM;
  static constexpr int kColumns = 64;
  static constexpr int kFloats = kRows * kColumns / 2;

  // A fragment is a lane's values in 16 columns, in the order of wgmma's accumulators.
  static constexpr int kFragments = 4;
  static constexpr int kFragment = 8;

  JC_DEVICE WarpTile(float* data, int lane) : data_(data), lane_(lane) {}

  JC_DEVICE float* data() const { return data_; }

  template <class T>
  JC_DEVICE void read(int fragment, Vector<T, kFragment>& values) const {
    values = reinterpreted<Vector<T, kFragment>>(ldmatrix(matrix_row(fragment)));
  }

  template <bool kHasStmatrix, class T>
  JC_DEVICE void write(int fragment, const Vector<T, kFragment>& values) const {
    const auto words = reinterpreted<Vector<unsigned, 4>>(values);
    if constexpr (kHasStmatrix) {
      stmatrix(matrix_row(fragment), words);
    } else {
      JC_UNROLL
      for (int i = 0; i < 4; ++i) {
        store_shared<1, unsigned>(unit(lane_ / 4 + i % 2 * 8, 2 * fragment + i / 2) + lane_ % 4,
                                  {{words[i]}});
      }
    }
  }

  // Starts to copy from a matrix input. Elements outside the matrix keep stale values, which reach
  // only outputs that are not stored.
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
        cp_async<kVectorWidth>(target, reinterpret_cast<const float*>(source), true);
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

  // Stores the tile with ordinary instructions, in vectors if the output has whole ones. More
  // kRowsAtOnce hide latency, and need registers for their addresses.
  template <int kRowsAtOnce, class T>
  JC_DEVICE void store(const OutputMatrix<T>& output, OutputWindow window) const {
    if (!is_vectorizable<kUnit>(output.at(0, 0), output.stride(), window.columns))
      return store_elements<1>(output, window);
    const int column = window.column + lane_ % kLineUnits * kUnit;
    JC_UNROLL_BY(kRowsAtOnce)
    for (int i = 0; i < kRows; i += kRowStep) {
      const int row = i + lane_ / kLineUnits;
      copy_to_global<16>(output.at(window.row + row, column), unit(row, lane_ % kLineUnits),
                         row < window.rows - window.row && column < window.columns);
    }
  }

  // Stores it one element at a time.
  template <int kRowsAtOnce, class T>
  JC_DEVICE void store_elements(const OutputMatrix<T>& output, OutputWindow window) const {
    const int column = window.column + lane_;
    const int rows = column < window.columns ? min_of(kRows, window.rows - window.row) : 0;
    const bool both = column + kWarpSize < window.columns;
    T* target = output.at(window.row, column);
    JC_UNROLL_BY(kRowsAtOnce)
    for (int row = 0; row < rows; ++row, target += output.stride()) {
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
  // A lane's units are this many rows apart.
  static constexpr int kRowStep = kWarpSize / kLineUnits;

  // Starts the lane's copies and returns true, if all its units are whole and aligned. A branch for
  // each unit would expose its latency.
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
      cp_async<kVectorWidth>(target, sources[i], true);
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
