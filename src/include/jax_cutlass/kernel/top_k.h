// These kernels follow the two runs of a product for top_k (see SlotSelector in
// epilogue/reducer.h). A warp takes one row, and lane i ends up with its i-th best entry.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/fragment_reductions.h"

namespace jc {

// Config gives Value, kSlotWidth, kThreads, and kChoosesSlots for the first of the two kernels.
template <class Config>
struct TopK {
  using Value = typename Config::Value;
  using Order = TotalOrderMaximum<Value>;
  using Key = typename Order::State;
  using Best = ArgExtremum<Key, true>;
  using Entry = typename Best::State;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedFloats = 0;

  struct Params {
    TopKWorkspace<Value> workspace;
    Value* values;  // Both results lie as [matrix][line][k].
    int* indices;
    int matrices;
    int columns;
  };

  template <class Operation, class State>
  static JC_DEVICE State of_warp(State state, int lane) {
    JC_UNROLL
    for (int bit = 1; bit < kWarpSize; bit *= 2)
      state = Operation::combine(state, shuffle(state, lane ^ bit));
    return state;
  }

  // Each lane holds the best entry that is left in its stripe, which is every 32nd place.
  template <class EntryAt>
  static JC_DEVICE Entry best_entries(int k, int count, EntryAt entry_at, int lane) {
    const auto scan = [&](int first, int step, auto is_left) {
      Entry best = Best::identity();
      JC_UNROLL_BY(4)
      for (int place = first; place < count; place += step) {
        const Entry entry = entry_at(place);
        best = is_left(entry) ? Best::combine(best, entry) : best;
      }
      return best;
    };
    Entry own = scan(lane, kWarpSize, [](Entry) { return true; });
    Entry result = Best::identity();
    JC_UNROLL_BY(1)
    for (int rank = 0; rank < k; ++rank) {
      const Entry best = of_warp<Best>(own, lane);
      result = lane == rank ? best : result;
      const int stripe = of_warp<Minimum>(own.second == best.second ? lane : kWarpSize, lane);
      const Entry next = scan(stripe + lane * kWarpSize, kWarpSize * kWarpSize, [&](Entry entry) {
        return entry.first < best.first ||
               (entry.first == best.first && entry.second > best.second);
      });
      const Entry of_stripe = of_warp<Best>(next, lane);
      own = lane == stripe ? of_stripe : own;
    }
    return result;
  }

  static JC_DEVICE void run(const Params& params) {
    const TopKWorkspace<Value>& work = params.workspace;
    const int lane = thread_index() % kWarpSize;
    const Offset row =
        static_cast<Offset>(block_index_x()) * (kThreads / kWarpSize) + thread_index() / kWarpSize;
    const Offset matrix = row / work.lines;
    if (matrix >= params.matrices) return;
    const Offset first = row * work.k;
    if constexpr (Config::kChoosesSlots) {
      const Key* maxima = work.maxima + matrix * work.slots * work.lines + row % work.lines;
      const auto entry_at = [&](int slot) {
        return Entry{load_global<1>(maxima + static_cast<Offset>(slot) * work.lines)[0], slot};
      };
      const Entry entry = best_entries(work.k, work.slots, entry_at, lane);
      if (lane < work.k) store_global<1>(work.chosen + first + lane, {{entry.second}});
      if (lane == work.k - 1) store_global<1>(work.bounds + row, {{entry.first}});
    } else {
      const auto entry_at = [&](int place) {
        const int slot = load_global<1>(work.chosen + first + place / Config::kSlotWidth)[0];
        const int offset = place % Config::kSlotWidth;
        if (offset >= params.columns - slot * Config::kSlotWidth) return Best::identity();
        const Value value = load_global<1>(work.values + first * Config::kSlotWidth + place)[0];
        return Entry{Order::flipped(reinterpreted<Key>(value)), slot * Config::kSlotWidth + offset};
      };
      const Entry entry = best_entries(work.k, work.k * Config::kSlotWidth, entry_at, lane);
      if (lane >= work.k) return;
      store_global<1>(params.values + first + lane,
                      {{reinterpreted<Value>(Order::flipped(entry.first))}});
      store_global<1>(params.indices + first + lane, {{entry.second}});
    }
  }
};

}  // namespace jc
