// Batches of tiny products are memory-bound, so a block moves many matrices as one contiguous run.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/visitor.h"

namespace jc {

// A region of shared memory holds a block's matrices of one array, one after the other.
struct TinyRegion {
  int first;
  Divisor size;  // One matrix has this many elements.
  int padding;   // This many floats follow each matrix, to shift the next one to other banks.

  JC_DEVICE float* element(int index) const {
    return shared_memory() + first + index +
           static_cast<int>(size.divide(index).quotient) * padding;
  }

  JC_DEVICE float* matrix(int index) const {
    return shared_memory() + first + index * (static_cast<int>(size.value) + padding);
  }
};

template <class T>
struct TinyOperand {
  const T* data;
  TinyRegion region;
  int batched;  // It is zero if all products share one matrix.

  JC_DEVICE int size() const { return static_cast<int>(region.size.value); }

  JC_DEVICE const T* run_from(int matrix) const {
    return data + static_cast<Offset>(batched * matrix) * size();
  }
};

// These are the kThreadTile rows of A or columns of B that one thread multiplies. Lines past the
// matrix's edge give values that are never stored.
template <int kThreadTile, bool kKMajor>
struct TinyLines {
  int tile;
  int tiles;
  int extent;

  // K-major lines are interleaved among the threads, so that neighbours read different banks.
  JC_DEVICE int line(int i) const { return kKMajor ? tile + i * tiles : tile * kThreadTile + i; }

  JC_DEVICE int offset(int i, int k, int k_extent) const {
    return kKMajor ? min_of(line(i), extent - 1) * k_extent + k : k * extent + line(i);
  }
};

// A thread computes a tile of kThreadTile x kThreadTile results. Config gives ElementA, ElementB,
// kKMajorA, kKMajorB, Visitor, kThreadTile, kThreads and kMinBlocks.
template <class Config>
struct TinyGemm {
  using Visitor = typename Config::Visitor;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kMinBlocks;
  static constexpr int kSharedFloats = 0;  // The launch sizes it.
  static constexpr int kThreadTile = Config::kThreadTile;

  struct Params {
    TinyOperand<typename Config::ElementA> a;
    TinyOperand<typename Config::ElementB> b;
    TinyRegion results;  // It lies over the operands.
    int matrices;
    int block_matrices;
    int prefetch_distance;  // A block prefetches the matrices this far after its own.
    int m;
    int k;
    Divisor n;
    Divisor row_tiles;
    Divisor column_tiles;
    typename Visitor::Params visitor;
  };

  template <int kWidth, class T>
  static JC_DEVICE void copy(float* target, const T* source) {
    if constexpr (kHasCpAsync && kIsSame<T, float>) {
      cp_async<kWidth>(target, source, true);
    } else {
      const Vector<T, kWidth> loaded = load_global<kWidth>(source);
      Vector<float, kWidth> values;
      JC_UNROLL
      for (int i = 0; i < kWidth; ++i) values[i] = to_float(loaded[i]);
      store_shared(target, values);
    }
  }

  template <class T>
  static JC_DEVICE void load(const TinyOperand<T>& operand, int first, int count) {
    const T* run = operand.run_from(first);
    const int elements = operand.batched != 0 ? count * operand.size() : operand.size();
    const int in_vectors = is_vectorizable(run, 0, 0) ? elements & -kVectorWidth : 0;
    JC_UNROLL_BY(2)
    for (int i = thread_index() * kVectorWidth; i < in_vectors; i += kThreads * kVectorWidth) {
      copy<kVectorWidth>(operand.region.element(i), run + i);
    }
    JC_UNROLL_BY(2)
    for (int i = in_vectors + thread_index(); i < elements; i += kThreads) {
      copy<1>(operand.region.element(i), run + i);
    }
  }

  template <class T>
  static JC_DEVICE void prefetch(const TinyOperand<T>& operand, int first, int count) {
    constexpr int kLine = 128 / sizeof(T);
    const T* run = operand.run_from(first);
    const int elements = operand.batched * count * operand.size();
    JC_UNROLL_BY(1)
    for (int i = thread_index() * kLine; i < elements; i += kThreads * kLine) {
      prefetch_l2(run + i);
    }
  }

  using Rows = TinyLines<kThreadTile, Config::kKMajorA>;
  using Columns = TinyLines<kThreadTile, Config::kKMajorB>;
  using Accumulators = float[kThreadTile][kThreadTile];

  static JC_DEVICE void multiply(const Params& params, int matrix, Rows rows, Columns columns,
                                 Accumulators& accum) {
    const float* a = params.a.region.matrix(params.a.batched * matrix);
    const float* b = params.b.region.matrix(params.b.batched * matrix);
    JC_UNROLL_BY(4)
    for (int k = 0; k < params.k; ++k) {
      float from_a[kThreadTile];
      float from_b[kThreadTile];
      JC_UNROLL
      for (int i = 0; i < kThreadTile; ++i) {
        from_a[i] = load_shared<1>(a + rows.offset(i, k, params.k))[0];
        from_b[i] = load_shared<1>(b + columns.offset(i, k, params.k))[0];
      }
      JC_UNROLL
      for (int i = 0; i < kThreadTile; ++i) {
        JC_UNROLL
        for (int j = 0; j < kThreadTile; ++j)
          accum[i][j] = multiply_add(from_a[i], from_b[j], accum[i][j]);
      }
    }
  }

  static JC_DEVICE void stage(float* matrix, Rows rows, Columns columns,
                              const Accumulators& accum) {
    JC_UNROLL
    for (int i = 0; i < kThreadTile; ++i) {
      JC_UNROLL
      for (int j = 0; j < kThreadTile; ++j) {
        if (rows.line(i) < rows.extent && columns.line(j) < columns.extent) {
          store_shared<1>(matrix + rows.line(i) * columns.extent + columns.line(j),
                          {{accum[i][j]}});
        }
      }
    }
  }

  template <int kWidth>
  static JC_DEVICE Vector<float, kWidth> staged(const Params& params, int index) {
    Vector<float, kWidth> accum = load_shared<kWidth>(params.results.element(index));
    JC_UNROLL
    for (int v = 0; v < kWidth; ++v) accum[v] = Addition::finished(accum[v]);
    return accum;
  }

  template <int kWidth>
  static JC_DEVICE void visit_range(const Params& params, const Visitor& visitor, Offset run,
                                    int begin, int end) {
    JC_UNROLL_BY(1)
    for (int i = begin + thread_index() * kWidth; i < end; i += kThreads * kWidth) {
      const Vector<float, kWidth> accum[] = {staged<kWidth>(params, i)};
      store_outputs(visitor, 0, run + i, visitor.visit(accum, {}));
    }
  }

  // Visits the block's matrices as one row, so that a vector may straddle their real rows. That row
  // starts `run` elements into the batch.
  static JC_DEVICE void visit_as_one_row(const Params& params, Offset run, int elements) {
    const Visitor visitor(params.visitor, {});
    bool vectors = true;
    visitor.for_each_output(
        [&](const auto& output) { vectors &= is_vectorizable(output.at(0, run), 0, 0); });
    const int in_vectors = vectors ? elements & -kVectorWidth : 0;
    visit_range<kVectorWidth>(params, visitor, run, 0, in_vectors);
    visit_range<1>(params, visitor, run, in_vectors, elements);
  }

  // Finds the matrix, the row and the column of each vector, for a visitor that needs them.
  static JC_DEVICE void visit_by_coords(const Params& params, int first, int elements) {
    const auto n = static_cast<int>(params.n.value);
    const int width = n % kVectorWidth == 0 ? kVectorWidth : 1;
    JC_UNROLL_BY(1)
    for (int i = thread_index() * width; i < elements; i += kThreads * width) {
      const Division matrix = params.results.size.divide(i);
      const Division place = params.n.divide(matrix.remainder);
      const auto row = static_cast<int>(place.quotient);
      const auto column = static_cast<int>(place.remainder);
      const Visitor visitor(params.visitor, {{first + matrix.quotient}, first + matrix.quotient});
      if (visitor.takes_vectors(n)) {
        visit_single_vector(visitor, row, column, {staged<kVectorWidth>(params, i)});
        continue;
      }
      JC_UNROLL_BY(1)
      for (int v = 0; v < width; ++v) {
        visit_single_vector(visitor, row, column + v, {staged<1>(params, i + v)});
      }
    }
  }

  static JC_DEVICE void run(const Params& params) {
    const int first = static_cast<int>(block_index_x()) * params.block_matrices;
    const int count = min_of(params.block_matrices, params.matrices - first);
    load(params.a, first, count);
    load(params.b, first, count);

    const Division across = params.column_tiles.divide(thread_index());
    const Division down = params.row_tiles.divide(across.quotient);
    const auto matrix = static_cast<int>(down.quotient);
    const Rows rows{static_cast<int>(down.remainder), static_cast<int>(params.row_tiles.value),
                    params.m};
    const Columns columns{static_cast<int>(across.remainder),
                          static_cast<int>(params.column_tiles.value),
                          static_cast<int>(params.n.value)};
    if constexpr (kHasCpAsync) {
      cp_async_commit();
      cp_async_wait<0>();
    }
    sync_block();  // All the operands are there.

    // Prefetching keeps memory busy while the block multiplies. Any sooner, it would delay the
    // block's own operands.
    if (const int later = params.matrices - first - params.prefetch_distance; later > 0) {
      prefetch(params.a, first + params.prefetch_distance, min_of(params.block_matrices, later));
      prefetch(params.b, first + params.prefetch_distance, min_of(params.block_matrices, later));
    }

    Accumulators accum = {};
    if (matrix < count) multiply(params, matrix, rows, columns, accum);
    sync_block();  // Every thread has read its operands, so the results may overwrite them.
    if (matrix < count) stage(params.results.matrix(matrix), rows, columns, accum);
    sync_block();  // All the results are there.

    const auto size = static_cast<int>(params.results.size.value);
    if constexpr (Visitor::kIgnoresCoords) {
      visit_as_one_row(params, static_cast<Offset>(first) * size, count * size);
    } else {
      visit_by_coords(params, first, count * size);
    }
  }
};

}  // namespace jc
