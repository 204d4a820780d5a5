// This is the SIMT epilogue for a visitor that reduces. It visits the accumulators in their
// registers, and only the threads' states pass through shared memory. A slot is the tile's extent.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/reducer.h"
#include "jax_cutlass/epilogue/visitor.h"
#include "jax_cutlass/tile/dispatch.h"
#include "jax_cutlass/tile/thread_layout.h"

namespace jc {

// Beside its layout, Tile gives kUnrolled, which is worth it only for a short visitor.
template <class Tile, class Visitor, class Reduction>
class SimtReducingEpilogue {
  using Layout = SimtThreadLayout<Tile>;
  using Accumulator = typename Visitor::Accumulator;
  static constexpr int kMicrotile = Layout::kMicrotile;
  static constexpr int kParts = Visitor::kAccumulators;
  static constexpr int kTileWidth = Tile::kTileN / kParts;
  static constexpr int kColumns = Tile::kThreadN / kParts;  // A thread has so many.
  static_assert(Tile::kSlices == 1 && kColumns % kMicrotile == 0);

  // A reducer's states lie as [thread that shares the line][line], with a skew of one.
  template <bool kKeepsRows>
  struct Table {
    static constexpr int kLines = kKeepsRows ? Tile::kTileM : kTileWidth;
    static constexpr int kThreadsPerLine =
        (kKeepsRows ? Layout::kDeltaN : Layout::kDeltaM) / kMicrotile;
    static constexpr int kStates = kThreadsPerLine * (kLines + 1);
  };

 public:
  static constexpr int kSharedFloats = Visitor::kRowStateWords * Table<true>::kStates +
                                       Visitor::kColumnStateWords * Table<false>::kStates;

  JC_DEVICE SimtReducingEpilogue(const Visitor& visitor, OutputWindow window, float* shared,
                                 int thread)
      : visitor_(visitor),
        window_(window),
        shared_(shared),
        thread_(thread),
        position_(Layout::position(thread)) {}

  JC_DEVICE void write(const Accumulators<Tile, Accumulator>& accum) const {
    typename Visitor::template States<kColumns> states;
    for_each_table(
        [&](auto reducer, auto* /*table*/, auto& own) {
          if constexpr (!decltype(reducer)::kKeepsRows) {
            JC_UNROLL
            for (auto& state : own) state = reducer.identity();
          }
        },
        states);
    if (window_.rows - window_.row >= Tile::kTileM &&
        window_.columns - window_.column >= kTileWidth) {
      visit<false, Tile::kUnrolled ? Tile::kThreadM : 1>(accum, states);
    } else {
      visit<true, 1>(accum, states);
    }
    for_each_table(
        [&](auto reducer, auto* table, const auto& own) {
          if constexpr (!decltype(reducer)::kKeepsRows) {
            JC_UNROLL
            for (int j = 0; j < kColumns; ++j)
              put<false>(table, position_.row, position_.column + Layout::column_offset(j), own[j]);
          }
        },
        states);
    sync_block();  // The tables are whole.
    for_each_table([&](auto reducer, auto* table) { end(reducer, table); });
  }

 private:
  JC_DEVICE int column(int j) const {
    return window_.column + position_.column + Layout::column_offset(j);
  }

  template <bool kKeepsRows>
  JC_DEVICE int slot() const {
    return kKeepsRows ? window_.column / kTileWidth : window_.row / Tile::kTileM;
  }

  // Calls f(reducer, its table, its member of each struct).
  template <class F, class... Structs>
  JC_DEVICE void for_each_table(F f, Structs&... structs) const {
    float* table = shared_;
    visitor_.for_each_reducer(
        [&](auto reducer, auto&... members) {
          using State = typename decltype(reducer)::State;
          f(reducer, reinterpret_cast<State*>(table), members...);
          table += kWordsOf<State> * Table<decltype(reducer)::kKeepsRows>::kStates;
        },
        structs...);
  }

  // `corner` is the thread's first row or column across the line.
  template <bool kKeepsRows, class State>
  static JC_DEVICE void put(State* table, int corner, int line, State state) {
    State* place = table + corner / kMicrotile * (Table<kKeepsRows>::kLines + 1) + line;
    store_shared<1, State>(reinterpret_cast<float*>(place), {{state}});
  }

  template <bool kAtEdge, int kRowCopies, class States>
  JC_DEVICE void visit(const Accumulators<Tile, Accumulator>& accum, States& states) const {
    const auto common = load<false, kAtEdge>(0, typename Visitor::template Inputs<kColumns>{});
    JC_UNROLL_BY(kRowCopies)
    for (int i = 0; i < Tile::kThreadM; ++i) {
      const int line = position_.row + Layout::row_offset(i);
      Vector<Accumulator, kColumns> picked[kParts];
      dispatch<Tile::kThreadM>(i, [&](auto own) {
        JC_UNROLL
        for (int j = 0; j < Tile::kThreadN; ++j) {
          picked[j / kColumns][j % kColumns] =
              finished<Visitor, Reduction>(accum.values[decltype(own)::kValue][j]);
        }
      });
      const int row = window_.row + line;
      const auto outputs = visitor_.visit(
          picked, load<true, kAtEdge>(kAtEdge ? min_of(row, window_.rows - 1) : row, common));
      if (!kAtEdge || row < window_.rows) store(row, outputs);
      for_each_table(
          [&](auto reducer, auto* table, auto& own, const auto& values) {
            reduce<kAtEdge>(reducer, table, line, values, own);
          },
          states, outputs);
    }
  }

  template <bool kByRow, bool kAtEdge, class Inputs>
  JC_DEVICE Inputs load(int row, Inputs inputs) const {
    visitor_.for_each_input(
        [&](const auto& input, auto& values) {
          if (input.kByRow != kByRow) return;
          JC_UNROLL
          for (int j = 0; j < kColumns; ++j)
            values[j] = input.template load<1>(
                row, kAtEdge ? min_of(column(j), window_.columns - 1) : column(j))[0];
        },
        inputs);
    return inputs;
  }

  template <class Outputs>
  JC_DEVICE void store(int row, const Outputs& outputs) const {
    visitor_.for_each_output(
        [&](const auto& output, const auto& values) {
          JC_UNROLL
          for (int j = 0; j < kColumns; j += kMicrotile)
            output.template store_clipped<kMicrotile>(row, column(j), window_.columns, &values[j]);
        },
        outputs);
  }

  template <bool kAtEdge, class Reducer, class State, class Values, class States>
  JC_DEVICE void reduce(const Reducer& reducer, State* table, int line, Values values,
                        States& states) const {
    const int row = window_.row + line;
    if constexpr (Reducer::kKeepsRows) {
      const auto offset = [](int j) { return Layout::column_offset(j); };
      if constexpr (kAtEdge) values = padded<Reducer>(values, column(0), offset, window_.columns);
      const State state = reducer.reduce(reducer.begin(slot<true>(), row, window_.rows), row,
                                         values, column(0), offset);
      put<true>(table, position_.column, line, state);
    } else if (!kAtEdge || row < window_.rows) {
      JC_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const Vector<typename Reducer::Value, 1> value{{values[j]}};
        states[j] = reducer.add(states[j], value, row, [](int) { return 0; });
      }
    }
  }

  template <class Reducer, class State>
  JC_DEVICE void end(const Reducer& reducer, const State* table) const {
    using Own = Table<Reducer::kKeepsRows>;
    JC_UNROLL_BY(1)
    for (int line = thread_; line < Own::kLines; line += Layout::kThreads) {
      Vector<State, Own::kThreadsPerLine> states;
      JC_UNROLL
      for (int i = 0; i < Own::kThreadsPerLine; ++i)
        states[i] = load_shared<1>(table + i * (Own::kLines + 1) + line)[0];
      const int first = Reducer::kKeepsRows ? window_.row : window_.column;
      const int limit = Reducer::kKeepsRows ? window_.rows : window_.columns;
      reducer.end(slot<Reducer::kKeepsRows>(), first + line, limit, folded<Reducer>(states));
    }
  }

  Visitor visitor_;
  OutputWindow window_;
  float* shared_;
  int thread_;
  ThreadPosition position_;
};

}  // namespace jc
