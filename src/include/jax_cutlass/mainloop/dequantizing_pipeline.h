// This is the multistage kernel's pipeline for quantised weights and 16-bit activations.
//
// As in mainloop/dequantizing_mainloop.h, whose readers it shares, A and B are swapped. Each warp
// expands 16 outputs, so no code is expanded twice, and multiplies them by all the tile's
// activations.
#pragma once

#include "jax_cutlass/mainloop/async_bytes.h"
#include "jax_cutlass/mainloop/mma_warp_op.h"
#include "jax_cutlass/mainloop/pipelined_mainloop.h"
#include "jax_cutlass/mainloop/scale_readers.h"

namespace jc {

// Config gives Element, the tile (see MmaWarpLayout) with its kTileK and kStages, kGathersB, the
// readers CodeReader and ScaleReader, and what those and the Dequantizer need.
template <class Config, int kParts>
struct DequantizingPipeline {
  using Element = typename Config::Element;
  using Layout = MmaWarpLayout<Config>;
  using Codes = typename Config::template CodeReader<Config, kParts>;
  using Scales = typename Config::template ScaleReader<Config, kParts>;
  static_assert(Layout::kFragmentsM == 1 && Layout::kWarpsN == 1);
  static constexpr int kStages = Config::kStages;
  static constexpr int kPieces = 2;  // The weights are one, and each has half of the activations.

  // It has each weight's codes, and then each weight's scales.
  struct TileA {
    static constexpr int kTileK = Config::kTileK;
    static constexpr int kScalesStart = kParts * Codes::kBytes;
    static constexpr int kSize = (kScalesStart + kParts * Scales::kBytes) / 4;
  };
  using TileB = XorTile<Element, Config::kTileN, Config::kTileK, true>;
  using LoaderB = VectorTileLoader<TileB, Layout::kThreads, kPieces, Config::kGathersB>;

  struct Operands {
    VectorOperand<Element> activations;
    AsyncBytes codes[kParts];
    typename Scales::Params scales;
    TensorRef<const float> tensor_scales[kParts];
    float codebook[Config::kCodebookSize];
    RowIndex row_index;  // With kGathersB, it picks the activations' rows.
  };

  class LoaderA {
   public:
    static constexpr bool kAsync = true;

    JC_DEVICE LoaderA(const Operands& operands, const Work& work, int thread)
        : operands_(operands), work_(work), thread_(thread), k_(work.k) {
      const auto check = [&](const AsyncBytes& bytes) {
        is_aligned_ &= jc::is_aligned(bytes.matrices.data);
      };
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        check(operands.codes[part]);
        operands.scales.for_each(part, check);
      }
    }

    JC_DEVICE void start(float* stage, int piece, bool wanted) {
      if (piece == 0) copy<true>(stage, wanted);
      if (piece == kPieces - 1) k_ += Config::kTileK;
    }

    JC_DEVICE bool is_aligned() const { return is_aligned_; }
    JC_DEVICE void load_unaligned(float* stage) const { copy<false>(stage, true); }

    JC_DEVICE void finish(float* /*stage*/) const {}

   private:
    template <bool kAligned>
    JC_DEVICE void copy(float* stage, bool wanted) const {
      const ByCpAsync<Layout::kThreads, kAligned> by{stage, work_.operands, thread_, wanted};
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        Codes::copy(by, operands_.codes[part], part * Codes::kBytes, work_.window.row, k_);
        Scales::copy(by, operands_.scales, part, TileA::kScalesStart + part * Scales::kBytes,
                     work_.window.row, k_);
      }
    }

    const Operands& operands_;
    const Work& work_;
    int thread_;
    int k_;
    bool is_aligned_ = true;
  };

  class WarpOp {
    using Activations = MmaFragments<TileB, Layout::kFragmentsN, true>;
    static constexpr int kChunkSteps = kChunkK / Activations::kStepK;

   public:
    using Result = typename Layout::template Accumulators<float>;
    static constexpr int kSteps = Config::kTileK / Activations::kStepK;

    JC_DEVICE WarpOp(const Operands& operands, const Work& work, WarpOutputs<kParts> outputs)
        : codes_(outputs, work),
          scales_(operands.scales, outputs, work),
          activations_(0, 0, static_cast<int>(outputs.lane())) {
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        constants_[part] = {tensor_scale(operands, work, part),
                            operands.codebook[outputs.lane() % Config::kCodebookSize]};
      }
    }

    // It loads the codes a chunk ahead, and expands them a step ahead.
    JC_DEVICE void load(const float* a, const float* b, int step) {
      const SharedAddress stage = shared_address(a);
      const int chunk = step / kChunkSteps;
      if (step == 0) {
        words_[0] = codes_.load(stage, ++stage_index_, 0);
        scales_.begin(stage + TileA::kScalesStart, stage_index_, constants_);
      }
      if (step % kChunkSteps == 0 && step + kChunkSteps < kSteps)
        words_[(chunk + 1) % 2] = codes_.load(stage, stage_index_, chunk + 1);
      activations_.load(b, step);
      JC_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = step % kChunkSteps * 4 + word;
        weights_[step % 2][word] = scales_.dequantizer(chunk, i)(codes_.pair(words_[chunk % 2], i));
      }
    }

    JC_DEVICE void multiply(int step, Result& accum) const {
      JC_UNROLL
      for (int j = 0; j < 2 * Layout::kFragmentsN; ++j)
        mma_sync<Element>(accum.values[0][j / 2][j % 2], weights_[step % 2],
                          activations_.b(step, j));
    }

   private:
    Codes codes_;
    Scales scales_;
    Activations activations_;
    DequantizerConstants constants_[kParts];
    typename Codes::Words words_[2] = {};
    Vector<unsigned, 4> weights_[2] = {};
    int stage_index_ = -1;
  };

  static JC_DEVICE PipelinedMainloop<DequantizingPipeline> mainloop(const Operands& operands,
                                                                    const Work& work, int thread) {
    const OutputWindow& window = work.window;
    return {{operands, work, thread},
            {operands.activations, operands.row_index, work, window.column, window.columns, thread},
            {operands,
             work,
             {static_cast<unsigned>(Layout::position(thread).row),
              static_cast<unsigned>(thread) % kWarpSize}},
            shared_memory()};
  }

  // Applies the tensor scale to finished sums, if the Dequantizer has left it out.
  static JC_DEVICE void finish(const Operands& operands, const Work& work,
                               typename WarpOp::Result& accum) {
    if constexpr (Dequantizer<Config>::kLeavesTensorScale) {
      if (work.k_extent == 0) return;  // Rows outside every group are zero, whatever the scale.
      JC_UNROLL
      for (int i = 0; i < 8 * Layout::kFragmentsN; ++i) {
        accum.values[0][i / 8][i / 4 % 2][i % 4] *=
            Dequantizer<Config>::kLeftFactor *
            tensor_scale(operands, work, WarpOutputs<kParts>::part(i / 2 % 2));
      }
    }
  }

 private:
  static JC_DEVICE float tensor_scale(const Operands& operands, const Work& work, unsigned part) {
    return Config::kTensorScale
               ? load_global<1>(operands.tensor_scales[part].matrix(work.operands))[0]
               : 1.0F;
  }
};

}  // namespace jc
