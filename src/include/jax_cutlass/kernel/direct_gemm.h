// This product is compiled for its exact sizes. It is for those so small that only latency counts.
// So each thread loads all its terms at once, straight from global memory into registers.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/warp_collectives.h"
#include "jax_cutlass/epilogue/visitor.h"

namespace jc {

// Config gives the following.
//
//   A, B, Out              each array's Element, kMatrixStride, kRowStride and kColumnStride
//   kMatrices, kM, kN, kK  the product's sizes
//   kRows, kWidth          a thread's rows, and its neighbouring columns, whose number divides kN
//   kSlices                how many threads share those results, and take turns along K
//   kLanes                 how many neighbouring threads belong to one slice
//   kThreads
template <class Config>
struct DirectGemm {
  using Element = typename Config::A::Element;
  using Result = typename Config::Out::Element;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr unsigned kRows = Config::kRows;
  static constexpr int kWidth = Config::kWidth;
  static constexpr unsigned kSlices = Config::kSlices;
  static constexpr unsigned kLanes = Config::kLanes;
  static constexpr unsigned kGroup = kLanes * kSlices;
  static constexpr int kSharedFloats = kGroup > kWarpSize ? kRows * kWidth * kThreads : 0;
  static_assert(kThreads % kGroup == 0 && kLanes <= kWarpSize);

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

    Accumulators accum = {};
    multiply(at<typename Config::A>(params.a, matrix, row, slice),
             at<typename Config::B>(params.b, matrix, slice, column), row, slice, accum);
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
  static constexpr unsigned kTerms = (Config::kK - 1) / kSlices + 1;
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

  static JC_DEVICE void multiply(const Element* a, const Element* b, unsigned row, unsigned slice,
                                 Accumulators& accum) {
    Element left[kTerms][kRows] = {};
    Element right[kTerms][kWidth] = {};
    JC_UNROLL
    for (unsigned term = 0; term < kTerms; ++term) {
      const unsigned k = term * kSlices;
      if (k + kSlices > Config::kK && k + slice >= Config::kK) continue;
      JC_UNROLL
      for (int j = 0; j < kWidth; ++j)
        right[term][j] = load_global<1>(at<typename Config::B>(b, 0, k, j))[0];
      JC_UNROLL
      for (unsigned i = 0; i < kRows; ++i) {
        if (has_row(row, i)) left[term][i] = load_global<1>(at<typename Config::A>(a, 0, i, k))[0];
      }
    }
    JC_UNROLL
    for (unsigned term = 0; term < kTerms; ++term) {
      for_each(accum, [&](float& sum, unsigned i, unsigned j) {
        sum = multiply_add(to_float(left[term][i]), to_float(right[term][j]), sum);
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
