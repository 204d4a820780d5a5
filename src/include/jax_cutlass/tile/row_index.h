// A row index makes a matrix out of the rows of a table, without a copy.
#pragma once

#include "jax_cutlass/arch/memory.h"

namespace jc {

// Row i of the matrix is row entries[i] of the table. An entry outside the table gives zeros.
struct RowIndex {
  const int* entries;
  int table_rows;

  static constexpr int kNoRow = -1;

  JC_DEVICE int load(int row) const { return load_global<1>(entries + row)[0]; }

  JC_DEVICE bool has(int entry) const {
    return static_cast<unsigned>(entry) < static_cast<unsigned>(table_rows);
  }
};

}  // namespace jc
