// Batches of tiny products. Memory bounds them, so a block moves many matrices as one run.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/output_op.h"

namespace jc {

// A dense batch of matrices of `size` elements, and its place in shared memory.
template <class T>
struct TinyOperand {
  const T* data;
  Divisor size;
  int padding;       // Floats after each matrix, which shift the next one to other banks.
  int shared_first;  // Where the first matrix goes.
  int outer_stride;  // From row to row of A, or column to column of B.
  int k_stride;
  int batched;  // Zero if all products share one matrix.

  JC_DEVICE int shared_offset(int element) const {
    return shared_first + element + static_cast<int>(size.divide(element).quotient) * padding;
  }

  JC_DEVICE int matrix_offset(int matrix) const {
    return shared_first + batched * matrix * (static_cast<int>(size.value) + padding);
  }
};

// Config gives ElementA, ElementB, OutputOp and kThreads.
template <class Config>
struct TinyGemm {
  using OutputOp = typename Config::OutputOp;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = 1024 / kThreads;
  static constexpr int kSharedFloats = 0;  // The launch sizes it.
  static constexpr int kCell = 4;          // A thread computes 4 x 4 results at a time.

  struct Params {
    TinyOperand<typename Config::ElementA> a;
    TinyOperand<typename Config::ElementB> b;
    int matrices;
    int block_matrices;
    int k;
    int shared_results;  // Where the results are staged,
    int result_pitch;    // and how far apart.
    Divisor rows;
    Divisor columns;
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
    const auto size = static_cast<int>(operand.size.value);
    const T* run = operand.data + static_cast<Offset>(operand.batched * first) * size;
    const int elements = operand.batched != 0 ? count * size : size;
    const int in_vectors = is_vectorizable(run, 0, 0) ? elements & -kVectorWidth : 0;
    JC_UNROLL_BY(4)
    for (int i = thread_index() * kVectorWidth; i < in_vectors; i += kThreads * kVectorWidth) {
      copy<kVectorWidth>(shared_memory() + operand.shared_offset(i), run + i);
    }
    for (int i = in_vectors + thread_index(); i < elements; i += kThreads) {
      copy<1>(shared_memory() + operand.shared_offset(i), run + i);
    }
  }

  // A cell's rows are `row_cells` apart, and its columns `column_cells`, so that neighbouring threads
  // read neighbouring lines. Lines past the matrix's edge repeat its last, and are not stored.
  static JC_DEVICE void multiply_cell(const Params& params, unsigned cell) {
    const Division across = params.column_cells.divide(cell);
    const Division down = params.row_cells.divide(across.quotient);
    const auto matrix = static_cast<int>(down.quotient);
    const auto m = static_cast<int>(params.rows.value);
    const auto n = static_cast<int>(params.columns.value);
    int rows[kCell];
    int columns[kCell];
    JC_UNROLL
    for (int i = 0; i < kCell; ++i) {
      rows[i] = static_cast<int>(down.remainder + i * params.row_cells.value);
      columns[i] = static_cast<int>(across.remainder + i * params.column_cells.value);
    }

    const float* a = shared_memory() + params.a.matrix_offset(matrix);
    const float* b = shared_memory() + params.b.matrix_offset(matrix);
    float sums[kCell][kCell] = {};
    JC_UNROLL_BY(2)
    for (int k = 0; k < params.k; ++k, a += params.a.k_stride, b += params.b.k_stride) {
      float from_a[kCell];
      float from_b[kCell];
      JC_UNROLL
      for (int i = 0; i < kCell; ++i) {
        from_a[i] = load_shared<1>(a + min_of(rows[i], m - 1) * params.a.outer_stride)[0];
        from_b[i] = load_shared<1>(b + min_of(columns[i], n - 1) * params.b.outer_stride)[0];
      }
      JC_UNROLL
      for (int i = 0; i < kCell * kCell; ++i) {
        float& sum = sums[i / kCell][i % kCell];
        sum = multiply_add(from_a[i / kCell], from_b[i % kCell], sum);
      }
    }

    float* results = shared_memory() + params.shared_results + matrix * params.result_pitch;
    JC_UNROLL
    for (int i = 0; i < kCell * kCell; ++i) {
      const int row = rows[i / kCell];
      const int column = columns[i % kCell];
      if (row < m && column < n) {
        store_shared<1>(results + row * n + column, {{sums[i / kCell][i % kCell]}});
      }
    }
  }

  template <int kWidth>
  static JC_DEVICE void drain(const Params& params, int first, int count) {
    const unsigned elements = count * params.rows.value * params.columns.value;
    JC_UNROLL_BY(2)
    for (unsigned i = thread_index() * kWidth; i < elements; i += kThreads * kWidth) {
      const Division line = params.columns.divide(i);
      const Division matrix = params.rows.divide(line.quotient);
      const unsigned staged = matrix.quotient * params.result_pitch +
                              matrix.remainder * params.columns.value + line.remainder;
      OutputOp(params.output, BatchCoord{{first + matrix.quotient}})
          .apply(static_cast<int>(matrix.remainder), static_cast<int>(line.remainder),
                 load_shared<kWidth>(shared_memory() + params.shared_results + staged));
    }
  }

  static JC_DEVICE void run(const Params& params) {
    const int first = static_cast<int>(block_index_x()) * params.block_matrices;
    const int count = min_of(params.block_matrices, params.matrices - first);
    load(params.a, first, count);
    load(params.b, first, count);
    if constexpr (kHasAsyncCopy) {
      commit_copies();
      wait_for_copies<0>();
    }
    sync_block();  // All the operands are there.

    const unsigned cells = count * params.row_cells.value * params.column_cells.value;
    for (unsigned cell = thread_index(); cell < cells; cell += kThreads) multiply_cell(params, cell);
    sync_block();  // All the results are there.

    // Matrices are evenly spaced, so if the first two take vectors then all do.
    const auto columns = static_cast<int>(params.columns.value);
    if (OutputOp(params.output, BatchCoord{{0}}).takes_vectors(columns) &&
        OutputOp(params.output, BatchCoord{{1}}).takes_vectors(columns)) {
      drain<kVectorWidth>(params, first, count);
    } else {
      drain<1>(params, first, count);
    }
  }
};

}  // namespace jc
