// This is the tensor cores' epilogue for 16-bit outputs and for reductions. The visitor works on
// the accumulators in their registers, and only its outputs pass through shared memory, from which
// TMA or the warp stores them in whole lines.
//
// A warp works through its rows in subtiles of one WarpTile. A matrix input is loaded ahead of time
// into the tile that an output then overwrites. Without kWarpTiles, as for wider types, each lane
// loads and stores its own elements. The matrix inputs of a visitor that flips are tables that
// repeat along the columns, such as RoPE's sines. A lane holds one period of them in registers.
#pragma once

#include "jax_cutlass/arch/barrier.h"
#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/arch/tma.h"
#include "jax_cutlass/epilogue/fragment_reductions.h"
#include "jax_cutlass/epilogue/warp_tile.h"
#include "jax_cutlass/tile/dispatch.h"

namespace jc {

// Config gives Visitor, kRaggedM, kHasTma, kStoresSectors, kUnrolled, kWarpTiles,
// kEpilogueFragments, and kEpilogueBuffers, which is how many subtiles may be in flight. A warp has
// the accumulators of kMmasM bands of 16 rows by kWarpN columns, which start kBandStep rows apart.
// kSparsePass and kEdgePass say whether its reducers can need those passes, which together take a
// third of the time to compile.
template <class Config, int kMmasM>
class RegisterEpilogue {
  using Visitor = typename Config::Visitor;
  static constexpr int kParts = Visitor::kAccumulators;
  static constexpr int kRegisters = Config::kWarpN / 2;
  static constexpr int kSubtilesN = Config::kWarpN / kParts / WarpTile::kColumns;
  static constexpr int kSubtiles = kMmasM * kSubtilesN;
  static constexpr int kBuffers = Config::kEpilogueBuffers;
  // A buffer has this many tiles, which the matrix inputs and the outputs share.
  static constexpr int kTiles = Config::kWarpTiles;
  static constexpr int kFlip = Visitor::kFlipDistance;
  static constexpr int kFlipStep = max_of(kFlip / 2, 1);  // Four accumulators span 8 columns.
  static_assert(kFlip == 0 || Config::kUnrolled, "registers need constant indices");
  static constexpr int kTableFragments =
      max_of(Visitor::kTablePeriod * WarpTile::kFragments / WarpTile::kColumns, 1);
  static constexpr int kFilled = kFlip > 0 ? 0 : Visitor::kMatrixInputs;
  static_assert(kTiles == 0 || kTiles == max_of(Visitor::kOutputs, kFilled));
  static constexpr bool kFills = kTiles > 0 && kFilled > 0;
  static constexpr bool kStages = kTiles > 0 && Visitor::kOutputs > 0;
  static constexpr int kWidth = WarpTile::kFragment;

  static constexpr int kTileWidth = Config::kWarpN / kParts;
  template <Pass kPass>
  using Reductions = FragmentReductions<Visitor, kTileWidth, kPass>;

  // Of each row or column broadcast, a lane holds two of a subtile's columns, or its own two rows.
  using Broadcasts = typename Visitor::template Inputs<2>;
  using Accumulator = typename Visitor::Accumulator;
  using Fragment = Vector<Accumulator, kWidth>[kFlip > 0 ? 2 : kParts];

 public:
  static constexpr int kSharedFloats = kBuffers * kTiles * WarpTile::kFloats;

  struct TmaParams {
    TensorMap maps[max_of(Visitor::kOutputs, 1)];
    int uses_tma;     // It is set if the outputs' strides suit TMA.
    int evict_first;  // It is set if the outputs are too large to stay in L2.
  };
  struct NoParams {};
  using Params = Select<Config::kHasTma, TmaParams, NoParams>;

  // If it is constructed before the mainloop, that hides its first loads. `window` starts at the
  // warp's first row.
  JC_DEVICE RegisterEpilogue(const Params& params, const typename Visitor::Params& visitor_params,
                             const BatchCoord& batch, OutputWindow window, float* shared, int lane)
      : params_(params),
        visitor_params_(visitor_params),
        batch_(batch),
        window_(window),
        shared_(shared),
        lane_(lane) {
    const Visitor visitor(visitor_params, batch);
    JC_UNROLL
    for (int subtile = 0; subtile < kSubtiles; subtile += kSubtilesN) {
      Reductions<Pass::kSparse> sparse(lane);
      sparse.begin(visitor, subtile_window(subtile));
      has_sparse_work_ |= sparse.has_work(visitor, subtile_window(subtile), kTileWidth);
    }
    broadcasts_ = load_broadcasts(visitor, 0);
    if constexpr (kFlip > 0) load_tables(visitor);
    if constexpr (kFills) {
      wait_for_tiles<0>();
      JC_UNROLL_BY(1)
      for (int subtile = 0; subtile < kBuffers; ++subtile) fill(visitor, subtile);
      JC_UNROLL_BY(1)
      for (int subtile = kBuffers + lane / WarpTile::kRows; subtile < kSubtiles; subtile += 2) {
        prefetch(visitor, subtile_window(subtile));
      }
    }
  }

  JC_DEVICE void write(const float (&accum)[kMmasM][kRegisters]) {
    if constexpr (Config::kSparsePass) {
      if (any_sync(has_sparse_work_)) reduce_sparsely(accum);
    }
    if constexpr (Config::kEdgePass) {
      constexpr int kRows =
          Visitor::kColumnStateWords > 0 ? (kMmasM - 1) * Config::kBandStep + kWgmmaWarpM : 0;
      if (window_.columns - window_.column < kTileWidth ||
          (kRows > 0 && window_.rows - window_.row < kRows))
        return write_subtiles<Pass::kEdge>(accum);
    }
    write_subtiles<Pass::kInterior>(accum);
  }

  // Waits for the last TMA stores, since the block's shared memory must outlive them.
  static JC_DEVICE void finish() { tma_store_wait<0>(); }

 private:
  JC_DEVICE void reduce_sparsely(const float (&accum)[kMmasM][kRegisters]) const {
    const Visitor visitor(visitor_params_, batch_);
    Reductions<Pass::kSparse> reductions(lane_);
    JC_UNROLL_BY(1)
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const OutputWindow window = subtile_window(subtile);
      if (subtile % kSubtilesN == 0) reductions.begin(visitor, window);
      if (!any_sync(reductions.has_work(visitor, window, WarpTile::kColumns))) continue;
      const Broadcasts broadcasts = load_broadcasts(visitor, subtile);
      JC_UNROLL_BY(1)
      for (int group = 0; group < WarpTile::kFragments; ++group)
        visit_group<1>(visitor, reductions, broadcasts, subtile, group, accum);
    }
  }

  template <Pass kPass>
  JC_DEVICE void write_subtiles(const float (&accum)[kMmasM][kRegisters]) {
    constexpr bool kAtEdge = kPass == Pass::kEdge;  // Few tiles are, so their code is kept short.
    // This many fragments are visited as one group. More hide the visitor's latency, and need
    // registers.
    constexpr int kFragments = kAtEdge ? 1 : Config::kEpilogueFragments;
    constexpr int kGroups = WarpTile::kFragments / kFragments;
    // Only a short visitor is worth unrolling over the subtiles and the groups.
    [[maybe_unused]] constexpr int kSubtileCopies = Config::kUnrolled && !kAtEdge ? kSubtiles : 1;
    [[maybe_unused]] constexpr int kGroupCopies = Config::kUnrolled && !kAtEdge ? kGroups : 1;
    Reductions<kPass> reductions(lane_);
    const Visitor visitor(visitor_params_, batch_);
    if constexpr (kStages && !kFills) wait_for_tiles<0>();
    JC_UNROLL_BY(kSubtileCopies)
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const OutputWindow window = subtile_window(subtile);
      if (window.row >= window.rows) break;
      if (subtile % kSubtilesN == 0) reductions.begin(visitor, window);
      const Broadcasts broadcasts = kAtEdge ? load_broadcasts(visitor, subtile) : broadcasts_;
      if constexpr (!kAtEdge)
        broadcasts_ = load_broadcasts(visitor, min_of(subtile + 1, kSubtiles - 1));
      if constexpr (kFills) {
        cp_async_wait<kBuffers - 1>();
        sync_warp();  // Every lane's part of the input tiles has arrived.
      } else if (kStages && subtile >= kBuffers) {
        wait_for_tiles<kBuffers - 1>();
      }
      if ((kReduces<Visitor> && !kAtEdge) || window.column < window.columns) {
        JC_UNROLL_BY(kGroupCopies)
        for (int group = 0; group < kGroups; ++group)
          visit_group<kFragments>(visitor, reductions, broadcasts, subtile, group, accum);
        if constexpr (kStages) store(visitor, subtile);
      }
      if constexpr (kStages && Config::kHasTma) tma_store_commit();
      if (subtile % kSubtilesN == kSubtilesN - 1) reductions.end(visitor, window);
      if constexpr (kFills) {
        if (subtile + kBuffers < kSubtiles) wait_for_tiles<0>();
        fill(visitor, subtile + kBuffers);
      }
    }
  }

  JC_DEVICE OutputWindow subtile_window(int subtile) const {
    return {window_.row + subtile / kSubtilesN * Config::kBandStep,
            window_.column + subtile % kSubtilesN * WarpTile::kColumns, window_.rows,
            window_.columns};
  }

  JC_DEVICE OutputWindow fragment_window(int subtile, int fragment) const {
    OutputWindow window = subtile_window(subtile);
    window.column += fragment * (WarpTile::kColumns / WarpTile::kFragments);
    return window;
  }

  // These give the place of a lane's value i, in the order of wgmma's accumulators.
  JC_DEVICE int row(OutputWindow fragment, int i) const {
    return fragment.row + lane_ / 4 + i / 2 % 2 * 8;
  }
  JC_DEVICE int column(OutputWindow fragment, int i) const {
    return fragment.column + lane_ % 4 * 2 + i / 4 * 8 + i % 2;
  }

  JC_DEVICE WarpTile tile(int subtile, int index) const {
    return {shared_ + (subtile % kBuffers * kTiles + index) * WarpTile::kFloats, lane_};
  }

  template <int kPending>
  static JC_DEVICE void wait_for_tiles() {
    if constexpr (Config::kHasTma) tma_store_wait<kPending>();
    sync_warp();  // The older tiles have been read, so any lane may overwrite them.
  }

  JC_DEVICE Broadcasts load_broadcasts(const Visitor& visitor, int subtile) const {
    const OutputWindow window = subtile_window(subtile);
    Broadcasts broadcasts{};
    visitor.for_each_input(
        [&](auto input, auto& values) {
          if constexpr (!kIsMatrix<decltype(input)>) {
            JC_UNROLL
            for (int i = 0; i < 2; ++i) {
              const int row = min_of(window.row + lane_ / 4 + 8 * i, window.rows - 1);
              const int column = min_of(window.column + 2 * lane_ + i, window.columns - 1);
              values[i] = input.template load<1>(row, column)[0];
            }
          }
        },
        broadcasts);
    return broadcasts;
  }

  JC_DEVICE void fill(const Visitor& visitor, int subtile) const {
    int index = 0;
    if (subtile < kSubtiles) {
      visitor.for_each_input([&](auto input) {
        if constexpr (kIsMatrix<decltype(input)>)
          tile(subtile, index++).fill(input, subtile_window(subtile));
      });
    }
    cp_async_commit();
  }

  JC_DEVICE void prefetch(const Visitor& visitor, OutputWindow window) const {
    const int row = window.row + lane_ % WarpTile::kRows;
    if (row >= window.rows || window.column >= window.columns) return;
    visitor.for_each_input([&](auto input) {
      if constexpr (kIsMatrix<decltype(input)>) prefetch_l2(input.at(row, window.column));
    });
  }

  // Loads one period of each table. Where two adjacent columns are equal, they share a register.
  JC_DEVICE void load_tables(const Visitor& visitor) {
    JC_UNROLL
    for (int index = 0; index < kMmasM * kTableFragments; ++index) {
      const OutputWindow own =
          fragment_window(index / kTableFragments * kSubtilesN, index % kTableFragments);
      visitor.for_each_input(
          [&](auto input, auto& values) {
            if constexpr (kIsMatrix<decltype(input)>) {
              JC_UNROLL
              for (int i = 0; i < kWidth; ++i) {
                const bool repeats = Visitor::kTablesRepeat && i % 2 == 1;
                values[i] = repeats ? values[i - 1] : load_element(input, own, i);
              }
            }
          },
          tables_[index]);
    }
  }

  template <class Input>
  JC_DEVICE auto load_element(const Input& input, OutputWindow fragment, int i) const {
    return input.template load<1>(min_of(row(fragment, i), fragment.rows - 1),
                                  min_of(column(fragment, i), fragment.columns - 1))[0];
  }

  template <bool kFromTiles>
  JC_DEVICE auto read_inputs(const Visitor& visitor, const Broadcasts& broadcasts, int subtile,
                             int fragment) const {
    typename Visitor::template Inputs<kWidth> inputs;
    int index = 0;
    const int across = subtile % kSubtilesN * WarpTile::kFragments + fragment;
    const int held =
        kFlip > 0 ? subtile / kSubtilesN * kTableFragments + across % kTableFragments : 0;
    visitor.for_each_input(
        [&](auto input, auto& values, const auto& broadcast, [[maybe_unused]] const auto& table) {
          if constexpr (kIsMatrix<decltype(input)> && kFromTiles) {
            tile(subtile, index++).read(fragment, values);
          } else if constexpr (kIsMatrix<decltype(input)> && kFlip > 0) {
            values = table;
          } else if constexpr (kIsMatrix<decltype(input)>) {
            const OutputWindow own = fragment_window(subtile, fragment);
            JC_UNROLL
            for (int i = 0; i < kWidth; ++i) values[i] = load_element(input, own, i);
          } else if constexpr (kIsFlipIndex<decltype(input)>) {
            JC_UNROLL
            for (int i = 0; i < kWidth; ++i) values[i] = is_second(across * kWidth + i) ? 1 : 0;
          } else {
            constexpr bool kByColumn = decltype(input)::kByColumn;
            JC_UNROLL
            for (int half = 0; half < 2; ++half) {
              const auto pair =
                  kByColumn ? shuffle(broadcast, 8 * fragment + 4 * half + lane_ % 4) : broadcast;
              JC_UNROLL
              for (int i = 0; i < 4; ++i) values[4 * half + i] = pair[kByColumn ? i % 2 : i / 2];
            }
          }
        },
        inputs, broadcasts, tables_[held]);
    return inputs;
  }

  static JC_DEVICE constexpr bool is_second(int index) { return index / kFlipStep % 2 == 1; }

  // Returns the accumulator of the other column of this one's pair.
  static JC_DEVICE constexpr int flipped(int index) {
    return is_second(index) ? index - kFlipStep : index + kFlipStep;
  }

  template <int kIndex, int kFragments>
  static JC_DEVICE void pick(const float (&accum)[kMmasM][kRegisters],
                             Fragment (&picked)[kFragments]) {
    constexpr int kGroupsPerMma = kSubtilesN * WarpTile::kFragments / kFragments;
    JC_UNROLL
    for (int i = 0; i < kFragments * kWidth; ++i) {
      JC_UNROLL
      for (int part = 0; part < (kFlip > 0 ? 2 : kParts); ++part) {
        const int first = kIndex % kGroupsPerMma * kFragments * kWidth + i;
        const int source =
            kFlip > 0 && part > 0 ? flipped(first) : part * (kRegisters / kParts) + first;
        picked[i / kWidth][part][i % kWidth] = finished<Visitor, Addition>(
            reinterpreted<Accumulator>(accum[kIndex / kGroupsPerMma][source]));
      }
    }
  }

  template <int kFragments, Pass kPass>
  JC_DEVICE void visit_group(const Visitor& visitor, Reductions<kPass>& reductions,
                             const Broadcasts& broadcasts, int subtile, int group,
                             const float (&accum)[kMmasM][kRegisters]) const {
    constexpr int kGroups = WarpTile::kFragments / kFragments;
    Fragment picked[kFragments];
    dispatch<kSubtiles * kGroups>(subtile * kGroups + group, [&](auto index) {
      pick<decltype(index)::kValue>(accum, picked);
    });
    typename Visitor::template Outputs<kWidth> outputs[kFragments];
    JC_UNROLL
    for (int i = 0; i < kFragments; ++i) {
      const int fragment = group * kFragments + i;
      outputs[i] = visitor.visit(picked[i], read_inputs<(kFills && kPass != Pass::kSparse)>(
                                                visitor, broadcasts, subtile, fragment));
    }
    // Without stmatrix, each lane stores on its own.
    if constexpr (kFills && !Config::kHasTma) sync_warp();  // Every lane has read these inputs.
    JC_UNROLL
    for (int i = 0; i < (kPass == Pass::kSparse ? 0 : kFragments); ++i) {
      int index = 0;
      visitor.for_each_output(
          [&]([[maybe_unused]] auto output, const auto& values) {
            if constexpr (kStages) {
              tile(subtile, index++)
                  .template write<Config::kHasTma>(group * kFragments + i, values);
            } else {
              store_directly(output, fragment_window(subtile, group * kFragments + i), values);
            }
          },
          outputs[i]);
    }
    const OutputWindow window = fragment_window(subtile, group * kFragments);
    if constexpr (kFragments == 1) {
      reductions.reduce(visitor, window, outputs[0]);
    } else if constexpr (kFragments == 2) {
      reductions.reduce(visitor, window, outputs[0], outputs[1]);
    } else {
      reductions.reduce(visitor, window, outputs[0], outputs[1], outputs[2], outputs[3]);
    }
  }

  template <class T>
  JC_DEVICE void store_directly(const OutputMatrix<T>& output, OutputWindow fragment,
                                const Vector<T, kWidth>& values) const {
    JC_UNROLL
    for (int i = 0; i < kWidth; i += 2) {
      if (row(fragment, i) < fragment.rows) {
        output.template store_clipped<2>(row(fragment, i), column(fragment, i), fragment.columns,
                                         &values[i]);
      }
    }
  }

  JC_DEVICE void store(const Visitor& visitor, int subtile) const {
    if constexpr (Config::kStoresSectors) {
      store_sectors(visitor, subtile);
    } else if constexpr (Config::kHasTma) {
      store_by_tma(visitor, subtile);
    } else {
      sync_warp();  // Every lane has written its fragments.
      int index = 0;
      visitor.for_each_output([&](auto output) {
        tile(subtile, index++)
            .template store<(Visitor::kOutputs > 1 ? 1 : 4)>(output, subtile_window(subtile));
      });
    }
  }

  JC_DEVICE void store_sectors(const Visitor& visitor, int subtile) const {
    static_assert(kBuffers > 1 && !kFills, "the subtile to the left must still be in its buffer");
    const OutputWindow window = subtile_window(subtile);
    const int place = subtile % kSubtilesN;
    sync_warp();  // Every lane has written its fragments.
    int index = 0;
    visitor.for_each_output([&](auto output) {
      const WarpTile own = tile(subtile, index), left = tile(subtile - min_of(place, 1), index);
      own.store_sectors(output, window, left, place == 0, place == kSubtilesN - 1);
      ++index;
    });
  }

  JC_DEVICE void store_by_tma(const Visitor& visitor, int subtile) const {
    const OutputWindow window = subtile_window(subtile);
    const auto at = [&](int axis) { return static_cast<int>(batch_.index[axis]); };
    // TMA clips a store at the matrix's edge, but not at the end of a ragged group.
    bool uses_tma =
        params_.uses_tma != 0 && !(Config::kRaggedM && window.rows - window.row < WarpTile::kRows);
    visitor.for_each_output([&](auto output) { uses_tma &= is_aligned(output.at(0, 0)); });
    if (uses_tma) fence_proxy_async();
    sync_warp();  // The tiles are whole.
    int index = 0;
    visitor.for_each_output([&](auto output) {
      if (!uses_tma) {
        tile(subtile, index).template store_elements<4>(output, window);
      } else if (lane_ == 0) {
        tma_store(params_.maps[index], {window.column, window.row, at(0), at(1), at(2)},
                  shared_address(tile(subtile, index).data()), params_.evict_first != 0);
      }
      ++index;
    });
  }

  typename Visitor::template Inputs<kWidth> tables_[kFlip > 0 ? kMmasM * kTableFragments : 1];
  Broadcasts broadcasts_;
  const Params& params_;
  const typename Visitor::Params& visitor_params_;
  BatchCoord batch_;
  OutputWindow window_;
  float* shared_;
  int lane_;
  bool has_sparse_work_ = false;
};

}  // namespace jc
