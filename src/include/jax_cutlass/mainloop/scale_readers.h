// These find the scales and the zero points for the registers of mainloop/code_readers.h.
//
// Config gives Scale, kZeroPoints and what each reader names. A reader has these members:
//
//   Params, kBytes  its parameters, and one weight's part of a stage
//   copy            loads that part
//   begin           is called when a stage has arrived
//   dequantizer     returns the one for a register of a chunk of that stage
#pragma once

#include "jax_cutlass/mainloop/code_readers.h"

namespace jc {

// A box of scales, and then one of zero points, has kLines blocks of the packed matrix's rows, with
// an entry for each of kColumns of its columns.
template <class Config, int kParts, int kLines, int kColumns>
struct ScaleBoxes {
  using Scale = typename Config::Scale;
  static constexpr int kEntries = kLines * kColumns;
  static JC_CONSTEXPR int aligned(int bytes) { return (bytes + 127) / 128 * 128; }
  static constexpr int kZerosStart = aligned(kEntries * sizeof(Scale));
  static constexpr int kBytes = kZerosStart + (Config::kZeroPoints ? aligned(kEntries) : 0);

  typename Config::ByteBoxes arrays[kParts][Config::kZeroPoints ? 2 : 1];
  Divisor block_rows;

  template <class Visit>
  JC_DEVICE void for_each(int part, Visit visit) const {
    for (const auto& array : arrays[part]) visit(array);
  }

  template <class By>
  JC_DEVICE void copy(const By& by, int part, SharedAddress target, int row, int column) const {
    const auto block = static_cast<int>(block_rows.divide(row).quotient);
    constexpr int kSize = sizeof(Scale);
    by.template box<kColumns * kSize, kLines>(arrays[part][0], target, {column * kSize, block});
    if constexpr (Config::kZeroPoints)
      by.template box<kColumns, kLines>(arrays[part][1], target + kZerosStart, {column, block});
  }
};

// Each output has a scale for each kScaleK values of K, which comes with the stage.
template <class Config, int kParts>
class StagedScales {
  using Scale = typename Config::Scale;
  static constexpr int kWidth = Config::kTileM / kParts;
  static constexpr int kBlocks = Config::kTileK / Config::kScaleK;

 public:
  using Params = ScaleBoxes<Config, kParts, kBlocks, kWidth>;
  static constexpr int kBytes = Params::kBytes;

  template <class By>
  static JC_DEVICE void copy(const By& by, const Params& params, int part, SharedAddress target,
                             int output, int k) {
    params.copy(by, part, target, k, output);
  }

  JC_DEVICE StagedScales(const Params& /*params*/, WarpOutputs<kParts> outputs,
                         const Work& /*work*/)
      : outputs_(outputs) {}

  JC_DEVICE void begin(SharedAddress stage, int /*step*/,
                       const DequantizerConstants (&constants)[kParts]) {
    JC_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const SharedAddress box = stage + outputs_.part(i % 2) * kBytes;
      const unsigned entry = i / 2 * kWidth + outputs_.own(i % 2);
      const auto scale = load_from_stage<Scale>(box + entry * sizeof(Scale));
      const Int8 zero =
          Config::kZeroPoints ? load_from_stage<Int8>(box + Params::kZerosStart + entry) : Int8{0};
      blocks_[i / 2][i % 2] = {{{scale, scale}}, {{zero, zero}}, constants[outputs_.part(i % 2)]};
    }
  }

  JC_DEVICE Dequantizer<Config> dequantizer(int chunk, int i) const {
    return blocks_[(chunk * kChunkK + i / 2 * 8) / Config::kScaleK][i % 2];
  }

 private:
  WarpOutputs<kParts> outputs_;
  Dequantizer<Config> blocks_[kBlocks][2];
};

// Each value of K has a scale for each block of outputs, which comes with the stage. A tile reaches
// into at most kScaleLines blocks, and a warp's outputs lie in one.
template <class Config, int kParts>
class ScalesAlongK {
  using Scale = typename Config::Scale;

 public:
  using Params = ScaleBoxes<Config, kParts, Config::kScaleLines, Config::kTileK>;
  static constexpr int kBytes = Params::kBytes;

  template <class By>
  static JC_DEVICE void copy(const By& by, const Params& params, int part, SharedAddress target,
                             int output, int k) {
    params.copy(by, part, target, output, k);
  }

  JC_DEVICE ScalesAlongK(const Params& params, WarpOutputs<kParts> outputs, const Work& work) {
    const auto block = [&](unsigned output) {
      return params.block_rows.divide(work.window.row + output).quotient;
    };
    first_ = (block(outputs.first(0)) - block(0)) * Config::kTileK + outputs.lane() % 4 * 2;
  }

  JC_DEVICE void begin(SharedAddress stage, int /*step*/,
                       const DequantizerConstants (&constants)[kParts]) {
    stage_ = stage;
    JC_UNROLL
    for (int part = 0; part < kParts; ++part) constants_[part] = constants[part];
  }

  // Both halves of a single weight share theirs, so the registers must be asked for in order.
  JC_DEVICE Dequantizer<Config> dequantizer(int chunk, int i) {
    const int part = i % 2;
    if (part < kParts) {
      const SharedAddress box = stage_ + part * kBytes;
      const unsigned entry = first_ + chunk * kChunkK + i / 2 * 8;
      const auto zeros =
          Config::kZeroPoints ? pair<Int8>(box + Params::kZerosStart, entry) : Vector<Int8, 2>{};
      last_ = {pair<Scale>(box, entry), zeros, constants_[part]};
    }
    return last_;
  }

 private:
  template <class T>
  static JC_DEVICE Vector<T, 2> pair(SharedAddress array, unsigned entry) {
    using Bits = Select<sizeof(T) == 1, Uint16, Select<sizeof(T) == 2, Uint32, Uint64>>;
    return reinterpreted<Vector<T, 2>>(load_from_stage<Bits>(array + entry * sizeof(T)));
  }

  unsigned first_;
  SharedAddress stage_ = 0;
  DequantizerConstants constants_[kParts] = {};
  Dequantizer<Config> last_;
};

// Each block of outputs has a scale for each kScaleK values of K, or for a multiple of that. TMA
// cannot fetch those of a tile, so each lane loads its own from global memory, one stage ahead.
template <class Config, int kParts>
class GlobalScales {
  using Scale = typename Config::Scale;
  static constexpr int kBlocks = Config::kTileK / Config::kScaleK;

 public:
  static constexpr int kBytes = 0;

  struct Params {
    TensorRef<const Scale> scales[kParts];  // Their stride steps along K.
    const Int8* zero_points[kParts];        // They lie as the scales do.
    Offset output_stride;
    Divisor block_outputs;
    Divisor block_k;

    template <class Visit>
    JC_DEVICE void for_each(int /*part*/, Visit /*visit*/) const {}
  };

  template <class By>
  static JC_DEVICE void copy(const By& /*by*/, const Params& /*params*/, int /*part*/,
                             SharedAddress /*target*/, int /*output*/, int /*k*/) {}

  JC_DEVICE GlobalScales(const Params& params, WarpOutputs<kParts> outputs, const Work& work)
      : params_(params), k_(work.k), k_extent_(work.k_extent) {
    const Offset matrix = params.scales[0].matrix(work.operands) - params.scales[0].data;
    JC_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int output =
          min_of(work.window.row + static_cast<int>(outputs.own(half)), work.window.rows - 1);
      offsets_[half] = matrix + params.block_outputs.divide(output).quotient * params.output_stride;
    }
    prefetch(0);
    // One stage is too short to wait for memory, so the later scales must come from L2.
    JC_UNROLL_BY(1)
    for (int k = static_cast<int>(outputs.lane() % 4) * Config::kTileK; k < k_extent_;
         k += 4 * Config::kTileK) {
      JC_UNROLL
      for (int half = 0; half < 2; ++half)
        prefetch_l2(params.scales[outputs.part(half)].data + offset(half, k));
    }
  }

  JC_DEVICE void begin(SharedAddress /*stage*/, int step,
                       const DequantizerConstants (&constants)[kParts]) {
    JC_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      blocks_[i / 2][i % 2] = {{{scales_[i], scales_[i]}},
                               {{zeros_[i], zeros_[i]}},
                               constants[WarpOutputs<kParts>::part(i % 2)]};
    }
    prefetch(step + 1);
  }

  JC_DEVICE Dequantizer<Config> dequantizer(int chunk, int i) const {
    return blocks_[(chunk * kChunkK + i / 2 * 8) / Config::kScaleK][i % 2];
  }

 private:
  JC_DEVICE Offset offset(int half, int k) const {
    return offsets_[half] + params_.block_k.divide(k_ + k).quotient * params_.scales[0].stride;
  }

  JC_DEVICE void prefetch(int step) {
    JC_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int k = step * Config::kTileK + i / 2 * Config::kScaleK;
      const int part = WarpOutputs<kParts>::part(i % 2);
      const Offset offset = this->offset(i % 2, k);
      scales_[i] = k < k_extent_ ? load_global<1>(params_.scales[part].data + offset)[0] : Scale{};
      if constexpr (Config::kZeroPoints)
        zeros_[i] = k < k_extent_ ? load_global<1>(params_.zero_points[part] + offset)[0] : Int8{0};
    }
  }

  const Params& params_;
  int k_;
  int k_extent_;
  Offset offsets_[2];
  Scale scales_[2 * kBlocks];
  Int8 zeros_[2 * kBlocks] = {};
  Dequantizer<Config> blocks_[kBlocks][2];
};

}  // namespace jc
