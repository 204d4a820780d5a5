// Runs a visitor's reducers on a warp's 16 rows, in the layout of wgmma's accumulators.
//
// A slot along a row is the tile's width, and four lanes share it. A slot along a column is the 16
// rows, and eight lanes share it.
#pragma once

#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/epilogue/reducer.h"

namespace jc {

template <class T>
JC_DEVICE T shuffle(T value, int lane) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  JC_UNROLL
  for (unsigned& word : words) word = shfl_sync(word, lane);
  memcpy(&value, words, sizeof(T));
  return value;
}

// A tile takes one of the first two passes, and before it the third if a sparse reducer has work.
enum class Pass : unsigned char { kInterior, kEdge, kSparse };

// Every lane of the warp calls each method, with a window that starts at the warp's first row.
template <class Visitor, int kTileWidth, Pass kPass>
class FragmentReductions {
  static constexpr int kHalf = kWgmmaWarpM / 2;  // A lane's two rows are this far apart.
  template <class Reducer>
  static constexpr bool kRuns = Reducer::kIsSparse == (kPass == Pass::kSparse);

 public:
  JC_DEVICE explicit FragmentReductions(int lane) : lane_(lane) {}

  // Returns whether a sparse reducer has work in the lane's rows, within so many columns.
  JC_DEVICE bool has_work(const Visitor& visitor, OutputWindow window, int width) const {
    bool found = false;
    visitor.for_each_reducer(
        [&](auto reducer, const auto& states) {
          if constexpr (decltype(reducer)::kIsSparse) {
            JC_UNROLL
            for (const auto& state : states) found |= reducer.has_work(state, window.column, width);
          }
        },
        states_);
    return found;
  }

  JC_DEVICE void begin(const Visitor& visitor, OutputWindow window) {
    visitor.for_each_reducer(
        [&](auto reducer, auto& states) {
          if constexpr (decltype(reducer)::kKeepsRows && kRuns<decltype(reducer)>) {
            JC_UNROLL
            for (int half = 0; half < 2; ++half)
              states[half] = reducer.begin(slot(window), row(window, half), window.rows);
          }
        },
        states_);
  }

  // Takes the visitor's outputs for adjacent fragments, of which the first starts with the window.
  template <class... Outputs>
  JC_DEVICE void reduce(const Visitor& visitor, OutputWindow window, const Outputs&... outputs) {
    visitor.for_each_reducer(
        [&](auto reducer, auto& states, const auto& first, const auto&... others) {
          using Reducer = decltype(reducer);
          constexpr int kCount = 4 * sizeof...(Outputs);
          const Vector<typename Reducer::Value, 8> fragments[] = {first, others...};
          Vector<typename Reducer::Value, kCount> rows[2];
          JC_UNROLL
          for (int i = 0; i < 2 * kCount; ++i)
            rows[i / 2 % 2][i / 4 * 2 + i % 2] = fragments[i / 8][i % 8];
          if constexpr (kRuns<Reducer> && Reducer::kKeepsRows) {
            along_rows(reducer, window, rows, states);
          } else if constexpr (kRuns<Reducer>) {
            along_columns(reducer, window, rows);
          }
        },
        states_, outputs...);
  }

  JC_DEVICE void end(const Visitor& visitor, OutputWindow window) const {
    visitor.for_each_reducer(
        [&](auto reducer, const auto& states) {
          if constexpr (decltype(reducer)::kKeepsRows && !decltype(reducer)::kIsSparse) {
            auto state = exchanged(reducer, states[0], states[1], 1);
            state = reducer.combine(state, shuffle(state, lane_ ^ 2));
            if ((lane_ & 2) == 0)
              reducer.end(slot(window), row(window, lane_ & 1), window.rows, state);
          }
        },
        states_);
  }

 private:
  static JC_DEVICE int slot(OutputWindow window) {
    return static_cast<int>(static_cast<unsigned>(window.column) / kTileWidth);
  }
  static JC_DEVICE int column_offset(int i) { return i / 2 * 8 + i % 2; }
  JC_DEVICE int first_column(OutputWindow window) const { return window.column + lane_ % 4 * 2; }
  JC_DEVICE int row(OutputWindow window, int half) const {
    return window.row + lane_ / 4 + half * kHalf;
  }

  // Two lanes that differ in `bit` combine two states with one shuffle. The lower keeps the first.
  template <class Reducer, class State>
  JC_DEVICE State exchanged(const Reducer& reducer, State first, State second, int bit) const {
    const bool upper = (lane_ & bit) != 0;
    return reducer.combine(upper ? second : first, shuffle(upper ? first : second, lane_ ^ bit));
  }

  template <class Reducer, class T, int kCount, class States>
  JC_DEVICE void along_rows(const Reducer& reducer, OutputWindow window,
                            Vector<T, kCount> (&rows)[2], States& states) const {
    const auto offset = [](int i) { return column_offset(i); };
    const int first = first_column(window);
    if constexpr (kPass == Pass::kEdge) {
      JC_UNROLL
      for (auto& values : rows) values = padded<Reducer>(values, first, offset, window.columns);
    }
    JC_UNROLL
    for (int half = 0; half < 2; ++half)
      states[half] = reducer.reduce(states[half], row(window, half), rows[half], first, offset);
  }

  template <class Reducer, class T, int kCount>
  JC_DEVICE void along_columns(const Reducer& reducer, OutputWindow window,
                               Vector<T, kCount> (&rows)[2]) const {
    if constexpr (kPass == Pass::kEdge) {
      JC_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        if (row(window, i / kCount) >= window.rows)
          rows[i / kCount][i % kCount] = reducer.padding();
      }
    }
    typename Reducer::State states[kCount];
    JC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      states[i] = reducer.add(reducer.identity(), Vector<T, 2>{{rows[0][i], rows[1][i]}},
                              row(window, 0), [](int half) { return half * kHalf; });
    }
    // Each exchange halves a lane's states, until one is left.
    int kept = 0;
    bool stores = true;
    JC_UNROLL
    for (int step = 1; step <= 3; ++step) {
      const int bit = 2 << step;
      const int count = kCount >> step;
      JC_UNROLL
      for (int i = 0; i < kCount / 2; ++i) {
        if (i < count) states[i] = exchanged(reducer, states[i], states[i + count], bit);
      }
      if (count == 0) states[0] = reducer.combine(states[0], shuffle(states[0], lane_ ^ bit));
      kept += (lane_ & bit) != 0 ? count : 0;
      stores &= count > 0 || (lane_ & bit) == 0;
    }
    JC_UNROLL
    for (int i = 0; i < max_of(kCount / 8, 1); ++i) {
      const int column = first_column(window) + column_offset(kept + i);
      if (stores) reducer.end(window.row / kWgmmaWarpM, column, window.columns, states[i]);
    }
  }

  int lane_;
  typename Visitor::template States<2> states_;
};

}  // namespace jc
