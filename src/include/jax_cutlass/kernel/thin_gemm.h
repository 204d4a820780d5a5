// This product is compiled for its exact sizes. It is for those with a small M, N or K, which wait
// for memory or for the kernel to start, and which fixed tiles would mostly fill with padding.
//
// A block takes one tile of one or more matrices, over one split of K. Groups of threads divide
// that into subtiles, each of which is a part of one matrix's tile and a slice of K's steps.
#pragma once

#include "jax_cutlass/arch/thread.h"
#include "jax_cutlass/epilogue/visitor.h"
#include "jax_cutlass/mainloop/thin_ops.h"
#include "jax_cutlass/tile/shared_tile.h"

namespace jc {

// Config gives the following.
//
//   A, B, Out                 the arrays' descriptions for SharedTile, and the operands' kKMajor
//   kMatrices, kM, kN, kK     the product's sizes
//   kTileK, kSplitK, kStages  a stage's and a block's part of K, and the stages in shared memory
//   kSubtileM, kSubtileN      a subtile's accumulators
//   kSlices                   how many subtiles share those accumulators
//   kSegmentK                 0 if slices take interleaved steps, or else each one's length of K
//   kUnroll                   how many of the operator's steps along K are unrolled
//   kRowsFirst                whether neighbouring blocks take tiles that lie one below the other
//   kStagesResult             whether results pass through shared memory on their way out
//   kIsInvariant              whether a zero's sign must be the same as from the other kernels
//   Visitor, kIsFused         the visitor, and whether it does more than store
//   kThreads, kMinBlocks
template <class Config, template <class, class, int, int, int, int> class OpOf>
class ThinGemm {
  using A = SharedTile<typename Config::A>;
  using B = SharedTile<typename Config::B>;
  using Out = SharedTile<typename Config::Out>;
  using Element = typename A::T;
  using Result = typename Out::T;
  using Visitor = typename Config::Visitor;

  static JC_CONSTEXPR int count(int size, int step) { return (size - 1) / step + 1; }

  static constexpr int kTileK = Config::kTileK;
  static constexpr int kStages = Config::kStages;
  static constexpr int kSlices = Config::kSlices;
  static constexpr int kDown = count(Out::kLines, Config::kSubtileM);
  static constexpr int kAcross = count(Out::kLine, Config::kSubtileN);
  static constexpr int kSubtiles = kSlices * Out::kMatrices * kDown * kAcross;
  using Op = OpOf<A, B, Config::kSubtileM, Config::kSubtileN, kDown, kAcross>;
  static constexpr int kStep = Op::kStep;

  static constexpr bool kLoops = Config::kSplitK > kTileK;
  static constexpr int kGroups = Config::kThreads / Op::kLanes;
  static constexpr int kSegmentK = Config::kSegmentK;
  static_assert(kSegmentK == 0 || (kTileK == Config::kK && kSegmentK % kStep == 0 &&
                                   kSlices == count(kTileK, kSegmentK)));
  static_assert(!kLoops || (kSubtiles <= kGroups && kTileK % kStep == 0 && kStages > 1));

  static constexpr int kStageFloats = A::kFloats + B::kFloats;
  static constexpr int kTileElements = Out::kMatrices * Out::kLines * Out::kLine;
  // Accumulators pass through shared memory if slices must be added, or if a function takes them.
  static constexpr bool kStagesSums = kSlices > 1 || Config::kIsFused;
  static constexpr int kResultFloats = kStagesSums             ? kSlices * kTileElements
                                       : Config::kStagesResult ? Out::kFloats
                                                               : 0;
  // Without a loop over K, groups finish subtiles while others still read the operands.
  static constexpr int kResultStart = kLoops ? 0 : kStageFloats;

 public:
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kMinBlocks;
  static constexpr int kSharedFloats = max_of(kStages * kStageFloats, kResultStart + kResultFloats);

  struct Params {
    const Element* a;
    const Element* b;
    // With several splits of K, each stores a whole batch of partial results.
    typename Visitor::Params visitor;
  };

  static JC_DEVICE void run(const Params& params) { ThinGemm(params).compute(); }

 private:
  // Gives where a block's part of one axis starts, and how long that is.
  struct Range {
    int first;
    int size;
  };

  struct Subtile {
    int slice;
    int matrix;
    Op op;
  };

  template <int kSize, int kPart>
  static JC_DEVICE Range range(unsigned index) {
    if constexpr (kPart >= kSize) return {0, kSize};
    const int first = static_cast<int>(index) * kPart;
    return {first, kSize % kPart == 0 ? kPart : min_of(kPart, kSize - first)};
  }

  JC_DEVICE explicit ThinGemm(const Params& params) : params_(params), thread_(thread_index()) {
    if (thread_ < 0 || thread_ >= kThreads) __builtin_unreachable();  // This spares predicates.
    constexpr unsigned kTilesM = count(Config::kM, Out::kLines);
    constexpr unsigned kTilesN = count(Config::kN, Out::kLine);
    const unsigned block = block_index_x();
    const unsigned tile = Config::kMatrices > Out::kMatrices ? block % (kTilesM * kTilesN) : block;
    matrices_ = range<Config::kMatrices, Out::kMatrices>(block / (kTilesM * kTilesN));
    rows_ = range<Config::kM, Out::kLines>(Config::kRowsFirst ? tile % kTilesM : tile / kTilesN);
    columns_ = range<Config::kN, Out::kLine>(Config::kRowsFirst ? tile / kTilesM : tile % kTilesN);
    k_ = range<Config::kK, Config::kSplitK>(block_index_y());
  }

  template <class Tile>
  JC_DEVICE TileWindow window(Range lines, Range line) const {
    const Offset origin = Offset{matrices_.first} * Tile::kMatrixStride +
                          Offset{lines.first} * Tile::kLineStride + line.first;
    return {origin, Tile::kMatrices > 1 ? matrices_.size : 1, lines.size, line.size};
  }

  JC_DEVICE Range k_of(int stage) const {
    constexpr bool kIsEven = Config::kK % kTileK == 0;
    const int first = stage * kTileK;
    return {k_.first + first, kIsEven ? kTileK : min_of(kTileK, k_.size - first)};
  }

  template <class Tile>
  JC_DEVICE TileWindow operand_window(Range outer, int stage) const {
    return Tile::kKMajor ? window<Tile>(outer, k_of(stage)) : window<Tile>(k_of(stage), outer);
  }

  JC_DEVICE TileWindow result_window() const {
    TileWindow found = window<Out>(rows_, columns_);
    if constexpr (Config::kSplitK < Config::kK)
      found.origin += block_index_y() * (Offset{Config::kMatrices} * Config::kM * Config::kN);
    return found;
  }

  static JC_DEVICE float* buffer(int slot) { return shared_memory() + slot * kStageFloats; }

  JC_DEVICE void load(int stage, int slot) const {
    const TileWindow a = operand_window<A>(rows_, stage);
    const TileWindow b = operand_window<B>(columns_, stage);
    if ((reinterpret_cast<Address>(params_.a) | reinterpret_cast<Address>(params_.b)) % 16 == 0) {
      A::template load<kThreads>(buffer(slot), params_.a, a, thread_);
      B::template load<kThreads>(buffer(slot) + A::kFloats, params_.b, b, thread_);
      if (A::has_rest(a) || B::has_rest(b)) {
        const auto a_rest = A::load_rest(params_.a);  // Both wait for memory at once.
        const auto b_rest = B::load_rest(params_.b);
        A::template store_rest<kThreads>(buffer(slot), a_rest, a, thread_);
        B::template store_rest<kThreads>(buffer(slot) + A::kFloats, b_rest, b, thread_);
      }
    } else {
      A::template load_elements<kThreads>(slot * kStageFloats, params_.a, a);
      B::template load_elements<kThreads>(slot * kStageFloats + A::kFloats, params_.b, b);
    }
  }

  JC_DEVICE Subtile subtile_at(unsigned index) const {
    constexpr unsigned kParts = kDown * kAcross;
    const unsigned slice = kSlices > 1 ? index / (kSubtiles / kSlices) : 0;
    index -= slice * (kSubtiles / kSlices);
    const unsigned matrix = Out::kMatrices > 1 ? index / kParts : 0;
    index -= matrix * kParts;
    const unsigned down = kDown > 1 ? index / kAcross : 0;
    const unsigned across = kAcross > 1 ? index - down * kAcross : 0;
    return {static_cast<int>(slice), static_cast<int>(matrix),
            Op(static_cast<int>(down), static_cast<int>(across),
               static_cast<int>(static_cast<unsigned>(thread_) % Op::kLanes))};
  }

  JC_DEVICE bool is_inside(const Subtile& subtile) const {
    return subtile.matrix < matrices_.size && subtile.op.reaches(rows_.size, columns_.size);
  }

  // A stage starts a whole number of vectors after the one before, so all have the first's shift.
  template <class Tile>
  JC_DEVICE const Element* first_element(const float* shared, Range outer, int matrix) const {
    return reinterpret_cast<const Element*>(shared) +
           Tile::shift(operand_window<Tile>(outer, 0).origin) + matrix * Tile::kMatrixPitch;
  }

  JC_DEVICE void multiply(Subtile& subtile, int stage, int slot) const {
    const Element* a = first_element<A>(buffer(slot), rows_, subtile.matrix);
    const Element* b = first_element<B>(buffer(slot) + A::kFloats, columns_, subtile.matrix);
    if constexpr (kSegmentK > 0) {
      multiply_segment(subtile, a, b);
    } else {
      multiply_interleaved(subtile, a, b, k_of(stage).size);
    }
  }

  static JC_DEVICE void multiply_segment(Subtile& subtile, const Element* a, const Element* b) {
    constexpr int kRest = Config::kK % kStep;
    const Range segment = range<Config::kK, kSegmentK>(subtile.slice);
    JC_UNROLL_BY(Config::kUnroll)
    for (int step = 0; step < segment.size / kStep; ++step)
      subtile.op.template multiply<kStep>(a, b, segment.first + step * kStep);
    if constexpr (kRest > 0) {
      if (subtile.slice == kSlices - 1)
        subtile.op.template multiply<kRest>(a, b, Config::kK - kRest);
    }
  }

  static JC_DEVICE void multiply_interleaved(Subtile& subtile, const Element* a, const Element* b,
                                             int length) {
    constexpr int kRest = Config::kK % kStep;
    const int steps = static_cast<int>(static_cast<unsigned>(length) / kStep);
    if (length == kTileK) {
      JC_UNROLL_BY(Config::kUnroll)
      for (int first = 0; first < kTileK / kStep; first += kSlices) {
        if (kTileK / kStep % kSlices == 0 || first + subtile.slice < steps)
          subtile.op.template multiply<kStep>(a, b, (first + subtile.slice) * kStep);
      }
    } else {
      JC_UNROLL_BY(1)
      for (int step = subtile.slice; step < steps; step += kSlices)
        subtile.op.template multiply<kStep>(a, b, step * kStep);
    }
    if constexpr (kRest > 0) {
      if (length > steps * kStep && subtile.slice == steps % kSlices)
        subtile.op.template multiply<kRest>(a, b, steps * kStep);
    }
  }

  // Calls store(row, column, values) for the subtile's results inside the tile, or with kInMatrix
  // inside the matrix. They are whole runs of the operator's if kInRuns, and otherwise single ones.
  template <class T, bool kInRuns, bool kInMatrix, class Store>
  JC_DEVICE void for_each_result(const Subtile& subtile, Store store) const {
    constexpr bool kRowsFit =
        Out::kLines % Config::kSubtileM == 0 && !(kInMatrix && Config::kM % Out::kLines != 0);
    constexpr bool kColumnsFit =
        Out::kLine % Config::kSubtileN == 0 && !(kInMatrix && Config::kN % Out::kLine != 0);
    const int rows = kInMatrix ? rows_.size : Out::kLines;
    const int columns = kInMatrix ? columns_.size : Out::kLine;
    subtile.op.for_each([&](int row, int column, Vector<float, Op::kWidth> accum) {
      if (!kRowsFit && row >= rows) return;
      JC_UNROLL
      for (int i = 0; i < Op::kWidth * Config::kIsInvariant; ++i)
        accum[i] = Addition::finished(accum[i]);
      const Vector<T, Op::kWidth> values = narrowed<T>(accum);
      JC_UNROLL
      for (int i = 0; i < (kInRuns ? 1 : Op::kWidth); ++i) {
        if (!kColumnsFit && column + i >= columns) return;
        if constexpr (kInRuns) {
          store(row, column, values);
        } else {
          store(row, column + i, Vector<T, 1>{{values[i]}});
        }
      }
    });
  }

  JC_DEVICE Result* out() const {
    if constexpr (Config::kIsFused) {
      return nullptr;
    } else {
      return params_.visitor.data;
    }
  }

  JC_DEVICE Result* result_at(int matrix, int row, int column) const {
    return out() + result_window().origin + Offset{matrix} * Out::kMatrixStride +
           Offset{row} * Out::kLineStride + column;
  }

  JC_DEVICE void finish(const Subtile& subtile) const {
    constexpr bool kIsEven = Config::kN % 2 + Out::kLine % 2 == 0 && Out::kAlignment > 1;
    float* results = shared_memory() + kResultStart;
    if constexpr (kStagesSums) {
      results += subtile.slice * kTileElements + subtile.matrix * (Out::kLines * Out::kLine);
      for_each_result<float, Out::kLine % 2 == 0, false>(
          subtile, [&](int row, int column, const auto& values) {
            store_shared(results + row * Out::kLine + column, values);
          });
    } else if constexpr (Config::kStagesResult) {
      const int first = Out::shift(result_window().origin) + subtile.matrix * Out::kMatrixPitch;
      for_each_result<Result, kIsEven, false>(
          subtile, [&](int row, int column, const auto& values) {
            store_shared(Out::at(results, first + row * Out::kLinePitch + column), values);
          });
    } else {
      const auto store = [&](int row, int column, const auto& values) {
        store_global(result_at(subtile.matrix, row, column), values);
      };
      if (Op::kWidth > 1 && kIsEven && is_aligned(out())) {
        for_each_result<Result, true, true>(subtile, store);
      } else {
        for_each_result<Result, false, true>(subtile, store);
      }
    }
  }

  JC_DEVICE void add_slices() const {
    JC_UNROLL_BY(1)
    for (unsigned element = thread_; element < kTileElements; element += kThreads) {
      const int matrix = static_cast<int>(element / (Out::kLines * Out::kLine));
      const int row = static_cast<int>(element / Out::kLine % Out::kLines);
      const int column = static_cast<int>(element % Out::kLine);
      if (matrix >= matrices_.size || row >= rows_.size || column >= columns_.size) continue;
      const float* parts = shared_memory() + kResultStart + element;
      Vector<float, 1> sum{};
      JC_UNROLL_BY(32)
      for (int slice = 0; slice < kSlices; ++slice)
        sum[0] += load_shared<1>(parts + slice * kTileElements)[0];
      if constexpr (Config::kIsFused) {
        const unsigned batch = matrices_.first + matrix;
        visit_single_vector<Visitor, 1, 1>(Visitor(params_.visitor, {{batch}, batch}),
                                           rows_.first + row, columns_.first + column, {sum});
      } else {
        store_global(result_at(matrix, row, column), narrowed<Result>(sum));
      }
    }
  }

  JC_DEVICE void multiply_one_stage(unsigned group) const {
    load(0, 0);
    cp_async_commit();
    cp_async_wait<0>();
    sync_block();  // The stage is whole.
    JC_UNROLL_BY(1)
    for (unsigned first = 0; first < kSubtiles; first += kGroups) {
      if (kSubtiles % kGroups != 0 && first + group >= kSubtiles) break;
      Subtile subtile = subtile_at(first + group);
      if (!is_inside(subtile)) continue;
      multiply(subtile, 0, 0);
      finish(subtile);
    }
  }

  JC_DEVICE void multiply_stages(unsigned group) const {
    const int stages = count(k_.size, kTileK);
    Subtile subtile = subtile_at(group);
    const bool is_busy = (kSubtiles == kGroups || group < kSubtiles) && is_inside(subtile);
    // The loads run kStages - 1 ahead, so the first rounds only load and the last only multiply.
    int slot = 0;
    JC_UNROLL_BY(1)
    for (int stage = 1 - kStages; stage < stages; ++stage) {
      if (stage >= 0) {
        cp_async_wait<kStages - 2>();
        sync_block();  // This stage is whole, and every group has read the one before.
      }
      if (stage + kStages - 1 < stages) load(stage + kStages - 1, slot);
      cp_async_commit();
      slot = slot == kStages - 1 ? 0 : slot + 1;
      if (stage >= 0 && is_busy) multiply(subtile, stage, slot);
    }
    if constexpr (kResultFloats > 0) sync_block();  // The results may overwrite the stages.
    if (is_busy) finish(subtile);
  }

  JC_DEVICE void compute() const {
    const unsigned group = static_cast<unsigned>(thread_) / Op::kLanes;
    if constexpr (kLoops) {
      multiply_stages(group);
    } else {
      multiply_one_stage(group);
    }
    if constexpr (kResultFloats > 0) sync_block();  // The results are whole.
    if constexpr (kStagesSums) {
      add_slices();
    } else if constexpr (Config::kStagesResult) {
      const auto* shared = reinterpret_cast<const Result*>(shared_memory() + kResultStart);
      if (is_aligned(out())) {
        Out::template store<kThreads>(out(), shared, result_window(), thread_);
      } else {
        Out::template store_elements<kThreads>(out(), kResultStart, result_window());
      }
    }
  }

  const Params& params_;
  int thread_;
  Range matrices_{};
  Range rows_{};
  Range columns_{};
  Range k_{};
};

}  // namespace jc
