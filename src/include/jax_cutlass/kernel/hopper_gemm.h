// This is the warp-specialised tensor-core product for Hopper. Blocks are persistent. Each has a
// producer warpgroup, of which one thread loads, and two or three consumer warpgroups.
//
// In the cooperative form the consumers split each tile's rows. In the ping-pong form they take
// alternate tiles, so that one's epilogue overlaps the other's mainloop.
#pragma once

#include "jax_cutlass/arch/warpgroup_mma.h"
#include "jax_cutlass/epilogue/register_epilogue.h"
#include "jax_cutlass/epilogue/warp_epilogue.h"
#include "jax_cutlass/epilogue/warp_partials.h"
#include "jax_cutlass/mainloop/item_queue.h"
#include "jax_cutlass/tile/schedule.h"

namespace jc {

// Config gives kPingPong, kConsumers, kSwapAB, kGathersA, kGathersB, kClaimsItems, kSplitsLastWave,
// kSegmented, Schedule, and what the mainloop and the epilogue need. An epilogue is made for each
// tile before the mainloop, with a window that starts at the warp's first row. A mainloop has these
// members:
//
//   Ring, kSharedBytes    its StageRing, and all the shared memory that it takes
//   Operands              its parameters, whose for_each visits each one that has a tensor map
//   steps(work)           how many stages a tile takes
//   load, load_unaligned  fill those stages, with TMA from one thread or from a whole warpgroup
//   gather                replaces `load` for a whole warpgroup, if an operand has a row index
//   multiply              consumes and releases them, and leaves the accumulators in wgmma's order
//
// TMA needs addresses and strides that are multiples of 16 bytes. The planner has XLA pad the
// strides. Only the kernel sees an odd address, for which the whole producer warpgroup loads.
template <class Config, template <class, int, class> class MainloopOf,
          template <class, int> class EpilogueOf>
struct HopperGemm {
  using Visitor = typename Config::Visitor;
  static constexpr int kParts = Visitor::kAccumulators;
  // A pair of weights shares the tile's columns, or its rows if A and B are swapped.
  static constexpr int kPartsM = Config::kSwapAB ? kParts : 1;
  static constexpr int kOutputM = Config::kTileM / kPartsM;
  using Schedule = typename Config::template Schedule<kOutputM * Config::kCluster,
                                                      Config::kTileN * kPartsM / kParts>;
  using Mainloop = MainloopOf<Config, kParts, Schedule>;
  using Ring = typename Mainloop::Ring;

  static constexpr int kWarpgroupWarps = 4;
  static constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
  static constexpr int kConsumers = Config::kConsumers;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr bool kGathers = Config::kGathersA || Config::kGathersB;
  static constexpr bool kClaimsItems = Config::kClaimsItems;
  static_assert(!kClaimsItems || Config::kCluster == 1);
  // The reducers' states need every register that the producer can spare.
  static constexpr int kProducerRegisters =
      kReduces<Visitor> && kConsumers == 2 && !kGathers && !kClaimsItems ? 24 : 40;
  static constexpr int kCluster = Config::kCluster;
  static constexpr int kConsumersPerTile = Config::kPingPong ? 1 : kConsumers;
  static constexpr int kMmasM = Config::kTileM / kConsumersPerTile / kWgmmaM;
  static constexpr int kTileWarps = kConsumersPerTile * kWarpgroupWarps;
  using Epilogue = EpilogueOf<Config, kMmasM>;
  using Partials = WarpPartials<typename Visitor::Accumulator, kMmasM, Config::kTileN / 2>;
  using Registers = typename Partials::Registers;

  // Shared memory has the stages, a slice for each consumer warp, the barriers and the queue.
  static constexpr int kStageFloats = Mainloop::kSharedBytes / 4;
  static constexpr int kDataFloats =
      kStageFloats + kConsumers * kWarpgroupWarps * Epilogue::kSharedFloats;
  static constexpr int kQueueStart = kDataFloats + (Ring::kBarrierBytes + 2 * 8) / 4;
  static constexpr int kSharedFloats = kQueueStart + (kClaimsItems ? ItemQueue::kFloats : 0);

  // An item of work is one tile for each block of a cluster, in one matrix and one split of K. A
  // split is added to the outermost batch coordinate of the output, as in TiledGemm.
  //
  // With kSplitsLastWave, the first `whole_tiles` items take all of K, and only the other tiles are
  // split. Their accumulators go to `partials`, and kernel/last_wave_reduce.h finishes them.
  // NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): tensor maps align to 64 bytes.
  struct Params {
    typename Mainloop::Operands operands;
    unsigned items;  // A ragged schedule counts its items on the device instead.
    // This is the number of clusters in the grid, which the launcher has fitted to the device.
    // Deriving it from gridDim takes more instructions.
    unsigned clusters;
    Divisor split_items;
    typename Schedule::Params schedule;
    typename Visitor::Params visitor;
    typename Epilogue::Params epilogue;
    unsigned* claimed_items;  // It counts those beyond each block's first, if kClaimsItems.
    float* partials;
    unsigned whole_tiles;
    int segment_k;
  };

  static JC_DEVICE int rank() { return static_cast<int>(block_index_x() % kCluster); }

  // Returns the first row of the result that a warp has within its block's tile.
  static JC_DEVICE int first_row(int warp) {
    const int row = Config::kPingPong ? 0 : warp / kWarpgroupWarps * kMmasM * kWgmmaM;
    return (row + warp % kWarpgroupWarps * kWgmmaWarpM) / kPartsM;
  }

  static JC_DEVICE unsigned items(const Params& params) {
    if constexpr (Schedule::kRagged) {
      return Schedule::tiles(params.schedule);
    } else {
      return params.items;
    }
  }

  static JC_DEVICE Work locate(const Params& params, unsigned item) {
    if constexpr (Config::kSplitsLastWave) {
      const bool is_whole = item < params.whole_tiles;
      const Division split = params.split_items.divide(is_whole ? 0 : item - params.whole_tiles);
      const unsigned tile = is_whole ? item : params.whole_tiles + split.remainder;
      Work work = Schedule::locate(params.schedule, tile, split.quotient);
      work.window.row += rank() * kOutputM;
      if (is_whole) work.k_extent = params.schedule.k;
      return work;
    }
    const Division split = Schedule::kRagged ? Division{0, item} : params.split_items.divide(item);
    Work work = Schedule::locate(params.schedule, split.remainder, split.quotient);
    work.window.row += rank() * kOutputM;
    work.result.index[kBatchAxes - 1] += split.quotient;
    return work;
  }

  template <bool kUsesTma>
  static JC_DEVICE void produce(const Params& params, Ring ring) {
    const unsigned end = items(params);
    [[maybe_unused]] ItemQueue queue(shared_memory() + kQueueStart);
    for (unsigned item = block_index_x() / kCluster; item < end;) {
      [[maybe_unused]] unsigned claimed = 0;
      if (kClaimsItems && thread_index() == 0) claimed = atomic_increment(params.claimed_items);
      const Work work = locate(params, item);
      if constexpr (!kUsesTma) {
        Mainloop::template load_unaligned<kWarpgroupThreads>(params.operands, work, thread_index(),
                                                             ring);
      } else if constexpr (kGathers) {
        Mainloop::gather(params.operands, work, thread_index(), ring);
      } else {
        Mainloop::load(params.operands, work, rank(), ring);
      }
      if constexpr (kClaimsItems) {
        item = params.clusters + claimed;
        if (thread_index() == 0) queue.put(item);
        if constexpr (kUsesTma && !kGathers) {
          queue.skip();
        } else {
          item = queue.take();
        }
      } else {
        item += params.clusters;
      }
    }
    // A thread must not exit while its copies are in flight.
    if constexpr (kUsesTma && kGathers) {
      cp_async_commit();
      cp_async_wait<0>();
    }
    if constexpr (kCluster > 1) {
      // The block must stay until the others have arrived at its barriers for the last time.
      for (int i = 0; i < Config::kStages; ++i, ring.advance()) ring.wait_until_empty();
    }
  }

  // With kSegmented, it sums each segment of K on its own, and then adds those sums in order.
  template <class Issued>
  static JC_DEVICE void multiply(const Params& params, Work work, int row, int lane, Ring& ring,
                                 Registers& accum, Issued issued) {
    if constexpr (!Config::kSegmented) {
      Mainloop::multiply(params.operands, work, row, lane, ring, accum, issued);
    } else {
      constexpr int kCount = Config::kTileN / 2;
      Registers segment = {};
      JC_UNROLL
      for (auto& registers : segment) fence_operands(registers);
      JC_UNROLL
      for (int i = 0; i < kMmasM * kCount; ++i) accum[i / kCount][i % kCount] = 0;
      JC_UNROLL_BY(1)
      for (int left = work.k_extent; left > 0; left -= params.segment_k) {
        work.k_extent = min_of(left, params.segment_k);
        Mainloop::multiply(params.operands, work, row, lane, ring, segment, [&] {
          if (left <= params.segment_k) issued();
        });
        JC_UNROLL
        for (int i = 0; i < kMmasM * kCount; ++i)
          accum[i / kCount][i % kCount] += segment[i / kCount][i % kCount];
      }
    }
  }

  static JC_DEVICE void consume(const Params& params, Ring ring, SharedAddress order_barriers,
                                int warp) {
    const int lane = thread_index() % kWarpSize;
    const int consumer = warp / kWarpgroupWarps;
    const int row = Config::kPingPong ? 0 : consumer * kMmasM * kWgmmaM;
    float* slice = shared_memory() + kStageFloats + warp * Epilogue::kSharedFloats;
    Registers accum = {};

    unsigned count = 0;
    const unsigned end = items(params);
    ItemQueue queue(shared_memory() + kQueueStart);
    const auto after = [&](unsigned item) {
      return kClaimsItems ? queue.take() : item + params.clusters;
    };
    for (unsigned item = block_index_x() / kCluster; item < end; item = after(item), ++count) {
      const Work work = locate(params, item);
      const int steps = Mainloop::steps(work);
      if constexpr (Config::kPingPong) {
        if (static_cast<int>(count % 2) != consumer) {
          ring.skip(steps);
          continue;
        }
      }
      const auto wait_for_turn = [&] {
        // An mbarrier tells only two phases apart, so the other consumer's stages must arrive
        // first.
        if constexpr (Config::kPingPong)
          mbarrier_wait(order_barriers + 8 * consumer, (count / 2 + 1 - consumer) % 2);
      };
      const auto yield = [&] {
        if (Config::kPingPong && lane == 0) mbarrier_arrive(order_barriers + 8 * (1 - consumer));
      };
      if constexpr (Config::kSplitsLastWave) {
        if (item >= params.whole_tiles) {
          wait_for_turn();
          multiply(params, work, row, lane, ring, accum, yield);
          const unsigned block = (item - params.whole_tiles) * kCluster + rank();
          Partials::store(params.partials, block * kTileWarps + warp % kTileWarps, lane, accum);
          continue;
        }
      }

      OutputWindow window = work.window;
      const bool idle = Config::kRaggedM && window.row + row / kPartsM >= window.rows;
      window.row += first_row(warp);
      Epilogue epilogue(params.epilogue, params.visitor, work.result, window, slice, lane);
      if constexpr (kReduces<Visitor> || Visitor::kFlipDistance > 0) {
        // The compiler cannot see that a tile's first wgmma ignores the accumulators. Once they are
        // cleared, the epilogue may use the registers of those that it has visited.
        JC_UNROLL
        for (auto& registers : accum) {
          JC_UNROLL
          for (float& value : registers) value = 0;
          fence_operands(registers);
        }
      }

      wait_for_turn();
      if (idle) {
        ring.pass(steps, lane);
        yield();
        continue;
      }
      multiply(params, work, row, lane, ring, accum, yield);
      epilogue.write(accum);
    }
    Epilogue::finish();
  }

  static JC_DEVICE void run(const Params& params) {
    if (Visitor::is_skipped(params.visitor)) return;
    const SharedAddress barriers = shared_address(shared_memory() + kDataFloats);
    const SharedAddress order_barriers = barriers + Ring::kBarrierBytes;
    const Ring ring(shared_address(shared_memory()), barriers);
    bool uses_tma = true;
    params.operands.for_each([&](const auto& operand) { uses_tma &= operand.is_tma_aligned(); });
    if (thread_index() == 0) {
      if (uses_tma) {
        params.operands.for_each([](const auto& operand) { prefetch_tensor_map(operand.map); });
      }
      const int arrivals = uses_tma ? 1 + (kGathers ? kWarpgroupThreads : 0) : kWarpgroupThreads;
      ring.initialize(arrivals, kTileWarps);
      if constexpr (kClaimsItems) {
        const int warpgroups = kConsumers + (uses_tma && !kGathers ? 0 : 1);
        ItemQueue(shared_memory() + kQueueStart).initialize(warpgroups * kWarpgroupWarps);
      }
      for (int consumer = 0; consumer < 2; ++consumer)
        mbarrier_init(order_barriers + 8 * consumer, kWarpgroupWarps);
    }
    fence_mbarrier_init_and_sync<kCluster>();

    const int warp = warp_index();
    if (warp < kWarpgroupWarps) {
      setmaxnreg_dec<kProducerRegisters>();
      if (!uses_tma) {
        produce<false>(params, ring);
      } else if (kGathers || thread_index() == 0) {
        produce<true>(params, ring);
      }
    } else {
      // The consumers take all the registers that the SM has left.
      setmaxnreg_inc<(504 - kProducerRegisters) / kConsumers / 8 * 8>();
      consume(params, ring, order_barriers, warp - kWarpgroupWarps);
    }
  }
};

}  // namespace jc
