// This kernel is compiled for one shape. It suits products that are bound by latency or by memory,
// so each thread loads all its terms at once, straight from global memory into registers.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/epilogue/visitor.h"

namespace jc {

// Config gives the following.
//
//   A, B, Out              each array's Element, kMatrixStride, kRowStride and kColumnStride.
//                          K runs along both operands' rows. An operand's loads take kVector
//                          elements, along K if it is kKMajor. kVector divides the thread's run,
//                          rows or columns, that axis of the operand, and its other strides
//   kMatrices, kM, kN, kK  the product's sizes
//   kRows, kWidth          a thread's rows, and its neighbouring columns, whose number divides kN
//   kSlices                how many threads share those results, in interleaved runs of K
//   kRun                   how many neighbouring terms a run has, which divides kK
//   kLanes                 how many neighbouring threads belong to one slice
//   kThreads
template <class Config>
struct DirectGemm {
  using A = typename Config::A;
  using B = typename Config::B;
  using Element = typename A::Element;
  using Result = typename Config::Out::Element;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr unsigned kRows = Config::kRows;
  static constexpr int kWidth = Config::kWidth;
  static constexpr unsigned kSlices = Config::kSlices;
  static constexpr unsigned kRun = Config::kRun;
  static constexpr unsigned kLanes = Config::kLanes;
  static constexpr unsigned kGroup = kLanes * kSlices;
  static constexpr int kSharedFloats = kGroup > kWarpSize ? kRows * kWidth * kThreads : 0;
  static_assert(kThreads % kGroup == 0 && kLanes <= kWarpSize && kRun * kSlices <= Config::kK);
  static_assert(Config::kK % kRun == 0 && Config::kN % kWidth == 0);
  static_assert(A::kKMajor || Config::kM % A::kVector == 0);

  struct Params {
    const Element* a;
    const Element* b;
    Result* out;
  };

  static JC_DEVICE void run(const Params& params) {
    constexpr unsigned kDown = (Config::kM - 1) / kRows + 1;
    constexpr unsigned kAcross = Config::kN / kWidth;
    constexpr unsigned kTiles = Config::kMatrices * kDown * kAcross;
    constexpr unsigned kBlockTiles = kThreads / kSlices;
    const unsigned thread = static_cast<unsigned>(thread_index()) % kThreads;
    const unsigned slice = thread / kLanes % kSlices;
    const unsigned first = kTiles > kBlockTiles ? block_index_x() * kBlockTiles : 0;
    const unsigned own = first + thread / kGroup * kLanes + thread % kLanes;
    // A thread past the end repeats the last one's work, since shuffles need every lane.
    const bool is_inside = kTiles % kBlockTiles == 0 || own < kTiles;
    const unsigned tile = is_inside ? own : kTiles - 1;
    const unsigned matrix = Config::kMatrices > 1 ? tile / (kDown * kAcross) : 0;
    const unsigned row = kDown > 1 ? (tile / kAcross - matrix * kDown) * kRows : 0;
    const unsigned column = (kTiles > kAcross ? tile % kAcross : tile) * kWidth;

    const unsigned k = slice * kRun;
    const Element* a = at<A>(params.a, matrix, row, k);
    const Element* b = at<B>(params.b, matrix, column, k);
    Accumulators accum = {};
    if (__builtin_expect(
            (A::kVector == 1 || is_aligned(params.a)) && (B::kVector == 1 || is_aligned(params.b)),
            1)) {
      multiply(a, b, row, k, accum);
    } else {
      multiply_elements(a, b, row, k, accum);
    }
    add_slices(thread, slice, accum);
    if (!is_inside || slice > 0) return;
    Result* out = at<typename Config::Out>(params.out, matrix, row, column);
    if (kWidth == 1 || is_aligned(params.out)) {
      store<kWidth>(out, row, accum);
    } else {
      store<1>(out, row, accum);
    }
  }

 private:
  static constexpr unsigned kTerms = ((Config::kK - 1) / (kRun * kSlices) + 1) * kRun;
  using Accumulators = Vector<float, kWidth>[kRows];

  // The planner sends only arrays whose offsets fit 32 bits.
  template <class Array, class T>
  static JC_DEVICE T* at(T* data, unsigned matrix, unsigned row, unsigned column) {
    const unsigned offset =
        matrix * Array::kMatrixStride + row * Array::kRowStride + column * Array::kColumnStride;
    return data + offset;
  }

  static JC_DEVICE bool has_row(unsigned first, unsigned i) {
    return i <= (Config::kM - 1) % kRows || first + i < Config::kM;
  }

  // Returns how far along K a thread's term lies from its first.
  static JC_CONSTEXPR unsigned k_of(unsigned term) {
    return term / kRun * (kRun * kSlices) + term % kRun;
  }

  static JC_DEVICE bool has_term(unsigned first, unsigned term) {
    return k_of(term) + (kSlices - 1) * kRun < Config::kK || first + k_of(term) < Config::kK;
  }

  // A thread's terms for kOuter rows of A or columns of B. They stay in their vectors, and the
  // loads have no branches, so that no load waits for another.
  template <class Array, unsigned kOuter>
  struct Fragment {
    static constexpr unsigned kVectorK = Array::kKMajor ? Array::kVector : 1;
    static constexpr unsigned kVectorOuter = Array::kVector / kVectorK;
    static_assert(kRun % kVectorK == 0 && kOuter % kVectorOuter == 0);
    Vector<Element, Array::kVector> vectors[kTerms / kVectorK][kOuter / kVectorOuter];

    // A load that would be out of range reads the thread's first row or first term instead.
    template <class Has>
    JC_DEVICE void load(const Element* first, unsigned k, unsigned term, Has has) {
      if (term % kVectorK != 0) return;
      const unsigned offset = has_term(k, term) ? k_of(term) : 0;
      JC_UNROLL
      for (unsigned i = 0; i < kOuter; i += kVectorOuter) {
        vectors[term / kVectorK][i / kVectorOuter] =
            load_global<Array::kVector>(at<Array>(first, 0, has(i) ? i : 0, offset));
      }
    }

    JC_DEVICE float value(unsigned term, unsigned i) const {
      return to_float(
          vectors[term / kVectorK][i / kVectorOuter][term % kVectorK + i % kVectorOuter]);
    }
  };

  static JC_DEVICE void multiply(const Element* a, const Element* b, unsigned row, unsigned k,
                                 Accumulators& accum) {
    Fragment<A, kRows> left;
    Fragment<B, kWidth> right;
    JC_UNROLL
    for (unsigned term = 0; term < kTerms; ++term) {
      right.load(b, k, term, [](unsigned /*j*/) { return true; });
      left.load(a, k, term, [&](unsigned i) { return has_row(row, i); });
    }
    JC_UNROLL
    for (unsigned term = 0; term < kTerms; ++term) {
      for_each(accum, [&](float& sum, unsigned i, unsigned j) {
        const float next = multiply_add(left.value(term, i), right.value(term, j), sum);
        sum = has_term(k, term) ? next : sum;
      });
    }
  }

  // This adds the same terms in the same order, for operands that are not 16-byte aligned.
  static JC_DEVICE void multiply_elements(const Element* a, const Element* b, unsigned row,
                                          unsigned k, Accumulators& accum) {
    JC_UNROLL_BY(1)
    for (unsigned term = 0; k + k_of(term) < Config::kK; ++term) {
      for_each(accum, [&](float& sum, unsigned i, unsigned j) {
        const Element left = load_global<1>(at<A>(a, 0, has_row(row, i) ? i : 0, k_of(term)))[0];
        const Element right = load_global<1>(at<B>(b, 0, j, k_of(term)))[0];
        sum = multiply_add(to_float(left), to_float(right), sum);
      });
    }
  }

  // Gives the first slice the sums of all.
  static JC_DEVICE void add_slices(unsigned thread, unsigned slice, Accumulators& accum) {
    JC_UNROLL
    for (unsigned bit = kLanes; bit < min_of<unsigned>(kGroup, kWarpSize); bit *= 2) {
      const auto other = static_cast<int>(thread % kWarpSize ^ bit);
      for_each(accum, [&](float& sum, unsigned /*i*/, unsigned /*j*/) {
        sum += reinterpreted<float>(shfl_sync(reinterpreted<unsigned>(sum), other));
      });
    }
    if constexpr (kGroup > kWarpSize) {
      const auto place = [&](unsigned i, unsigned j) {
        const unsigned offset = (i * kWidth + j) * kThreads + thread;
        return shared_memory() + offset;
      };
      for_each(accum,
               [&](float sum, unsigned i, unsigned j) { store_shared<1>(place(i, j), {{sum}}); });
      sync_block();  // Every warp has stored its sums.
      if (slice > 0) return;
      JC_UNROLL
      for (unsigned other = kWarpSize; other < kGroup; other += kWarpSize) {
        for_each(accum, [&](float& sum, unsigned i, unsigned j) {
          sum += load_shared<1>(place(i, j) + other)[0];
        });
      }
    }
  }

  template <int kCount>
  static JC_DEVICE void store(Result* out, unsigned row, const Accumulators& accum) {
    JC_UNROLL
    for (unsigned i = 0; i < kRows; ++i) {
      if (!has_row(row, i)) return;
      Result* line = at<typename Config::Out>(out, 0, i, 0);
      const Vector<Result, kWidth> values = narrowed<Result>(accum[i]);
      if constexpr (kCount == kWidth) {
        store_global(line, values);
      } else {
        JC_UNROLL
        for (int j = 0; j < kWidth; ++j) store_global(line + j, Vector<Result, 1>{{values[j]}});
      }
    }
  }

  // Calls visit(accumulator, row, column) for the thread's own.
  template <class Visit>
  static JC_DEVICE void for_each(Accumulators& accum, Visit visit) {
    JC_UNROLL
    for (unsigned i = 0; i < kRows; ++i) {
      JC_UNROLL
      for (int j = 0; j < kWidth; ++j) visit(accum[i][j], i, j);
    }
  }
};

}  // namespace jc
