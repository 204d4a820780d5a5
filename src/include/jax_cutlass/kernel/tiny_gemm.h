// Batches of tiny products. Memory bounds them, so a block moves many matrices as one run.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/output_op.h"

namespace jc {

// A block's matrices of one array, one after the other in shared memory.
struct TinyRegion {
  int first;
  Divisor size;  // Of one matrix.
  int padding;   // Floats after each matrix, which shift the next one to other banks.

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
  int batched;  // Zero if all products share one matrix.

  JC_DEVICE int size() const { return static_cast<int>(region.size.value); }

  JC_DEVICE const T* run_from(int matrix) const {
    return data + static_cast<Offset>(batched * matrix) * size();
  }
};

// The kCell rows of A or columns of B that one thread multiplies. Lines past the matrix's edge give
// values that are never stored.
template <int kCell, bool kKContiguous>
struct TinyLines {
  int cell;
  int cells;
  int extent;

  // Lines that lie along K are dealt out in turn, so that neighbouring threads hit other banks.
  JC_DEVICE int line(int i) const { return kKContiguous ? cell + i * cells : cell * kCell + i; }

  JC_DEVICE int offset(int i, int k, int depth) const {
    return kKContiguous ? min_of(line(i), extent - 1) * depth + k : k * extent + line(i);
  }
};

// A thread computes one cell of kCell x kCell results. Config gives ElementA, ElementB,
// kKContiguousA, kKContiguousB, OutputOp, kCell, kThreads and kMinBlocks.
template <class Config>
struct TinyGemm {
  using OutputOp = typename Config::OutputOp;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kMinBlocks;
  static constexpr int kSharedFloats = 0;  // The launch sizes it.
  static constexpr int kCell = Config::kCell;

  struct Params {
    TinyOperand<typename Config::ElementA> a;
    TinyOperand<typename Config::ElementB> b;
    TinyRegion results;  // It lies over the operands.
    int matrices;
    int block_matrices;
    int lead;  // From a block's matrices to those that it prefetches.
    int m;
    int k;
    Divisor n;
    Divisor row_cells;
    Divisor column_cells;
    typename OutputOp::Params output;
  };

  template <int kWidth, class T>
  static JC_DEVICE void copy(float* target, const T* source) {
    if constexpr (kHasAsyncCopy && kIsSame<T, float>) {
      copy_async<kWidth>(target, source, true);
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
      prefetch_line(run + i);
    }
  }

  using Rows = TinyLines<kCell, Config::kKContiguousA>;
  using Columns = TinyLines<kCell, Config::kKContiguousB>;
  using Sums = float[kCell][kCell];

  static JC_DEVICE void multiply(const Params& params, int matrix, Rows rows, Columns columns,
                                 Sums& sums) {
    const float* a = params.a.region.matrix(params.a.batched * matrix);
    const float* b = params.b.region.matrix(params.b.batched * matrix);
    JC_UNROLL_BY(4)
    for (int k = 0; k < params.k; ++k) {
      float from_a[kCell];
      float from_b[kCell];
      JC_UNROLL
      for (int i = 0; i < kCell; ++i) {
        from_a[i] = load_shared<1>(a + rows.offset(i, k, params.k))[0];
        from_b[i] = load_shared<1>(b + columns.offset(i, k, params.k))[0];
      }
      JC_UNROLL
      for (int i = 0; i < kCell; ++i) {
        JC_UNROLL
        for (int j = 0; j < kCell; ++j) sums[i][j] = multiply_add(from_a[i], from_b[j], sums[i][j]);
      }
    }
  }

  static JC_DEVICE void stage(float* matrix, Rows rows, Columns columns, const Sums& sums) {
    JC_UNROLL
    for (int i = 0; i < kCell; ++i) {
      JC_UNROLL
      for (int j = 0; j < kCell; ++j) {
        if (rows.line(i) < rows.extent && columns.line(j) < columns.extent) {
          store_shared<1>(matrix + rows.line(i) * columns.extent + columns.line(j), {{sums[i][j]}});
        }
      }
    }
  }

  template <int kWidth>
  static JC_DEVICE Vector<float, kWidth> staged(const Params& params, int index) {
    Vector<float, kWidth> sums = load_shared<kWidth>(params.results.element(index));
    JC_UNROLL
    for (int v = 0; v < kWidth; ++v) sums[v] = Addition::finished(sums[v]);
    return sums;
  }

  template <int kWidth>
  static JC_DEVICE void drain_run(const Params& params, Offset run, int begin, int end) {
    JC_UNROLL_BY(1)
    for (int i = begin + thread_index() * kWidth; i < end; i += kThreads * kWidth) {
      OutputOp::apply_to_run(params.output, run + i, staged<kWidth>(params, i));
    }
  }

  // For an output operator that needs each element's place.
  static JC_DEVICE void drain_rows(const Params& params, int first, int elements) {
    const auto n = static_cast<int>(params.n.value);
    const int width = n % kVectorWidth == 0 ? kVectorWidth : 1;
    JC_UNROLL_BY(1)
    for (int i = thread_index() * width; i < elements; i += kThreads * width) {
      const Division matrix = params.results.size.divide(i);
      const Division place = params.n.divide(matrix.remainder);
      const auto row = static_cast<int>(place.quotient);
      const auto column = static_cast<int>(place.remainder);
      const OutputOp op(params.output, {{first + matrix.quotient}, first + matrix.quotient});
      if (op.takes_vectors(n)) {
        fetch_and_apply(op, row, column, {staged<kVectorWidth>(params, i)});
        continue;
      }
      JC_UNROLL_BY(1)
      for (int v = 0; v < width; ++v) {
        fetch_and_apply(op, row, column + v, {staged<1>(params, i + v)});
      }
    }
  }

  static JC_DEVICE void run(const Params& params) {
    const int first = static_cast<int>(block_index_x()) * params.block_matrices;
    const int count = min_of(params.block_matrices, params.matrices - first);
    load(params.a, first, count);
    load(params.b, first, count);

    const Division across = params.column_cells.divide(thread_index());
    const Division down = params.row_cells.divide(across.quotient);
    const auto matrix = static_cast<int>(down.quotient);
    const Rows rows{static_cast<int>(down.remainder), static_cast<int>(params.row_cells.value),
                    params.m};
    const Columns columns{static_cast<int>(across.remainder),
                          static_cast<int>(params.column_cells.value),
                          static_cast<int>(params.n.value)};
    if constexpr (kHasAsyncCopy) {
      commit_copies();
      wait_for_copies<0>();
    }
    sync_block();  // All the operands are there.

    // Memory would idle while the blocks multiply. Any sooner, this delays their own operands.
    if (const int later = params.matrices - first - params.lead; later > 0) {
      prefetch(params.a, first + params.lead, min_of(params.block_matrices, later));
      prefetch(params.b, first + params.lead, min_of(params.block_matrices, later));
    }

    Sums sums = {};
    if (matrix < count) multiply(params, matrix, rows, columns, sums);
    sync_block();  // Every thread has read its operands, so the results may overwrite them.
    if (matrix < count) stage(params.results.matrix(matrix), rows, columns, sums);
    sync_block();  // All the results are there.

    const auto size = static_cast<int>(params.results.size.value);
    if constexpr (OutputOp::kTakesRuns) {
      const Offset run = static_cast<Offset>(first) * size;
      const bool vectors = OutputOp::run_takes_vectors(params.output, run);
      const int in_vectors = vectors ? count * size & -kVectorWidth : 0;
      drain_run<kVectorWidth>(params, run, 0, in_vectors);
      drain_run<1>(params, run, in_vectors, count * size);
    } else {
      drain_rows(params, first, count * size);
    }
  }
};

}  // namespace jc
