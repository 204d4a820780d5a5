// This warp operator multiplies float64, or complex128, with mma.sync.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warp_mma.h"
#include "jax_cutlass/tile/schedule.h"
#include "jax_cutlass/tile/warp_layout.h"

namespace jc {

template <class Config, class TileA, class TileB>
class DoubleWarpOp {
  using T = typename TileA::Value;
  using Layout = MmaWarpLayout<Config>;
  static constexpr int kMmaK = 4;
  static constexpr int kSliceK = Config::kTileK / Config::kSlices;

 public:
  struct Params {};
  using Result = typename Layout::template Accumulators<T>;
  static constexpr int kSteps = kSliceK / kMmaK;
  static_assert(kSteps % 2 == 0, "a stage must end in the second buffer");

  JC_DEVICE DoubleWarpOp(ThreadPosition warp, const Params& /*params*/, const Work& /*work*/)
      : first_a_(first<TileA>(warp.row, warp.slice)),
        first_b_(first<TileB>(warp.column, warp.slice)) {}

  static JC_DEVICE Result identity() { return {}; }

  JC_DEVICE void load(const float* a, const float* b, int step) {
    read<TileA>(a + first_a_, step, a_[step % 2]);
    read<TileB>(b + first_b_, step, b_[step % 2]);
  }

  JC_DEVICE void multiply(int step, Result& accum) const {
    JC_UNROLL
    for (int i = 0; i < Layout::kFragmentsM; ++i) {
      JC_UNROLL
      for (int j = 0; j < 2 * Layout::kFragmentsN; ++j) {
        accumulate(accum.values[i][j / 2][j % 2], a_[step % 2][i], b_[step % 2][j / 2][j % 2]);
      }
    }
  }

 private:
  template <class Tile>
  static JC_DEVICE int first(int outer, int slice) {
    const int lane = thread_index() % kWarpSize;
    return Tile::offset(outer + lane / 4, slice * kSliceK + lane % 4);
  }

  template <class Tile, int kFragments>
  static JC_DEVICE void read(const float* own, int step, T (&values)[kFragments][2]) {
    JC_UNROLL
    for (int i = 0; i < 2 * kFragments; ++i) {
      const float* place = own + Tile::offset(8 * i, kMmaK * step);
      values[i / 2][i % 2] = load_shared<1>(reinterpret_cast<const T*>(place))[0];
    }
  }

  static JC_DEVICE void accumulate(T (&accum)[4], const T (&a)[2], T b) {
    if constexpr (kIsSame<T, double>) {
      mma_sync(accum, a, b);
    } else {
      double real[4];
      double imag[4];
      JC_UNROLL
      for (int i = 0; i < 4; ++i) {
        real[i] = accum[i].real;
        imag[i] = accum[i].imag;
      }
      mma_sync(real, {a[0].real, a[1].real}, b.real);
      mma_sync(imag, {a[0].real, a[1].real}, b.imag);
      mma_sync(real, {a[0].imag, a[1].imag}, -b.imag);
      mma_sync(imag, {a[0].imag, a[1].imag}, b.real);
      JC_UNROLL
      for (int i = 0; i < 4; ++i) accum[i] = {real[i], imag[i]};
    }
  }

  int first_a_;
  int first_b_;
  // The fragments are double-buffered.
  T a_[2][Layout::kFragmentsM][2] = {};
  T b_[2][Layout::kFragmentsN][2] = {};
};

}  // namespace jc
