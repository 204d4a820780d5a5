// This warp operator multiplies 16-bit, TF32 or int8 operands with mma.sync.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/numeric.h"
#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/arch/warp_mma.h"
#include "jax_cutlass/tile/schedule.h"
#include "jax_cutlass/tile/thread_map.h"
#include "jax_cutlass/tile/warp_layout.h"

namespace jc {

// mma.sync truncates float32 to TF32, so adding half a unit in the last place makes it round to
// nearest, with ties away from zero. Before sm_90, cvt takes two instructions as well, and can turn
// NaN into infinity.
JC_DEVICE unsigned rounded_for_tf32(unsigned bits) {
  const auto power = reinterpreted<float>(bits & 0xff800000U);
  return reinterpreted<unsigned>(multiply_add(power, 0x1p-11F, reinterpreted<float>(bits)));
}

// Holds a warp's kCount fragments of A or of B, double-buffered in registers. A fragment is 16 rows
// of A or columns of B, by one step of 32 bytes of K. With kParts = 2, the second half of them
// comes from a second tile, which follows the first in the stage.
template <class Tile, int kCount, bool kIsB, int kParts = 1>
class MmaFragments {
  using T = typename Tile::Value;
  static constexpr bool kIsTf32 = sizeof(T) == 4;
  static constexpr bool kUsesLdmatrix = Tile::kKMajor || sizeof(T) == 2;
  static_assert(kUsesLdmatrix || kIsTf32, "bytes must be K-major");

 public:
  static constexpr int kStepK = 32 / sizeof(T);

  JC_DEVICE MmaFragments(int outer, int k, int lane) {
    PitchLinear own =
        kUsesLdmatrix ? at(outer, k, lane / 8) : at(outer + lane / 4, k + lane % 4, 0);
    if (kUsesLdmatrix) own.strided += lane % 8;
    first_ = Tile::offset(own);
  }

  JC_DEVICE void load(const float* stage, int step) {
    JC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto place = [&](int word) {
        const PitchLinear delta = at(i % (kCount / kParts) * 16, step * kStepK, word);
        return Tile::moved(stage, first_, delta) + i / (kCount / kParts) * Tile::kSize;
      };
      Vector<unsigned, 4>& words = words_[step % 2][i];
      if constexpr (kUsesLdmatrix) words = ldmatrix<!Tile::kKMajor>(place(0));
      JC_UNROLL
      for (int word = 0; word < (kIsTf32 ? 4 : 0); ++word) {
        if constexpr (!kUsesLdmatrix)
          words[word] = reinterpreted<unsigned>(load_shared<1>(place(word)));
        words[word] = rounded_for_tf32(words[word]);
      }
    }
  }

  JC_DEVICE const Vector<unsigned, 4>& a(int step, int i) const { return words_[step % 2][i]; }

  // Returns the eight columns of B from 8 j on.
  JC_DEVICE Vector<unsigned, 2> b(int step, int j) const {
    return {{words_[step % 2][j / 2][j % 2 * 2], words_[step % 2][j / 2][j % 2 * 2 + 1]}};
  }

 private:
  // Returns the corner of one of a fragment's four words. They are in the order in which mma.sync
  // needs adjacent registers: along M first in A, and along K first in B.
  static JC_CONSTEXPR PitchLinear at(int outer, int k, int word) {
    outer += (kIsB ? word / 2 : word % 2) * 8;
    k += (kIsB ? word % 2 : word / 2) * (kStepK / 2);
    return Tile::kKMajor ? PitchLinear{k, outer} : PitchLinear{outer, k};
  }

  int first_;
  Vector<unsigned, 4> words_[2][kCount] = {};
};

// With a pair of weights, TileB is that of one, and each has half of a warp's columns.
template <class Config, class TileA, class TileB, int kParts = 1>
class MmaWarpOp {
  using T = typename TileA::Value;
  using Layout = MmaWarpLayout<Config>;
  using FragmentsA = MmaFragments<TileA, Layout::kFragmentsM, false>;
  static constexpr int kSliceK = Config::kTileK / Config::kSlices;

 public:
  struct Params {};
  using Result = typename Layout::template Accumulators<Select<kIsSame<T, Int8>, Int32, float>>;
  static constexpr int kSteps = kSliceK / FragmentsA::kStepK;
  static_assert(kSteps % 2 == 0, "a stage must end in the second buffer");

  JC_DEVICE MmaWarpOp(ThreadPosition warp, const Params& /*params*/, const Work& /*work*/)
      : a_(warp.row, warp.slice * kSliceK, thread_index() % kWarpSize),
        b_(warp.column / kParts, warp.slice * kSliceK, thread_index() % kWarpSize) {}

  static JC_DEVICE Result identity() { return {}; }

  JC_DEVICE void load(const float* a, const float* b, int step) {
    a_.load(a, step);
    b_.load(b, step);
  }

  JC_DEVICE void multiply(int step, Result& accum) const {
    JC_UNROLL
    for (int i = 0; i < Layout::kFragmentsM; ++i) {
      JC_UNROLL
      for (int j = 0; j < 2 * Layout::kFragmentsN; ++j)
        mma_sync<T>(accum.values[i][j / 2][j % 2], a_.a(step, i), b_.b(step, j));
    }
  }

 private:
  FragmentsA a_;
  MmaFragments<TileB, Layout::kFragmentsN, true, kParts> b_;
};

}  // namespace jc
