// This is Hopper's mainloop for quantised weights and 16-bit activations.
//
// Only wgmma's A may come from registers, so A and B are swapped: a tile's rows are the weights'
// outputs, and its columns are the activations' rows. A warpgroup dequantises 64 values of K while
// the tensor cores multiply the 64 before them.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warpgroup_mma.h"
#include "jax_cutlass/mainloop/code_readers.h"
#include "jax_cutlass/mainloop/gathered_activations.h"
#include "jax_cutlass/mainloop/scale_readers.h"
#include "jax_cutlass/mainloop/stage_ring.h"
#include "jax_cutlass/mainloop/tma_bytes.h"

namespace jc {

// Config gives Element, the tile (kTileM, kTileN, kTileK), kStages, kCluster, kGathersB, the
// readers CodeReader and ScaleReader, and what those and the Dequantizer need. A cluster's blocks
// share the activations.
template <class Config, int kParts, class Schedule>
struct DequantizingMainloop {
  using Element = typename Config::Element;
  using Codes = typename Config::template CodeReader<Config, kParts>;
  using Scales = typename Config::template ScaleReader<Config, kParts>;
  static constexpr int kTileK = Config::kTileK;

  // A stage has the activations in chunks of K, and then each weight's codes.
  using Chunk = SwizzledTile<Element, Config::kTileN, true>;
  static constexpr int kChunks = kTileK / kChunkK;
  static_assert(Chunk::kTileK == kChunkK && kChunks % 2 == 0);
  static constexpr int kCodesStart = kChunks * Chunk::kBytes;
  using Ring = StageRing<Config::kStages, kCodesStart + kParts * Codes::kBytes, Config::kCluster>;

  // The scales and zero points lie after all stages, which must start at multiples of 1024 bytes.
  static constexpr int kSharedBytes = Ring::kBytes + Config::kStages * kParts * Scales::kBytes;

  struct Operands {
    TmaOperand<Element> activations;
    typename Codes::Operand codes[kParts];
    typename Scales::Params scales;
    int transaction_bytes;  // As in WarpgroupMainloop, the box may end where the activations do.
    TensorRef<const float> tensor_scales[kParts];
    float codebook[Config::kCodebookSize];
    RowIndex row_index;  // With kGathersB, it picks the activations' rows.

    template <class Visit>
    JC_DEVICE void for_each(Visit visit) const {
      visit(activations);
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        visit(codes[part]);
        scales.for_each(part, visit);
      }
    }
  };

  static JC_DEVICE int steps(const Work& work) { return (work.k_extent + kTileK - 1) / kTileK; }

  static JC_DEVICE void load(const Operands& operands, const Work& work, int rank, Ring& ring) {
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      ring.wait_until_empty();
      copy(operands, work, step, ring,
           ByTma{work.operands, ring.expect_transaction(operands.transaction_bytes), rank});
    }
  }

  static JC_DEVICE void gather(const Operands& operands, const Work& work, int thread, Ring& ring) {
    const Gathered rows(operands.activations, operands.row_index, work, thread);
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      ring.wait_until_empty();
      if (thread == 0) {
        copy(operands, work, step, ring,
             ByTma{work.operands, ring.expect_transaction(operands.transaction_bytes), 0});
      }
      rows.template load<true>(place(ring.data()), work.k + step * kTileK);
      ring.fill_after_copies();
    }
  }

  template <int kThreads>
  static JC_DEVICE void load_unaligned(const Operands& operands, const Work& work, int thread,
                                       Ring& ring) {
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      ring.wait_until_empty();
      copy(operands, work, step, ring, ByThreads<kThreads>{work.operands, thread});
      if constexpr (Config::kGathersB) {
        Gathered(operands.activations, operands.row_index, work, thread)
            .template load<false>(place(ring.data()), work.k + step * kTileK);
      }
      fence_proxy_async();
      ring.fill();
    }
  }

  template <int kCount, class Issued>
  static JC_DEVICE void multiply(const Operands& operands, const Work& work, int row, unsigned lane,
                                 Ring& ring, float (&accum)[1][kCount], Issued /*issued*/) {
    static_assert(!Config::kPingPong);
    const WarpOutputs<kParts> outputs(row + thread_index() / kWarpSize % 4 * 16, lane);
    const Codes codes(outputs, work);
    Scales scales(operands.scales, outputs, work);
    DequantizerConstants constants[kParts];
    JC_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const float* tensor_scale = operands.tensor_scales[part].matrix(work.operands);
      constants[part] = {Config::kTensorScale ? load_global<1>(tensor_scale)[0] : 1.0F,
                         operands.codebook[lane % Config::kCodebookSize]};
    }
    // wgmma reads one set of fragments while the other is being made.
    Vector<unsigned, 4> fragments[2][kInstructions];
    unsigned previous = 0;
    JC_UNROLL_BY(1)
    for (int step = 0; step < steps(work); ++step, ring.advance()) {
      const Uint64 activations = Chunk::descriptor(ring.data(), 0, 0);
      ring.wait_until_full();
      if constexpr (Config::kGathersB) fence_proxy_async();  // wgmma must see what cp.async wrote.
      typename Codes::Words words = codes.load(ring.data() + kCodesStart, step, 0);
      scales.begin(stage_scales(ring), step, constants);
      JC_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        auto& a = fragments[chunk % 2];
        JC_UNROLL
        for (int i = 0; i < kChunkRegisters; ++i)
          a[i / 4][i % 4] = scales.dequantizer(chunk, i)(codes.pair(words, i));
        JC_UNROLL
        for (int i = 0; i < kChunkRegisters; ++i) fence_operand(a[i / 4][i % 4]);
        if (chunk + 1 < kChunks) words = codes.load(ring.data() + kCodesStart, step, chunk + 1);
        wgmma_fence();
        JC_UNROLL
        for (int i = 0; i < kInstructions; ++i) {
          const int bytes = chunk * Chunk::kBytes + i * Chunk::kMmaBytes;
          wgmma_async<Element>(accum[0], a[i], Chunk::advanced(activations, bytes),
                               step > 0 || bytes > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();  // The chunk before this one is done, and its fragments are free.
        if (chunk == 0 && step > 0) ring.release(previous, lane);
      }
      previous = ring.stage();
    }
    wgmma_wait<0>();
    const bool is_empty = Schedule::kRagged && work.k_extent == 0;
    if (!is_empty) ring.release(previous, lane);
    fence_operands(accum[0]);
    if constexpr (Dequantizer<Config>::kLeavesTensorScale) {
      JC_UNROLL
      for (int i = 0; i < kCount; ++i)
        accum[0][i] *=
            Dequantizer<Config>::kLeftFactor * constants[outputs.part(i / 2 % 2)].tensor_scale;
    }
    if (is_empty) {
      JC_UNROLL
      for (float& value : accum[0]) value = 0;
      fence_operands(accum[0]);
    }
  }

 private:
  // One chunk takes this many wgmma instructions.
  static constexpr int kInstructions = Chunk::kTileK / Chunk::kMmaK;

  using Gathered = GatheredActivations<Element, Chunk, kChunks>;

  static JC_DEVICE float* place(SharedAddress address) {
    return shared_memory() + (address - shared_address(shared_memory())) / 4;
  }

  static JC_DEVICE SharedAddress stage_scales(const Ring& ring) {
    return ring.end() + ring.stage() * (kParts * Scales::kBytes);
  }

  struct ByTma {
    const BatchCoord& batch;
    SharedAddress barrier;
    int rank;

    template <class Tile, int kMulticast, class Operand>
    JC_DEVICE void tile(const Operand& operand, SharedAddress target, int outer, int k) const {
      operand.template load<Tile, kMulticast>(target, barrier, batch, outer, k,
                                              kMulticast > 1 ? rank : 0);
    }

    template <int kBytes, int kLines>
    JC_DEVICE void box(const TmaBytes& bytes, SharedAddress target, PitchLinear at) const {
      bytes.load(target, barrier, batch, at);
    }
  };

  template <int kThreads>
  struct ByThreads {
    const BatchCoord& batch;
    int thread;

    template <class Tile, int kMulticast, class Operand>
    JC_DEVICE void tile(const Operand& operand, SharedAddress target, int outer, int k) const {
      operand.template load_unaligned<Tile, kThreads>(place(target), batch, outer, k, thread);
    }

    template <int kBytes, int kLines>
    JC_DEVICE void box(const TmaBytes& bytes, SharedAddress target, PitchLinear at) const {
      bytes.load_unaligned<kBytes, kLines, kThreads>(place(target), batch, at, thread);
    }
  };

  template <class By>
  static JC_DEVICE void copy(const Operands& operands, const Work& work, int step, const Ring& ring,
                             const By& by) {
    const int k = work.k + step * kTileK;
    JC_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Codes::copy(by, operands.codes[part], ring.data() + kCodesStart + part * Codes::kBytes,
                  work.window.row, k);
      Scales::copy(by, operands.scales, part, stage_scales(ring) + part * Scales::kBytes,
                   work.window.row, k);
    }
    JC_UNROLL
    for (int chunk = 0; chunk < (Config::kGathersB ? 0 : kChunks); ++chunk) {
      by.template tile<Chunk, Config::kCluster>(operands.activations,
                                                ring.data() + chunk * Chunk::kBytes,
                                                work.window.column, k + chunk * Chunk::kTileK);
    }
  }
};

}  // namespace jc
