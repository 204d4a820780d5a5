// Hopper's epilogue for 16-bit results. The output operator works on the accumulators where they
// are, and only its results pass through shared memory, from which TMA stores them.
//
// A warp works through its rows in chunks of one WarpTile. A captured matrix arrives ahead of time
// in the tile that a result then overwrites.
#pragma once

#include "jax_cutlass/arch/barrier.h"
#include "jax_cutlass/arch/tensor_copy.h"
#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/warp_tile.h"
#include "jax_cutlass/tile/dispatch.h"

namespace jc {

// Config gives kColumns, OutputOp, kRaggedRows, and kBuffers: the chunks that may be on their way
// at once.
template <class Config, int kBands>
class RegisterEpilogue {
  using OutputOp = typename Config::OutputOp;
  static constexpr int kParts = OutputOp::kAccumulators;
  static constexpr int kSums = Config::kColumns / 2;
  static constexpr int kAcross = Config::kColumns / kParts / WarpTile::kColumns;
  static constexpr int kChunks = kBands * kAcross;
  static constexpr int kBuffers = Config::kBuffers;
  static constexpr int kTiles = max_of(OutputOp::kResults, OutputOp::kMatrices);  // In a buffer.
  static constexpr bool kFills = OutputOp::kMatrices > 0;
  static constexpr int kWidth = WarpTile::kFragment;

  // The fragments that the operator takes at once. More hide its latency, and need registers.
  static constexpr int kGroup = Config::kGroup;
  static constexpr int kGroups = WarpTile::kFragments / kGroup;
  // Only a short operator is worth a copy for each group.
  static constexpr int kChunkCopies = Config::kUnrolled ? kChunks : 1;
  static constexpr int kGroupCopies = Config::kUnrolled ? kGroups : 1;

  // Of each operand but the matrices, a lane holds two of a chunk's columns, or its own two rows.
  using Edges = typename OutputOp::template Fetched<2>;
  using Sum = typename OutputOp::Sum;
  using Fragment = Vector<Sum, kWidth>[kParts];

 public:
  static constexpr int kSharedFloats = kBuffers * kTiles * WarpTile::kFloats;

  struct Params {
    TensorMap maps[OutputOp::kResults];
    int mappable;  // Whether the results' strides suit TMA.
    int streams;   // Whether they are too large to stay in L2.
  };

  // Comes before the mainloop, which then hides the first loads. `window` starts at the warp's
  // first row.
  JC_DEVICE RegisterEpilogue(const Params& params, const typename OutputOp::Params& output,
                             const BatchCoord& batch, OutputWindow window, float* shared, int lane)
      : params_(params),
        output_(output),
        batch_(batch),
        window_(window),
        shared_(shared),
        lane_(lane) {
    const OutputOp op(output, batch);
    edges_ = fetch_edges(op, 0);
    if constexpr (kFills) {
      wait_for_tiles<0>();
      JC_UNROLL_BY(1)
      for (int chunk = 0; chunk < kBuffers; ++chunk) fill(op, chunk);
      JC_UNROLL_BY(1)
      for (int chunk = kBuffers + lane / WarpTile::kRows; chunk < kChunks; chunk += 2) {
        prefetch(op, place(chunk));
      }
    }
  }

  JC_DEVICE void write(const float (&sums)[kBands][kSums]) {
    const OutputOp op(output_, batch_);
    if constexpr (!kFills) wait_for_tiles<0>();
    JC_UNROLL_BY(kChunkCopies)
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const OutputWindow window = place(chunk);
      if (window.row >= window.rows) break;
      const Edges edges = edges_;
      edges_ = fetch_edges(op, min_of(chunk + 1, kChunks - 1));
      if constexpr (kFills) {
        wait_for_copies<kBuffers - 1>();
        sync_warp();  // Every lane's part of the tiles has come.
      } else if (chunk >= kBuffers) {
        wait_for_tiles<kBuffers - 1>();
      }
      if (window.column < window.columns) {
        JC_UNROLL_BY(kGroupCopies)
        for (int group = 0; group < kGroups; ++group) compute(op, edges, chunk, group, sums);
        store(op, chunk);
      }
      commit_box_stores();
      if constexpr (kFills) {
        if (chunk + kBuffers < kChunks) wait_for_tiles<0>();
        fill(op, chunk + kBuffers);
      }
    }
  }

  // Shared memory must outlive the stores.
  static JC_DEVICE void finish() { wait_for_box_stores<0>(); }

 private:
  JC_DEVICE OutputWindow place(int chunk) const {
    return {window_.row + chunk / kAcross * kMmaRows,
            window_.column + chunk % kAcross * WarpTile::kColumns, window_.rows, window_.columns};
  }

  JC_DEVICE WarpTile tile(int chunk, int index) const {
    return {shared_ + (chunk % kBuffers * kTiles + index) * WarpTile::kFloats, lane_};
  }

  template <int kPending>
  static JC_DEVICE void wait_for_tiles() {
    wait_for_box_stores<kPending>();
    sync_warp();  // The older tiles have been read, so any lane may overwrite them.
  }

  JC_DEVICE Edges fetch_edges(const OutputOp& op, int chunk) const {
    const OutputWindow window = place(chunk);
    Edges edges{};
    op.for_each_operand(
        [&](auto operand, auto& values) {
          if constexpr (!kIsMatrix<decltype(operand)>) {
            JC_UNROLL
            for (int i = 0; i < 2; ++i) {
              const int row = min_of(window.row + lane_ / 4 + 8 * i, window.rows - 1);
              const int column = min_of(window.column + 2 * lane_ + i, window.columns - 1);
              values[i] = operand.template load<1>(row, column)[0];
            }
          }
        },
        edges);
    return edges;
  }

  JC_DEVICE void fill(const OutputOp& op, int chunk) const {
    int index = 0;
    if (chunk < kChunks) {
      op.for_each_operand([&](auto operand) {
        if constexpr (kIsMatrix<decltype(operand)>)
          tile(chunk, index++).fill(operand, place(chunk));
      });
    }
    commit_copies();
  }

  JC_DEVICE void prefetch(const OutputOp& op, OutputWindow window) const {
    const int row = window.row + lane_ % WarpTile::kRows;
    if (row >= window.rows || window.column >= window.columns) return;
    op.for_each_operand([&](auto operand) {
      if constexpr (kIsMatrix<decltype(operand)>) prefetch_line(operand.at(row, window.column));
    });
  }

  JC_DEVICE auto fetch(const OutputOp& op, const Edges& edges, int chunk, int fragment) const {
    typename OutputOp::template Fetched<kWidth> fetched;
    int index = 0;
    op.for_each_operand(
        [&](auto operand, auto& values, const auto& edge) {
          if constexpr (kIsMatrix<decltype(operand)>) {
            tile(chunk, index++).read(fragment, values);
          } else {
            constexpr bool kByColumn = decltype(operand)::kByColumn;
            JC_UNROLL
            for (int half = 0; half < 2; ++half) {
              const auto pair =
                  kByColumn ? of_lane(edge, 8 * fragment + 4 * half + lane_ % 4) : edge;
              JC_UNROLL
              for (int i = 0; i < 4; ++i) values[4 * half + i] = pair[kByColumn ? i % 2 : i / 2];
            }
          }
        },
        fetched, edges);
    return fetched;
  }

  template <class T>
  static JC_DEVICE T of_lane(T value, int lane) {
    unsigned words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof(T));
    JC_UNROLL
    for (unsigned& word : words) word = word_of_lane(word, lane);
    memcpy(&value, words, sizeof(T));
    return value;
  }

  template <int kIndex>
  static JC_DEVICE void pick(const float (&sums)[kBands][kSums], Fragment (&picked)[kGroup]) {
    constexpr int kBandGroups = kAcross * kGroups;
    JC_UNROLL
    for (int i = 0; i < kGroup * kWidth; ++i) {
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int source = part * (kSums / kParts) + kIndex % kBandGroups * kGroup * kWidth + i;
        picked[i / kWidth][part][i % kWidth] =
            Addition::finished(reinterpreted<Sum>(sums[kIndex / kBandGroups][source]));
      }
    }
  }

  JC_DEVICE void compute(const OutputOp& op, const Edges& edges, int chunk, int group,
                         const float (&sums)[kBands][kSums]) const {
    Fragment picked[kGroup];
    dispatch<kChunks * kGroups>(chunk * kGroups + group,
                                [&](auto index) { pick<decltype(index)::kValue>(sums, picked); });
    typename OutputOp::template Results<kWidth> results[kGroup];
    JC_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      results[i] = op.compute(picked[i], fetch(op, edges, chunk, group * kGroup + i));
    }
    JC_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      int index = 0;
      op.for_each_result(
          [&](auto, const auto& values) { tile(chunk, index++).write(group * kGroup + i, values); },
          results[i]);
    }
  }

  JC_DEVICE void store(const OutputOp& op, int chunk) const {
    const OutputWindow window = place(chunk);
    const auto at = [&](int axis) { return static_cast<int>(batch_.index[axis]); };
    // TMA knows where the matrix ends, but not where a group does.
    bool mapped = params_.mappable != 0 &&
                  !(Config::kRaggedRows && window.rows - window.row < WarpTile::kRows);
    op.for_each_result([&](auto result) { mapped &= is_aligned(result.at(0, 0)); });
    if (mapped) publish_stores();
    sync_warp();  // The tiles are whole.
    int index = 0;
    op.for_each_result([&](auto result) {
      if (!mapped) {
        tile(chunk, index).store_elements(result, window);
      } else if (lane_ == 0) {
        store_box(params_.maps[index], {window.column, window.row, at(0), at(1), at(2)},
                  shared_address(tile(chunk, index).data()), params_.streams != 0);
      }
      ++index;
    });
  }

  const Params& params_;
  const typename OutputOp::Params& output_;
  BatchCoord batch_;
  OutputWindow window_;
  float* shared_;
  int lane_;
  Edges edges_;
};

}  // namespace jc
