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

  // Stores it where rows do not start at sectors of memory, because writing part of a sector is
  // slow. A sector that two tiles share is stored with the second, whose `left` is the first.
  template <class T>
  JC_DEVICE void store_sectors(const OutputMatrix<T>& output, OutputWindow window,
                               const WarpTile& left, bool is_first, bool is_last) const {
    const int end = min_of(window.columns - window.column, kColumns);
    T* line = output.at(window.row + lane_ / kLineUnits, window.column);
    JC_UNROLL_BY(2)
    for (int i = 0; i < kRows; i += kRowStep, line += kRowStep * output.stride()) {
      const int row = i + lane_ / kLineUnits;
      const int column = lane_ % kLineUnits * kUnit - sector_offset(line);
      const int sector = lane_ % kLineUnits / 2 * kSector - sector_offset(line);
      const bool is_whole = (sector >= 0 || !is_first) && sector + kSector <= end;
      store_global_if(line + column, unaligned_unit(left, row, column),
                      is_whole && row < window.rows - window.row);
    }
    if (is_first) store_partial_sectors<false>(output, window, left, true);
    if (is_last || window.columns - window.column <= kColumns)
      store_partial_sectors<true>(output, window, left, is_first);
  }

 private:
  static constexpr int kUnit = 8;  // The swizzle moves this many values together.
  static constexpr int kLineUnits = kColumns / kUnit;
  static constexpr int kSector = 2 * kUnit;
  using Unit = Vector<unsigned, kUnit / 2>;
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

  // Returns how many values of its sector lie before an element.
  template <class T>
  static JC_DEVICE int sector_offset(const T* element) {
    return static_cast<int>(reinterpret_cast<Address>(element) / sizeof(T) % kSector);
  }

  // Returns the unit that holds a column. Negative ones lie in `left`.
  JC_DEVICE float* unit_at(const WarpTile& left, int row, int column) const {
    const WarpTile tile(column < 0 ? left.data_ : data_, lane_);
    return tile.unit(row, static_cast<unsigned>(column) % kColumns / kUnit);
  }

  // Returns kUnit values that start at any column.
  JC_DEVICE Unit unaligned_unit(const WarpTile& left, int row, int column) const {
    const Unit low = load_shared<4>(reinterpret_cast<unsigned*>(unit_at(left, row, column)));
    const Unit high =
        load_shared<4>(reinterpret_cast<unsigned*>(unit_at(left, row, column + kUnit - 1)));
    unsigned words[] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
    // Registers need constant indices, so each bit of the offset moves them in turn.
    JC_UNROLL
    for (int i = 0; i < 6; ++i) words[i] = (column & 4) != 0 ? words[i + 2] : words[i];
    JC_UNROLL
    for (int i = 0; i < 5; ++i) words[i] = (column & 2) != 0 ? words[i + 1] : words[i];
    Unit values;
    JC_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto both = static_cast<unsigned long long>(words[i + 1]) << 32 | words[i];
      values[i] = static_cast<unsigned>(both >> (column & 1) * 16);
    }
    return values;
  }

  // Stores the first or the last sector of each row by elements, if the row fills only part of it.
  template <bool kLast, class T>
  JC_DEVICE void store_partial_sectors(const OutputMatrix<T>& output, OutputWindow window,
                                       const WarpTile& left, bool is_first) const {
    constexpr int kStep = kWarpSize / kSector;
    const int end = min_of(window.columns - window.column, kColumns);
    const int column = (kLast ? end - kSector : 0) + lane_ % kSector;
    const bool is_inside = (column >= 0 || !is_first) && column < end;
    const int rows = is_inside ? window.rows - window.row : 0;
    T* target = output.at(window.row + lane_ / kSector, Offset{window.column} + column);
    JC_UNROLL_BY(4)
    for (int i = 0; i < kRows; i += kStep, target += kStep * output.stride()) {
      const int row = i + lane_ / kSector;
      const int sector = column - sector_offset(target);
      const bool in_first_sector = is_first && sector < 0;
      const bool is_partial = kLast ? sector + kSector > end && !in_first_sector : in_first_sector;
      const T* source = reinterpret_cast<const T*>(unit_at(left, row, column));
      copy_to_global<sizeof(T)>(target, source + (column & (kUnit - 1)), is_partial && row < rows);
    }
  }

  JC_DEVICE float* matrix_row(int fragment) const {
    return unit(lane_ % kRows, 2 * fragment + lane_ / kRows);
  }

  float* data_;
  int lane_;
};

}  // namespace jc
