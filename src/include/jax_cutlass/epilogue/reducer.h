// A reducer folds a visitor's values along the rows or the columns of a tile, and writes one
// partial result for each. XLA then merges the tiles' partial results, so nothing needs an atomic.
//
// Its operation has these members. No result depends on the order in which values arrive, except
// for the rounding of sums.
//
//   Value, State                        a value, and what a thread remembers of the values so far
//   padding()                           a value that changes no state
//   identity()                          the state before any value
//   add(state, values, first, offset)   value i has the index first + offset(i), which grows with i
//   combine(state, state)
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/arithmetic.h"
#include "jax_cutlass/tile/tensor_ref.h"

namespace jc {

template <class T>
JC_DEVICE bool is_nan(T x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

template <class First, class Second>
struct alignas(2 * sizeof(First)) StatePair {
  First first;
  Second second;
};

// Combines the values as a balanced tree, whose depth is what a warp waits for.
template <class Combination, class T, int kWidth>
JC_DEVICE T folded(Vector<T, kWidth> values) {
  JC_UNROLL
  for (int step = 1; step < kWidth; step *= 2) {
    JC_UNROLL
    for (int i = 0; i + step < kWidth; i += 2 * step)
      values[i] = Combination::combine(values[i], values[i + step]);
  }
  return values[0];
}

// This is a sum, a minimum or a maximum.
template <class T, class Combination>
struct Fold {
  using Value = T;
  using State = T;

  static JC_DEVICE T padding() { return Combination::template identity<T>(); }
  static JC_DEVICE T identity() { return padding(); }
  static JC_DEVICE T combine(T a, T b) { return Combination::combine(a, b); }

  template <int kWidth, class OffsetOf>
  static JC_DEVICE T add(T state, const Vector<T, kWidth>& values, int /*first*/,
                         OffsetOf /*offset*/) {
    return combine(state, folded<Combination>(values));
  }
};

// This is the maximum in the total order that top_k follows, where a NaN's sign puts it at either
// end. A state is an integer of the same order as its value.
template <class T>
struct TotalOrderMaximum {
  using Value = T;
  using State = Select<kIsReal<T>, Select<sizeof(T) == 8, Int64, Int32>, T>;

  static JC_DEVICE State identity() { return Maximum::identity<State>(); }
  static JC_DEVICE T padding() { return reinterpreted<T>(flipped(identity())); }
  static JC_DEVICE State combine(State a, State b) { return max_of(a, b); }

  // Turns a value's bits into its state, and back.
  static JC_DEVICE State flipped(State bits) {
    if constexpr (kIsReal<T>) {
      return bits ^ (bits >> (8 * sizeof(T) - 1) & Minimum::identity<State>());
    } else {
      return bits;
    }
  }

  template <int kWidth, class OffsetOf>
  static JC_DEVICE State add(State state, const Vector<T, kWidth>& values, int /*first*/,
                             OffsetOf /*offset*/) {
    Vector<State, kWidth> keys;
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) keys[i] = flipped(reinterpreted<State>(values[i]));
    return combine(state, folded<Maximum>(keys));
  }
};

// A state is the extremum and its index. As in JAX, a NaN wins, and the lower index breaks a tie.
template <class T, bool kGreatest>
struct ArgExtremum {
  using Value = T;
  using State = StatePair<T, int>;

  static JC_DEVICE T padding() { return Extremum<kGreatest>::template identity<T>(); }
  static JC_DEVICE State identity() { return {padding(), Minimum::identity<int>()}; }

  static JC_DEVICE State combine(State a, State b) {
    const auto beats = [](T x, T y) { return !is_nan(y) && !(kGreatest ? x <= y : x >= y); };
    const bool keeps = a.second < b.second ? !beats(b.first, a.first) : beats(a.first, b.first);
    return {keeps ? a.first : b.first, keeps ? a.second : b.second};
  }

  template <int kWidth, class OffsetOf>
  static JC_DEVICE State add(State state, const Vector<T, kWidth>& values, int first,
                             OffsetOf offset) {
    const T best = folded<Extremum<kGreatest>>(values);
    int place = offset(kWidth - 1);
    JC_UNROLL
    for (int i = kWidth - 2; i >= 0; --i)
      place = values[i] == best || is_nan(values[i]) ? offset(i) : place;
    return combine(state, {best, first + place});
  }
};

// A state is the maximum, and the sum of exp(value - shift). The shift is the maximum if that is
// finite, and otherwise zero, so that infinities give no NaN.
template <class T>
struct SumExp {
  using Value = T;
  using State = StatePair<T, T>;

  static JC_DEVICE T padding() { return Maximum::identity<T>(); }
  static JC_DEVICE State identity() { return {padding(), T{}}; }

  static JC_DEVICE State combine(State a, State b) {
    const T most = maximum(a.first, b.first);
    const T by = shift(most);
    return {most, multiply_add(a.second, exp_of(a.first - by), b.second * exp_of(b.first - by))};
  }

  template <int kWidth, class OffsetOf>
  static JC_DEVICE State add(State state, Vector<T, kWidth> values, int /*first*/,
                             OffsetOf /*offset*/) {
    const T most = maximum(state.first, folded<Maximum>(values));
    const T by = shift(most);
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] = exp_of(values[i] - by);
    return {most, multiply_add(state.second, exp_of(state.first - by), folded<Addition>(values))};
  }

 private:
  static JC_DEVICE T shift(T most) { return is_nan(most * T{}) ? T{} : most; }

  // The largest term is 1, beside which the flushed subnormals and the small terms' errors vanish.
  static JC_DEVICE float exp_of(float x) { return quick_exp2(kLog2E * x); }
  static JC_DEVICE double exp_of(double x) { return ::exp(x); }
};

// Partial results lie as [matrix][slot][line]. A line is a row if kKeepsRows and otherwise a
// column, and a slot is the range along it that one state covers.
template <class Operation, bool kKeepsRowsOfTile>
class Reducer : public Operation {
 public:
  using State = typename Operation::State;
  static constexpr bool kKeepsRows = kKeepsRowsOfTile;
  // A sparse reducer has no work in most slots, and `has_work` says in which. Its `end` does
  // nothing.
  static constexpr bool kIsSparse = false;

  struct Params {
    void* parts[2];  // The second is for the second member of a StatePair.
    int slots;
    int lines;
  };

  JC_DEVICE Reducer(const Params& params, const BatchCoord& batch)
      : params_(params), first_slot_(static_cast<Offset>(batch.linear) * params.slots) {}

  // Both ignore a line from `limit` on, where the matrix or a ragged group has ended.
  JC_DEVICE State begin(int /*slot*/, int /*line*/, int /*limit*/) const {
    return Operation::identity();
  }

  template <class Values, class OffsetOf>
  JC_DEVICE State reduce(State state, int /*line*/, const Values& values, int first,
                         OffsetOf offset) const {
    return Operation::add(state, values, first, offset);
  }

  JC_DEVICE void end(int slot, int line, int limit, State state) const {
    if (line < limit) store((first_slot_ + slot) * params_.lines + line, 0, state);
  }

 private:
  template <class T>
  JC_DEVICE void store(Offset place, int part, T value) const {
    store_global<1>(static_cast<T*>(params_.parts[part]) + place, {{value}});
  }

  template <class First, class Second>
  JC_DEVICE void store(Offset place, int /*part*/, StatePair<First, Second> pair) const {
    store(place, 0, pair.first);
    store(place, 1, pair.second);
  }

  const Params& params_;
  Offset first_slot_;
};

template <class T>
struct TopKWorkspace {
  using Key = typename TotalOrderMaximum<T>::State;

  const Key* maxima;  // These are the partial results of the first run.
  int* chosen;        // Each line has the k slots with the greatest maxima,
  Key* bounds;        // the least of those maxima,
  T* values;          // and those slots' values.
  int slots;
  int lines;
  int k;
};

// The k greatest values of a line lie in the k slots with the greatest maxima. So top_k runs the
// product twice: once to find those slots, and once with this reducer, which stores their values.
template <class T, int kSlotWidth>
class SlotSelector {
 public:
  using Value = T;
  using State = T*;  // It is where the slot's values go, or null.
  using Params = TopKWorkspace<T>;
  static constexpr bool kKeepsRows = true;
  static constexpr bool kIsSparse = true;

  JC_DEVICE SlotSelector(const Params& params, const BatchCoord& batch)
      : params_(params), matrix_(batch.linear) {}

  static JC_DEVICE T padding() { return {}; }
  static JC_DEVICE State combine(State a, State /*b*/) { return a; }

  static JC_DEVICE bool has_work(State state, int /*first*/, int /*width*/) {
    return state != nullptr;
  }

  JC_DEVICE State begin(int slot, int line, int limit) const {
    if (line >= limit) return nullptr;
    const Offset row = matrix_ * params_.lines + line;
    const auto* maxima = params_.maxima + (matrix_ * params_.slots + slot) * params_.lines;
    if (load_global<1>(maxima + line)[0] < load_global<1>(params_.bounds + row)[0]) return nullptr;
    State state = nullptr;
    JC_UNROLL_BY(4)
    for (Offset i = row * params_.k; i < (row + 1) * params_.k; ++i) {
      if (load_global<1>(params_.chosen + i)[0] == slot) state = params_.values + i * kSlotWidth;
    }
    return state;
  }

  template <int kWidth, class OffsetOf>
  JC_DEVICE State reduce(State state, int /*line*/, const Vector<T, kWidth>& values, int first,
                         OffsetOf offset) const {
    if (state != nullptr) {
      T* target = state + static_cast<unsigned>(first) % kSlotWidth;
      JC_UNROLL
      for (int i = 0; i < kWidth; ++i) store_global<1>(target + offset(i), {{values[i]}});
    }
    return state;
  }

  JC_DEVICE void end(int /*slot*/, int /*line*/, int /*limit*/, State /*state*/) const {}

 private:
  const Params& params_;
  Offset matrix_;
};

// Stores the one value in each row whose column a label gives. Its results are final, and are left
// unwritten for a label out of range.
template <class T>
class Picker {
 public:
  using Value = T;
  using State = int;  // It is the label.
  static constexpr bool kKeepsRows = true;
  static constexpr bool kIsSparse = true;

  struct Params {
    T* values;  // Both lie as [matrix][line].
    const int* labels;
    int lines;
  };

  JC_DEVICE Picker(const Params& params, const BatchCoord& batch)
      : params_(params), first_line_(static_cast<Offset>(batch.linear) * params.lines) {}

  static JC_DEVICE T padding() { return {}; }
  static JC_DEVICE State combine(State a, State /*b*/) { return a; }

  static JC_DEVICE bool has_work(State label, int first, int width) {
    return label >= first && label - first < width;
  }

  JC_DEVICE State begin(int /*slot*/, int line, int limit) const {
    return line < limit ? load_global<1>(params_.labels + first_line_ + line)[0] : -1;
  }

  template <int kWidth, class OffsetOf>
  JC_DEVICE State reduce(State label, int line, const Vector<T, kWidth>& values, int first,
                         OffsetOf offset) const {
    T picked{};
    bool is_own = false;
    JC_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      picked = label - first == offset(i) ? values[i] : picked;
      is_own |= label - first == offset(i);
    }
    if (is_own) store_global<1>(params_.values + first_line_ + line, {{picked}});
    return label;
  }

  JC_DEVICE void end(int /*slot*/, int /*line*/, int /*limit*/, State /*state*/) const {}

 private:
  const Params& params_;
  Offset first_line_;
};

// Returns `values` with the reducer's padding in place of those from index `end` on.
template <class Reducer, class Values, class OffsetOf>
JC_DEVICE Values padded(Values values, int first, OffsetOf offset, int end) {
  JC_UNROLL
  for (int i = 0; i < static_cast<int>(sizeof(values) / sizeof(values[0])); ++i)
    values[i] = offset(i) < end - first ? values[i] : Reducer::padding();
  return values;
}

}  // namespace jc
