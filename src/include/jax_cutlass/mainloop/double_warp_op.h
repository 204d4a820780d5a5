// The warp operator that multiplies float64, or complex128, with mma.sync.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warp_mma.h"
#include "jax_cutlass/tile/warp_layout.h"

namespace jc {

template <class Config, class TileA, class TileB>
class DoubleWarpOp {
  using T = typename TileA::Value;
  using Layout = MmaWarpLayout<Config>;
  static constexpr int kStepDepth = 4;
  static constexpr int kSliceDepth = Config::kDepth / Config::kSlices;

 public:
  struct Params {};
  using Result = typename Layout::template Sums<T>;
  static constexpr int kSteps = kSliceDepth / kStepDepth;
  static_assert(kSteps % 2 == 0, "a stage must end in the second buffer");

  JC_DEVICE DoubleWarpOp(ThreadPosition warp, const Params& /*params*/)
      : first_a_(first<TileA>(warp.row, warp.slice)),
        first_b_(first<TileB>(warp.column, warp.slice)) {}

  static JC_DEVICE Result identity() { return {}; }

  JC_DEVICE void load(const float* a, const float* b, int step) {
    read<TileA>(a + first_a_, step, a_[step % 2]);
    read<TileB>(b + first_b_, step, b_[step % 2]);
  }

  JC_DEVICE void multiply(int step, Result& sums) const {
    JC_UNROLL
    for (int i = 0; i < Layout::kSquaresDown; ++i) {
      JC_UNROLL
      for (int j = 0; j < 2 * Layout::kSquaresAcross; ++j) {
        accumulate(sums.values[i][j / 2][j % 2], a_[step % 2][i], b_[step % 2][j / 2][j % 2]);
      }
    }
  }

 private:
  template <class Tile>
  static JC_DEVICE int first(int outer, int slice) {
    const int lane = thread_index() % kWarpSize;
    return Tile::offset(outer + lane / 4, slice * kSliceDepth + lane % 4);
  }

  template <class Tile, int kSquares>
  static JC_DEVICE void read(const float* own, int step, T (&values)[kSquares][2]) {
    JC_UNROLL
    for (int i = 0; i < 2 * kSquares; ++i) {
      const float* place = own + Tile::offset(8 * i, kStepDepth * step);
      values[i / 2][i % 2] = load_shared<1>(reinterpret_cast<const T*>(place))[0];
    }
  }

  static JC_DEVICE void accumulate(T (&sums)[4], const T (&a)[2], T b) {
    if constexpr (kIsSame<T, double>) {
      multiply_warp(sums, a, b);
    } else {
      double real[4];
      double imag[4];
      JC_UNROLL
      for (int i = 0; i < 4; ++i) {
        real[i] = sums[i].real;
        imag[i] = sums[i].imag;
      }
      multiply_warp(real, {a[0].real, a[1].real}, b.real);
      multiply_warp(imag, {a[0].real, a[1].real}, b.imag);
      multiply_warp(real, {a[0].imag, a[1].imag}, -b.imag);
      multiply_warp(imag, {a[0].imag, a[1].imag}, b.real);
      JC_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] = {real[i], imag[i]};
    }
  }

  int first_a_;
  int first_b_;
  // Double-buffered, and by square.
  T a_[2][Layout::kSquaresDown][2] = {};
  T b_[2][Layout::kSquaresAcross][2] = {};
};

}  // namespace jc
