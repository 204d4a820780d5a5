// This loader fills B's part of a stage from a pair of weights.
#pragma once

#include "jax_cutlass/arch/types.h"

namespace jc {

// Loader takes one of them. The second goes kSecond words after the first.
template <class Loader, int kSecond>
struct PairLoader {
  static constexpr bool kAsync = Loader::kAsync;

  template <class... Piece>
  JC_DEVICE void start(float* stage, Piece... piece) {
    first.start(stage, piece...);
    second.start(stage + kSecond, piece...);
  }

  JC_DEVICE void finish(float* stage) const {
    first.finish(stage);
    second.finish(stage + kSecond);
  }

  JC_DEVICE bool is_aligned() const { return first.is_aligned() && second.is_aligned(); }

  JC_DEVICE void load_unaligned(float* stage) const {
    first.load_unaligned(stage);
    second.load_unaligned(stage + kSecond);
  }

  Loader first;
  Loader second;
};

}  // namespace jc
