// The tensor-core product for Hopper. Blocks are persistent, and each has a producer warpgroup, of
// which one thread loads, and two or three consumer warpgroups.
//
// In the cooperative form the consumers split each tile's rows. In the ping-pong form they take
// whole tiles in turn, so that one's epilogue hides behind the other's multiplying.
#pragma once

#include "jax_cutlass/epilogue/register_epilogue.h"
#include "jax_cutlass/epilogue/warp_epilogue.h"
#include "jax_cutlass/mainloop/dequantizing_mainloop.h"
#include "jax_cutlass/mainloop/promoting_mainloop.h"
#include "jax_cutlass/mainloop/three_pass_mainloop.h"
#include "jax_cutlass/mainloop/warpgroup_mainloop.h"
#include "jax_cutlass/tile/schedule.h"

namespace jc {

// Config gives kPingPong, kConsumers, kExchanged, Schedule, and what the mainloop and the epilogue
// need. An epilogue is made for each tile before the mainloop, with a window that starts at the
// warp's first row.
template <class Config, template <class, int, class> class MainloopOf,
          template <class, int> class EpilogueOf>
struct HopperGemm {
  using OutputOp = typename Config::OutputOp;
  static constexpr int kParts = OutputOp::kAccumulators;
  // A pair of weights shares the tile's columns, or its rows if the operands are exchanged.
  static constexpr int kRowParts = Config::kExchanged ? kParts : 1;
  static constexpr int kResultRows = Config::kRows / kRowParts;
  using Schedule = typename Config::template Schedule<kResultRows * Config::kCluster,
                                                      Config::kColumns * kRowParts / kParts>;
  using Mainloop = MainloopOf<Config, kParts, Schedule>;
  using Ring = typename Mainloop::Ring;

  static constexpr int kGroupWarps = 4;
  static constexpr int kGroupThreads = kGroupWarps * kWarpSize;
  static constexpr int kConsumers = Config::kConsumers;
  static constexpr int kThreads = (1 + kConsumers) * kGroupThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kCluster = Config::kCluster;
  static constexpr int kSharers = Config::kPingPong ? 1 : kConsumers;  // Of one tile.
  static constexpr int kBands = Config::kRows / kSharers / kMmaRows;
  using Epilogue = EpilogueOf<Config, kBands>;

  // Shared memory has the stages, a slice for each consumer warp, and then the barriers.
  static constexpr int kStageFloats = Mainloop::kSharedBytes / 4;
  static constexpr int kDataFloats =
      kStageFloats + kConsumers * kGroupWarps * Epilogue::kSharedFloats;
  static constexpr int kSharedFloats = kDataFloats + (Ring::kBarrierBytes + 2 * 8) / 4;

  // An item of work is one tile for each block of a cluster, in one matrix and one split of K. A
  // split is added to the outermost batch coordinate of the output, as in TiledGemm.
  struct Params {
    typename Mainloop::Operands operands;
    unsigned items;  // Unless the schedule is ragged.
    unsigned clusters;
    Divisor split_items;
    typename Schedule::Params schedule;
    typename OutputOp::Params output;
    typename Epilogue::Params epilogue;
  };

  static JC_DEVICE int rank() { return static_cast<int>(block_index_x() % kCluster); }

  static JC_DEVICE unsigned items(const Params& params) {
    if constexpr (Schedule::kRagged) {
      return Schedule::tiles(params.schedule);
    } else {
      return params.items;
    }
  }

  static JC_DEVICE Work locate(const Params& params, unsigned item) {
    const Division split = Schedule::kRagged ? Division{0, item} : params.split_items.divide(item);
    Work work = Schedule::locate(params.schedule, split.remainder, split.quotient);
    work.window.row += rank() * kResultRows;
    work.result.index[kBatchAxes - 1] += split.quotient;
    return work;
  }

  template <bool kMapped>
  static JC_DEVICE void produce(const Params& params, Ring ring) {
    const unsigned end = items(params);
    for (unsigned item = block_index_x() / kCluster; item < end; item += params.clusters) {
      if constexpr (kMapped) {
        Mainloop::load(params.operands, locate(params, item), rank(), ring);
      } else {
        Mainloop::template gather<kGroupThreads>(params.operands, locate(params, item),
                                                 thread_index(), ring);
      }
    }
    if constexpr (kCluster > 1) {
      // The block must stay until the others have arrived at its barriers for the last time.
      for (int i = 0; i < Config::kStages; ++i, ring.advance()) ring.wait_until_empty();
    }
  }

  static JC_DEVICE void consume(const Params& params, Ring ring, SharedAddress turns, int warp) {
    const int lane = thread_index() % kWarpSize;
    const int group = warp / kGroupWarps;
    const int row = Config::kPingPong ? 0 : group * kBands * kMmaRows;
    float* slice = shared_memory() + kStageFloats + warp * Epilogue::kSharedFloats;
    float sums[kBands][Config::kColumns / 2] = {};

    unsigned count = 0;
    const unsigned end = items(params);
    for (unsigned item = block_index_x() / kCluster; item < end; item += params.clusters, ++count) {
      const Work work = locate(params, item);
      const int steps = Mainloop::steps(work);
      if constexpr (Config::kPingPong) {
        if (static_cast<int>(count % 2) != group) {
          ring.skip(steps);
          continue;
        }
      }
      OutputWindow window = work.window;
      const bool idle = Config::kRaggedRows && window.row + row >= window.rows;
      window.row += (row + warp % kGroupWarps * (kMmaRows / kGroupWarps)) / kRowParts;
      Epilogue epilogue(params.epilogue, params.output, work.result, window, slice, lane);

      if constexpr (Config::kPingPong) {
        // A barrier tells only two phases apart, so the other's stages must have come first.
        wait_for_phase(turns + 8 * group, (count / 2 + 1 - group) % 2);
      }
      const auto yield = [&] {
        if (Config::kPingPong && lane == 0) arrive(turns + 8 * (1 - group));
      };
      if (idle) {
        ring.pass(steps, lane);
        yield();
        continue;
      }
      Mainloop::multiply(params.operands, work, row, lane, ring, sums, yield);
      epilogue.write(sums);
    }
    Epilogue::finish();
  }

  static JC_DEVICE void run(const Params& params) {
    const SharedAddress barriers = shared_address(shared_memory() + kDataFloats);
    const SharedAddress turns = barriers + Ring::kBarrierBytes;
    const Ring ring(shared_address(shared_memory()), barriers);
    bool mapped = true;
    params.operands.for_each([&](const auto& operand) { mapped &= operand.is_mapped(); });
    if (thread_index() == 0) {
      if (mapped) {
        params.operands.for_each([](const auto& operand) { prefetch_tensor_map(operand.map); });
      }
      ring.initialize(mapped ? 1 : kGroupThreads, kSharers * kGroupWarps);
      for (int group = 0; group < 2; ++group) init_barrier(turns + 8 * group, kGroupWarps);
    }
    publish_barriers<kCluster>();

    const int warp = warp_index();
    if (warp < kGroupWarps) {
      shrink_registers<40>();
      if (!mapped) {
        produce<false>(params, ring);
      } else if (thread_index() == 0) {
        produce<true>(params, ring);
      }
    } else {
      grow_registers<kConsumers == 2 ? 232 : 152>();  // All that the SM has left.
      consume(params, ring, turns, warp - kGroupWarps);
    }
  }
};

}  // namespace jc
