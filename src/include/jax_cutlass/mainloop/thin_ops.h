// These operators multiply operands in their shared tiles (tile/shared_tile.h), at any alignment.
//
// A group of kLanes threads holds kRows x kColumns accumulators, and takes kStep values of K at a
// time. Its last step may have only kValid of them. Past the tile's edge it reads the edge again.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/numeric.h"
#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/arch/warp_mma.h"

namespace jc {

// Addresses an operand's tile by its row of A or column of B, and by K. The groups' subtiles cover
// kCovered of those.
template <class Tile, int kCovered>
struct SharedOperand {
  using T = typename Tile::T;
  static constexpr bool kKMajor = Tile::kKMajor;
  static constexpr int kOuter = kKMajor ? Tile::kLines : Tile::kLine;

  // The result is a multiple of kWidth if `outer` is.
  template <int kWidth = 1>
  static JC_DEVICE int clamped(int outer) {
    return kCovered > kOuter ? min_of(outer, (kOuter - 1) / kWidth * kWidth) : outer;
  }

  static JC_DEVICE int offset(int outer, int k) {
    return kKMajor ? outer * Tile::kLinePitch + k : k * Tile::kLinePitch + outer;
  }
};

// A warp multiplies with mma.sync. float32 operands are rounded to TF32.
template <class A, class B, int kRows, int kColumns, int kDown, int kAcross>
class MmaThinOp {
  using T = typename A::T;
  static constexpr int kFragmentsM = kRows / 16;
  static constexpr int kFragmentsN = kColumns / 8;

 public:
  static constexpr int kLanes = kWarpSize;
  static constexpr int kStep = 32 / sizeof(T);
  static constexpr int kWidth = 2;  // So many of a thread's accumulators are neighbours in a row.

  JC_DEVICE MmaThinOp(int down, int across, int lane)
      : row_(down * kRows), column_(across * kColumns), lane_(lane) {}

  JC_DEVICE bool reaches(int rows, int columns) const { return row_ < rows && column_ < columns; }

  template <int kValid>
  JC_DEVICE void multiply(const T* a, const T* b, int k) {
    using Left = SharedOperand<A, kDown * kRows>;
    using Right = SharedOperand<B, kAcross * kColumns>;
    Vector<unsigned, 4> left[kFragmentsM];
    JC_UNROLL
    for (int i = 0; i < kFragmentsM; ++i)
      left[i] = load<Left, A::kAlignment, kValid>(a + Left::offset(0, k), row_ + 16 * i);
    JC_UNROLL
    for (int j = 0; j < kFragmentsN; j += 2) {
      // The second half of an odd fragment is read, so it needs the clamp.
      using Padded = SharedOperand<B, kAcross * kColumns + kColumns % 16>;
      const auto right =
          load<Padded, B::kAlignment, kValid>(b + Right::offset(0, k), column_ + 8 * j);
      JC_UNROLL
      for (int half = 0; half < min_of(2, kFragmentsN - j); ++half) {
        JC_UNROLL
        for (int i = 0; i < kFragmentsM; ++i)
          mma_sync<T>(accum_[i][j + half], left[i], {{right[half], right[half + 2]}});
      }
    }
  }

  // Calls visit(row, column, accumulators) for each of the thread's runs of kWidth.
  template <class Visit>
  JC_DEVICE void for_each(Visit visit) const {
    JC_UNROLL
    for (int i = 0; i < min_of(2 * kFragmentsM, (SharedOperand<A, 0>::kOuter + 7) / 8); ++i) {
      JC_UNROLL
      for (int j = 0; j < kFragmentsN; ++j) {
        const float* pair = accum_[i / 2][j] + i % 2 * 2;
        visit(row_ + 8 * i + lane_ / 4, column_ + 8 * j + lane_ % 4 * 2,
              Vector<float, kWidth>{{pair[0], pair[1]}});
      }
    }
  }

 private:
  static constexpr int kHalf = kStep / 2;
  static constexpr int kPerWord = 4 / sizeof(T);

  // Returns a fragment of 16 rows or columns. Word i + 2 j is 8 i further along those, and in half
  // j of the step.
  template <class Operand, int kAlignment, int kValid>
  JC_DEVICE Vector<unsigned, 4> load(const T* step, int first) const {
    constexpr bool kKMajor = Operand::kKMajor;
    constexpr bool kUsesLdmatrix = kAlignment == kHalf && (kKMajor || sizeof(T) == 2);
    Vector<unsigned, 4> words{};
    if constexpr (kUsesLdmatrix) {
      const int outer = first + lane_ / 8 % 2 * 8 + (kKMajor ? lane_ % 8 : 0);
      const int k = lane_ / 16 * kHalf + (kKMajor ? 0 : lane_ % 8);
      const int offset = Operand::offset(Operand::template clamped<kKMajor ? 1 : 8>(outer),
                                         inside<kValid, kKMajor ? kHalf : 1>(k));
      words = ldmatrix<!kKMajor>(reinterpret_cast<const float*>(step + offset));
    }
    JC_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int k = i / 2 * kHalf + lane_ % 4 * kPerWord;
      if (i / 2 * kHalf >= kValid || i % 2 * 8 >= Operand::kOuter) {
        words[i] = 0;
        continue;
      }
      if constexpr (!kUsesLdmatrix) {
        constexpr int kCount = kKMajor && kAlignment >= kPerWord ? kPerWord : 1;
        const int outer = Operand::clamped(first + i % 2 * 8 + lane_ / 4);
        Vector<T, kCount> parts[kPerWord / kCount];
        JC_UNROLL
        for (int part = 0; part < kPerWord / kCount; ++part) {
          const int offset = Operand::offset(outer, inside<kValid, kCount>(k + part));
          parts[part] = load_shared<kCount>(step + offset);
        }
        words[i] = reinterpreted<unsigned>(parts);
      }
      if constexpr (sizeof(T) == 4)
        words[i] = reinterpreted<unsigned>(round_to_tf32(reinterpreted<float>(words[i])));
      // What lies past the end of K may be NaN, so both operands are cleared there.
      if ((i / 2 + 1) * kHalf > kValid)
        words[i] &= k + kPerWord <= kValid ? ~0U : k < kValid ? 0xffffU : 0;
    }
    return words;
  }

  // Returns the nearest multiple of kCount that lies inside the step's part of K.
  template <int kValid, int kCount>
  static JC_DEVICE int inside(int k) {
    return kValid < kStep ? min_of(k, (kValid - 1) / kCount * kCount) : k;
  }

  int row_;
  int column_;
  int lane_;
  float accum_[kFragmentsM][kFragmentsN][4] = {};
};

// A thread multiplies in float32, in the order of K. Its rows lie kDown apart and its columns
// kAcross, so that neighbouring threads read and write neighbouring elements.
template <class A, class B, int kRows, int kColumns, int kDown, int kAcross>
class SimtThinOp {
  using T = typename A::T;

 public:
  static constexpr int kLanes = 1;
  static constexpr int kStep = 16 / sizeof(T);
  static constexpr int kWidth = 1;

  JC_DEVICE SimtThinOp(int down, int across, int /*lane*/) : row_(down), column_(across) {}

  JC_DEVICE bool reaches(int rows, int columns) const { return row_ < rows && column_ < columns; }

  template <int kValid>
  JC_DEVICE void multiply(const T* a, const T* b, int k) {
    float left[kRows][kValid];
    JC_UNROLL
    for (int i = 0; i < kRows; ++i) load<A, kDown * kRows>(a, row_ + i * kDown, k, left[i]);
    JC_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      float right[kValid];
      load<B, kAcross * kColumns>(b, column_ + j * kAcross, k, right);
      JC_UNROLL
      for (int i = 0; i < kValid * kRows; ++i) {
        float& sum = accum_[i % kRows][j];
        sum = multiply_add(left[i % kRows][i / kRows], right[i / kRows], sum);
      }
    }
  }

  template <class Visit>
  JC_DEVICE void for_each(Visit visit) const {
    JC_UNROLL
    for (int i = 0; i < kRows; ++i) {
      JC_UNROLL
      for (int j = 0; j < kColumns; ++j)
        visit(row_ + i * kDown, column_ + j * kAcross, Vector<float, kWidth>{{accum_[i][j]}});
    }
  }

 private:
  template <class Tile, int kCovered, int kValid>
  static JC_DEVICE void load(const T* shared, int outer, int k, float (&values)[kValid]) {
    using Operand = SharedOperand<Tile, kCovered>;
    constexpr int kCount = Operand::kKMajor ? Tile::kAlignment : 1;
    const T* first = shared + Operand::offset(Operand::clamped(outer), k);
    JC_UNROLL
    for (int i = 0; i < kValid; i += kCount) {
      const Vector<T, kCount> vector = load_shared<kCount>(first + Operand::offset(0, i));
      JC_UNROLL
      for (int j = 0; j < min_of(kCount, kValid - i); ++j) values[i + j] = to_float(vector[j]);
    }
  }

  int row_;
  int column_;
  float accum_[kRows][kColumns] = {};
};

}  // namespace jc
