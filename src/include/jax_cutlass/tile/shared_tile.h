// This tile in shared memory keeps each element's offset within a 16-byte vector. So whole vectors
// move between it and the array, however odd the array's sizes are.
//
// A tile is kMatrices x kLines x kLine elements. It moves as runs that are contiguous in both
// memories: single lines, whole matrices, or the whole tile.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/thread.h"

namespace jc {

// Gives the array's offset at which a tile starts, and how much of the tile lies inside the array.
struct TileWindow {
  Offset origin;
  int matrices;
  int lines;
  int line;
};

// Array gives the following, all counted in elements.
//
//   Element, kMatrices, kLines, kLine  the tile
//   kMatrixStride, kLineStride         the steps in the array
//   kMatrixPitch, kLinePitch           the steps in shared memory, equal to those modulo a vector
//   kRunAxes                           how many of the three axes a run covers
//   kOriginAlignment                   a power of two that divides each tile's origin
//   kWholeVectors, kWholeSectors       whether every run of every tile consists of whole ones
//   kElements                          the array's size
//   kCached                            whether so many blocks read a tile that L1 should keep it
//   kSize                              the shared tile's size, a whole number of vectors
template <class Array>
struct SharedTile : Array {
  using T = typename Array::Element;
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kSector = 2 * kVector;
  static constexpr int kFloats = Array::kSize * sizeof(T) / 4;

  static JC_CONSTEXPR int lowest_bit(int bits) { return bits & -bits; }

  // Every line of the shared tile starts at a multiple of this.
  static constexpr int kAlignment =
      lowest_bit(kVector | Array::kOriginAlignment | Array::kMatrixPitch | Array::kLinePitch);

  // Returns the offset of the tile's first element in the shared tile.
  static JC_DEVICE int shift(Offset origin) {
    return Array::kOriginAlignment >= kVector ? 0 : static_cast<int>(origin) & (kVector - 1);
  }

  // An array may end in a short vector, which no copy may read. It goes through registers instead.
  static constexpr int kRest = Array::kElements % kVector;
  static constexpr Offset kRestStart = Array::kElements - kRest;

  static JC_DEVICE bool has_rest(const TileWindow& window) {
    const Offset last_line = window.origin + Offset{window.matrices - 1} * Array::kMatrixStride +
                             Offset{window.lines - 1} * Array::kLineStride;
    return kRest > 0 && last_line + window.line > kRestStart;
  }

  static JC_DEVICE Vector<T, kVector> load_rest(const T* array) {
    Vector<T, kVector> values{};
    JC_UNROLL
    for (int i = 0; i < kRest; ++i) values[i] = load_global<1>(array + kRestStart + i)[0];
    return values;
  }

  template <int kThreads>
  static JC_DEVICE void store_rest(float* shared, const Vector<T, kVector>& values,
                                   const TileWindow& window, int thread) {
    if constexpr (kRest > 0) {
      for_each<kThreads, kVectors, 1>(window, thread, [&](const Run& run, int vector) {
        const int first = vector * kVector - run.lead;
        if (run.is_inside && first < run.length && window.origin + run.array + first == kRestStart)
          store_shared(at(shared, run.shared + first), values);
      });
    }
  }

  // Starts this thread's copies, which read all the whole vectors that a run touches.
  template <int kThreads>
  static JC_DEVICE void load(float* shared, const T* array, const TileWindow& window, int thread) {
    for_each<kThreads, kVectors>(window, thread, [&](const Run& run, int vector) {
      const int first = vector * kVector - run.lead;
      const Offset start = window.origin + (run.array + first);
      const bool is_whole = kRest == 0 || start != kRestStart;
      cp_async_if<Array::kCached>(at(shared, run.shared + first), array + start,
                                  run.is_inside && first < run.length && is_whole);
    });
  }

  // L2 is slow at writing a part of a sector, so each is written by one instruction. Two
  // neighbouring threads store the vectors of a whole one, and single elements make up those at a
  // run's ends.
  template <int kThreads>
  static JC_DEVICE void store(T* array, const T* shared, const TileWindow& window, int thread) {
    constexpr int kUnit = Array::kWholeVectors ? kVector : kSector;
    constexpr int kSectors =
        (kRunLength + (Array::kWholeSectors ? 0 : kSector - 1) - 1) / kSector + 1;
    const auto lead = [&](const Run& run) {
      return Array::kWholeSectors ? 0
                                  : static_cast<int>((window.origin + run.array) & (kSector - 1));
    };
    for_each<kThreads, 2 * kSectors>(window, thread, [&](const Run& run, int vector) {
      const int first = vector * kVector - lead(run);
      const int unit = (vector * kVector & -kUnit) - lead(run);
      copy_to_global<16>(array + window.origin + (run.array + first), shared + run.shared + first,
                         run.is_inside && unit >= 0 && unit + kUnit <= run.length);
    });
    if constexpr (!Array::kWholeVectors) {
      for_each<kThreads, 2 * kSector, 4>(window, thread, [&](const Run& run, int index) {
        const int head = -lead(run) & (kSector - 1);
        const int tail = head + (max_of(run.length - head, 0) & -kSector);
        const int own = index < kSector ? index : tail + index - kSector;
        copy_to_global<sizeof(T)>(
            array + window.origin + (run.array + own), shared + run.shared + own,
            run.is_inside && own < run.length && (index < head || index >= kSector));
      });
    }
  }

  // These two replace `load` and `store` for an array that does not start at a whole vector.
  template <int kThreads>
  static JC_RARE void load_elements(int shared_start, const T* array, TileWindow window) {
    float* shared = shared_memory() + shared_start;
    for_each<kThreads, kRunLength, 1>(window, thread_index(), [&](const Run& run, int own) {
      if (run.is_inside && own < run.length)
        store_shared(at(shared, run.shared + own),
                     load_global<1>(array + window.origin + run.array + own));
    });
  }

  template <int kThreads>
  static JC_RARE void store_elements(T* array, int shared_start, TileWindow window) {
    const auto* shared = reinterpret_cast<const T*>(shared_memory() + shared_start);
    for_each<kThreads, kRunLength, 1>(window, thread_index(), [&](const Run& run, int own) {
      if (run.is_inside && own < run.length)
        store_global(array + window.origin + run.array + own,
                     load_shared<1>(shared + run.shared + own));
    });
  }

  static JC_DEVICE float* at(float* shared, int offset) {
    return reinterpret_cast<float*>(reinterpret_cast<T*>(shared) + offset);
  }

 private:
  static constexpr int kRunLines = Array::kRunAxes > 1 ? 1 : Array::kLines;
  static constexpr int kRunMatrices = Array::kRunAxes > 2 ? 1 : Array::kMatrices;
  static constexpr int kRunLength =
      Array::kMatrices / kRunMatrices * (Array::kLines / kRunLines) * Array::kLine;
  static constexpr int kRunAlignment =
      lowest_bit(kVector | Array::kOriginAlignment | (kRunMatrices > 1 ? Array::kMatrixPitch : 0) |
                 (kRunLines > 1 ? Array::kLinePitch : 0));
  // A run touches at most this many.
  static constexpr int kVectors = (kRunLength + 2 * kVector - kRunAlignment - 1) / kVector;

  // Most tiles span so little of their array that 32 bits count it.
  static constexpr Offset kSpan =
      Offset{kRunMatrices} * Array::kMatrixStride + Offset{kRunLines} * Array::kLineStride;
  using Distance = Select<(kSpan < 1 << 30), int, Offset>;

  struct Run {
    Distance array;  // It starts so far from the tile's origin, and here in the shared tile.
    int shared;
    int lead;  // It starts so many elements after a whole vector.
    int length;
    bool is_inside;
  };

  // Calls visit(run, index) for this thread's share of kCount indices in each run.
  template <int kThreads, int kCount, int kUnroll = 8, class Visit>
  static JC_DEVICE void for_each(const TileWindow& window, int thread, Visit visit) {
    constexpr int kTotal = kRunMatrices * kRunLines * kCount;
    const int length = window.line * (Array::kRunAxes > 1 ? window.lines : 1) *
                       (Array::kRunAxes > 2 ? window.matrices : 1);
    JC_UNROLL_BY(kUnroll)
    for (int first = 0; first < kTotal; first += kThreads) {
      // Where the threads cover whole runs, only the run changes from one pass to the next.
      constexpr bool kIsRegular = kThreads % kCount == 0 && kTotal > kCount;
      const unsigned own = thread + (kIsRegular ? 0 : first);
      const unsigned run = kTotal > kCount ? own / kCount + (kIsRegular ? first / kCount : 0) : 0;
      const int matrix = kRunMatrices > 1 ? static_cast<int>(run / kRunLines) : 0;
      const int line = kRunLines > 1 ? static_cast<int>(run) - matrix * kRunLines : 0;
      const int shared =
          shift(window.origin) + matrix * Array::kMatrixPitch + line * Array::kLinePitch;
      // Threads past the last run may wrap around, since they access nothing.
      const auto array = static_cast<Distance>(Offset{matrix} * Array::kMatrixStride +
                                               Offset{line} * Array::kLineStride);
      const int lead = kRunAlignment == kVector ? 0 : shared & (kVector - 1);
      const bool is_inside = (kTotal % kThreads == 0 || thread + first < kTotal) &&
                             (kRunMatrices == 1 || matrix < window.matrices) &&
                             (kRunLines == 1 || line < window.lines);
      visit(Run{array, shared, lead, length, is_inside},
            static_cast<int>(kTotal > kCount ? own % kCount : own));
    }
  }
};

}  // namespace jc
