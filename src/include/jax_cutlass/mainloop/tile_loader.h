// These two loaders move tiles from global to shared memory. Both take the next tile along K in two
// steps, `start` and `finish`, between which the block multiplies. Whatever lies outside the panel
// becomes zero. With kGathers, the panel's lines come from a table through a row index.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/arch/numeric.h"
#include "jax_cutlass/mainloop/pair_loader.h"
#include "jax_cutlass/tile/operand_tile.h"
#include "jax_cutlass/tile/tensor_ref.h"
#include "jax_cutlass/tile/tile_iterator.h"

namespace jc {

// Copies values as they are with cp.async, so that several stages can be in flight without
// registers.
template <class Tile, int kThreads, bool kGathers = false>
class AsyncTileLoader {
  using T = typename Tile::Value;

  // Narrow tiles mean many blocks. If they all read one small operand, L1 spares them a queue at
  // the few slices of L2 that hold it. An operand that streams by is faster without L1.
  static constexpr bool kMayUseL1 = Tile::kOuter <= 32 && !Tile::kTransposes;

  // A line gets the fewest threads that still coalesce, since a thread that takes more of a line
  // computes fewer addresses. When it transposes, a warp thus reads one 32-byte sector from each of
  // four lines, and writes to 32 different banks.
  template <int kWidth, int kAcross>
  using MapOf =
      StripMinedThreadMap<Tile::kContiguous, Tile::kStrided, kThreads, kWidth,
                          Arrangement::kInterleaved, max_of(kAcross, kThreads / Tile::kStrided)>;

 public:
  using ScalarMap = MapOf<1, Tile::kKMajor ? 8 : kWarpSize>;
  using VectorMap = MapOf<kVectorWidth / kWordsOf<T>, 8>;
  static constexpr bool kAsync = true;

  JC_DEVICE AsyncTileLoader(const Panel<T>& panel, int thread)
      : thread_(thread),
        vectors_(!Tile::kTransposes &&
                 is_vectorizable<VectorMap::kWidth>(panel.origin, panel.stride,
                                                    Tile::kKMajor ? panel.k_extent : panel.outer)),
        through_l1_(kMayUseL1 && vectors_ && panel.cached),
        first_(Tile::offset(first_access())),
        iterator_(panel, first_access()) {}

  JC_DEVICE void start(float* stage) {
    if (through_l1_) {
      copy<VectorMap, true>(stage);
    } else if (vectors_) {
      copy<VectorMap>(stage);
    } else {
      copy<ScalarMap>(stage);
    }
    iterator_.advance();
  }

  JC_DEVICE void finish(float* /*stage*/) const {}

 private:
  JC_DEVICE PitchLinear first_access() const {
    return vectors_ ? VectorMap::first(thread_) : ScalarMap::first(thread_);
  }

  template <class Map, bool kThroughL1 = false>
  JC_DEVICE void copy(float* stage) const {
    static_assert(!Tile::kKMajorShared || Map::kDeltaStrided % kVectorWidth == 0);
    if (!Map::is_active(thread_)) return;
    iterator_.template for_each<Map>([&](int, PitchLinear delta, const T* source, bool valid) {
      cp_async<Map::kWidth * kWordsOf<T>, kThroughL1>(
          stage + first_ + Tile::offset(delta), reinterpret_cast<const float*>(source), valid);
    });
  }

  int thread_;
  bool vectors_;
  bool through_l1_;
  int first_;
  TileIterator<T, Tile, kGathers> iterator_;
};

// This transform widens an operand to the type of the arithmetic.
template <class Value>
struct Widen {
  template <class T>
  JC_DEVICE Value operator()(T value) const {
    if constexpr (kIsSame<Value, float>) {
      return to_float(value);
    } else {
      return value;
    }
  }
};

// Holds a tile in registers from `start` to `finish`, and applies Transform as it stores it.
template <class T, class Tile, int kThreads, bool kGathers = false,
          class Transform = Widen<typename Tile::Value>>
class RegisterTileLoader {
  static constexpr int kAcross = Tile::kContiguous / kVectorWidth;
  static_assert(kAcross <= kThreads);

 public:
  using VectorMap = StripMinedThreadMap<Tile::kContiguous, Tile::kStrided, kThreads, kVectorWidth,
                                        Arrangement::kInterleaved, kAcross>;
  // A thread's run is the vector it would have loaded, so unaligned tiles are stored in vectors
  // too.
  using ScalarMap = StripMinedThreadMap<Tile::kContiguous, Tile::kStrided, kThreads, 1,
                                        Arrangement::kThreadContiguous, kAcross>;
  using Line = Vector<T, kVectorWidth>;
  static constexpr bool kAsync = false;

  JC_DEVICE RegisterTileLoader(const Panel<T>& panel, int thread)
      : active_(VectorMap::is_active(thread)),
        vectors_(is_vectorizable(panel.origin, panel.stride,
                                 Tile::kKMajor ? panel.k_extent : panel.outer)),
        first_(Tile::offset(VectorMap::first(thread))),
        iterator_(panel, VectorMap::first(thread)) {}

  JC_DEVICE void start(float* /*stage*/) {
    if (!active_) return;
    if (vectors_) {
      iterator_.template for_each<VectorMap>([&](int i, PitchLinear, const T* source, bool valid) {
        lines_[i / kVectorWidth] = valid ? load_global<kVectorWidth>(source) : Line{};
      });
    } else {
      iterator_.template for_each<ScalarMap>([&](int i, PitchLinear, const T* source, bool valid) {
        lines_[i / kVectorWidth][i % kVectorWidth] = valid ? load_global<1>(source)[0] : T{};
      });
    }
    iterator_.advance();
  }

  JC_DEVICE void finish(float* stage) const {
    if (!active_) return;
    JC_UNROLL
    for (int s = 0; s < VectorMap::kIterationsStrided; ++s) {
      float* target = stage + first_ + Tile::offset(PitchLinear{0, s * VectorMap::kDeltaStrided});
      Vector<typename Tile::Value, kVectorWidth> values;
      JC_UNROLL
      for (int i = 0; i < kVectorWidth; ++i) {
        values[i] = Transform{}(lines_[s][i]);
        if constexpr (Tile::kTransposes)
          store_shared<1, typename Tile::Value>(target + Tile::offset(0, i), {{values[i]}});
      }
      if constexpr (!Tile::kTransposes) store_shared(target, values);
    }
  }

 private:
  bool active_;
  bool vectors_;
  int first_;
  TileIterator<T, Tile, kGathers> iterator_;
  Line lines_[VectorMap::kIterationsStrided] = {};
};

template <class T, class Tile, int kThreads, bool kAsync, bool kGathers = false>
using LoaderFor = Select<kAsync, AsyncTileLoader<Tile, kThreads, kGathers>,
                         RegisterTileLoader<T, Tile, kThreads, kGathers>>;

// This loader takes kParts operands side by side.
template <class T, class Tile, int kThreads, bool kAsync, int kParts, bool kGathers = false>
using WeightLoaderFor = Select<
    kParts == 1, LoaderFor<T, Tile, kThreads, kAsync, kGathers>,
    PairLoader<LoaderFor<T, HalfTile<Tile>, kThreads, kAsync>, Tile::offset(Tile::kOuter / 2, 0)>>;

}  // namespace jc
