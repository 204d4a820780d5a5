// Registers cannot be indexed, so a loop that stays rolled reaches them through branches.
#pragma once

#include "jax_cutlass/arch/types.h"

namespace jc {

template <int kNumber>
struct Constant {
  static constexpr int kValue = kNumber;
};

// Calls `use` with `index` as a Constant. It is one of the kCount numbers from kFirst on.
template <int kCount, int kFirst = 0, class Use>
JC_DEVICE void dispatch(int index, Use use) {
  if constexpr (kCount == 1) {
    use(Constant<kFirst>{});
  } else if (index < kFirst + kCount / 2) {
    dispatch<kCount / 2, kFirst>(index, use);
  } else {
    dispatch<kCount - kCount / 2, kFirst + kCount / 2>(index, use);
  }
}

}  // namespace jc
