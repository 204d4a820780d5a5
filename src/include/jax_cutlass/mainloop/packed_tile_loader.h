// The loader for a PackedTile. Whatever lies outside the panel becomes zero.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/packed_tile.h"
#include "jax_cutlass/tile/tile_iterator.h"

namespace jc {

// Copies eight values at a time or two, as the panel's alignment allows. cp.async cannot take
// single values, so `start` itself waits for those.
template <class T, class Tile, int kThreads>
class PackedTileLoader {
  static constexpr int kVector = 2 * kVectorWidth;
  static constexpr int kLine = 32;  // The values that L2 fetches together.
  static constexpr int kPrefetchDepth = 256;

  template <int kWidth, int kRun>
  using MapOf = StripMinedThreadMap<Tile::kContiguous, Tile::kStrided, kThreads, kWidth,
                                    Arrangement::kThreadContiguous, Tile::kContiguous / kRun>;
  using VectorMap = MapOf<kVector, kVector>;
  using WordMap = MapOf<2, 2>;
  using ScalarMap = MapOf<1, 2>;  // A thread's run is the word that it would have copied.
  static_assert(WordMap::is_active(kThreads - 1) && WordMap::kIterationsContiguous == 1);

 public:
  static constexpr bool kAsync = true;

  JC_DEVICE PackedTileLoader(const Panel<T>& panel, int thread)
      : thread_(thread),
        odd_bits_(static_cast<unsigned>(reinterpret_cast<Address>(panel.origin) / sizeof(T) |
                                        panel.stride |
                                        (Tile::kKContiguous ? panel.depth : panel.outer))),
        hot_(panel.hot),
        first_(Tile::offset(first_access())),
        iterator_(panel, first_access()) {
    if (odd_bits_ % 2 != 0 && !hot_) prefetch(panel);
  }

  JC_DEVICE void start(float* stage) {
    if (odd_bits_ % 2 != 0) {
      gather(stage + first_);
    } else if (odd_bits_ % kVector != 0) {
      copy<WordMap, true>(stage + first_);
    } else if (hot_) {
      copy<VectorMap, true>(stage + first_);
    } else {
      copy<VectorMap, false>(stage + first_);
    }
    iterator_.advance();
  }

  JC_DEVICE void finish(float* /*stage*/) const {}

 private:
  JC_DEVICE PitchLinear first_access() const {
    return odd_bits_ % kVector == 0 ? VectorMap::first(thread_) : WordMap::first(thread_);
  }

  // So that `gather` waits only for L2.
  JC_DEVICE void prefetch(const Panel<T>& panel) const {
    const int depth = min_of(panel.depth, kPrefetchDepth);
    const int outer = min_of(panel.outer, Tile::kOuter);
    const int length = Tile::kKContiguous ? depth : outer;
    JC_UNROLL_BY(1)
    for (int line = thread_; line < (Tile::kKContiguous ? outer : depth); line += kThreads) {
      JC_UNROLL_BY(1)
      for (int i = 0; i < length + kLine; i += kLine) {
        prefetch_line(panel.origin + line * panel.stride + min_of(i, length - 1));
      }
    }
  }

  template <class Map, bool kThroughL1>
  JC_DEVICE void copy(float* target) const {
    if (!Map::is_active(thread_)) return;
    iterator_.template for_each<Map>([&](int, PitchLinear delta, const T* source, bool valid) {
      copy_async<Map::kWidth / 2, kThroughL1>(target + Tile::offset(delta),
                                              reinterpret_cast<const float*>(source), valid);
    });
  }

  JC_DEVICE void gather(float* target) const {
    unsigned halves[ScalarMap::kElements];
    iterator_.template for_each<ScalarMap>([&](int i, PitchLinear, const T* source, bool valid) {
      halves[i] = valid ? load_global<1>(source)[0].bits : 0;
    });
    JC_UNROLL
    for (int s = 0; s < ScalarMap::kIterationsStrided; ++s) {
      store_shared<1>(target + s * ScalarMap::kDeltaStrided * Tile::kPitch,
                      {{reinterpreted<float>(halves[2 * s] + (halves[2 * s + 1] << 16))}});
    }
  }

  int thread_;
  unsigned odd_bits_;
  bool hot_;
  int first_;
  PredicatedTileIterator<T, Tile::kKContiguous, Tile::kDepth> iterator_;
};

}  // namespace jc
