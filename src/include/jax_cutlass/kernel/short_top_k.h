// This is top_k for rows so short that a warp holds one in its registers, such as a router's
// scores. As in JAX, values are in their total order, and the lower index breaks a tie.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warp_collectives.h"

namespace jc {

// Config gives Value, a float of 16 or 32 bits; kThreads; and kLaneValues, which is how many values
// each lane holds. k is at most the warp's size.
template <class Config>
struct ShortTopK {
  using Value = typename Config::Value;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedFloats = 0;
  static constexpr int kLaneValues = Config::kLaneValues;
  static_assert(kLaneValues <= 32, "one word has a bit for each");

  struct Params {
    const Value* source;
    Value* values;
    int* indices;
    int rows;
    int columns;
    int k;
  };

  // Returns an integer of the same order as the value.
  static JC_DEVICE unsigned key_of(Value value) {
    using Bits = Select<sizeof(Value) == 2, Uint16, Uint32>;
    const unsigned bits = unsigned{reinterpreted<Bits>(value)} << (32 - 8 * sizeof(Value));
    return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
  }

  static JC_DEVICE void run(const Params& params) {
    const int lane = thread_index() % kWarpSize;
    const Offset row =
        Offset{block_index_x()} * (kThreads / kWarpSize) + thread_index() / kWarpSize;
    if (row >= params.rows) return;
    const Value* source = params.source + row * params.columns;
    unsigned keys[kLaneValues];
    unsigned left = 0;  // Bit i is set while value i may still be chosen.
    JC_UNROLL
    for (int i = 0; i < kLaneValues; ++i) {
      const int column = i * kWarpSize + lane;
      keys[i] = key_of(load_global<1>(source + min_of(column, params.columns - 1))[0]);
      left |= column < params.columns ? 1U << i : 0;
    }
    int chosen = 0;  // Lane i gets the column of the value of rank i.
    for (int rank = 0; rank < params.k; ++rank) {
      unsigned best = 0;
      unsigned inverted_column = 0;
      JC_UNROLL
      for (int i = kLaneValues - 1; i >= 0; --i) {
        if ((left >> i & 1U) != 0 && keys[i] >= best) {
          best = keys[i];
          inverted_column = ~static_cast<unsigned>(i * kWarpSize + lane);
        }
      }
      const unsigned greatest = max_sync(best);
      const unsigned column = ~max_sync(best == greatest ? inverted_column : 0);
      if (column % kWarpSize == static_cast<unsigned>(lane)) left &= ~(1U << column / kWarpSize);
      if (rank == lane) chosen = static_cast<int>(column);
    }
    if (lane < params.k) {
      store_global(params.values + row * params.k + lane, load_global<1>(source + chosen));
      store_global<1>(params.indices + row * params.k + lane, {{chosen}});
    }
  }
};

}  // namespace jc
