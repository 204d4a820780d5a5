// The predicated tile iterator walks an operand's tiles in global memory.
#pragma once

#include "jax_cutlass/tile/row_index.h"
#include "jax_cutlass/tile/thread_map.h"

namespace jc {

// A panel is what a block reads of one operand: `outer` rows of A or columns of B, by `k_extent`
// values of K, from `origin` on. It may be smaller or larger than a tile.
template <class T>
struct Panel {
  const T* origin;
  Offset stride;
  int outer;
  int k_extent;
  // It is set if the operand is small and many blocks read it, so that L1 should keep it.
  bool cached;
  // If the lines are gathered, this has their entries, and `origin` lies in the table's first row.
  RowIndex lines;
};

// Walks one thread along K through a panel. Accesses that fall outside it are reported as not
// valid, so the iterator may run past the panel's end.
template <class T, bool kKMajor, int kExtentK>
class PredicatedTileIterator {
 public:
  // `first` is the thread's first access under the map that `for_each` will be given.
  JC_DEVICE PredicatedTileIterator(const Panel<T>& panel, PitchLinear first)
      : pointer_(panel.origin + first.strided * panel.stride + first.contiguous),
        stride_(panel.stride),
        left_{(kKMajor ? panel.k_extent : panel.outer) - first.contiguous,
              (kKMajor ? panel.outer : panel.k_extent) - first.strided} {}

  // Calls visit(index, delta, pointer, valid) for each of the thread's accesses to this tile.
  // `index` counts the elements before it, and `delta` is its distance from the first.
  template <class Map, class Visit>
  JC_DEVICE void for_each(Visit visit) const {
    const T* line = pointer_;
    JC_UNROLL
    for (int s = 0; s < Map::kIterationsStrided; ++s) {
      JC_UNROLL
      for (int c = 0; c < Map::kIterationsContiguous; ++c) {
        const PitchLinear delta{c * Map::kDeltaContiguous, s * Map::kDeltaStrided};
        const bool valid = delta.contiguous < left_.contiguous && delta.strided < left_.strided;
        visit((s * Map::kIterationsContiguous + c) * Map::kWidth, delta, line + delta.contiguous,
              valid);
      }
      line += Map::kDeltaStrided * stride_;
    }
  }

  JC_DEVICE void advance() {
    pointer_ += kKMajor ? kExtentK : kExtentK * stride_;
    (kKMajor ? left_.contiguous : left_.strided) -= kExtentK;
  }

 private:
  const T* pointer_;
  Offset stride_;
  PitchLinear left_;
};

// Does the same for a panel whose lines are gathered.
template <class T, bool kKMajor, int kExtentK>
class GatheringTileIterator {
 public:
  JC_DEVICE GatheringTileIterator(const Panel<T>& panel, PitchLinear first)
      : pointer_(panel.origin + first.contiguous),
        stride_(panel.stride),
        lines_{panel.lines.entries + first.strided, panel.lines.table_rows},
        left_{(kKMajor ? panel.k_extent : panel.outer) - first.contiguous,
              (kKMajor ? panel.outer : panel.k_extent) - first.strided} {}

  template <class Map, class Visit>
  JC_DEVICE void for_each(Visit visit) const {
    JC_UNROLL
    for (int s = 0; s < Map::kIterationsStrided; ++s) {
      const int line = s * Map::kDeltaStrided;
      const int entry = line < left_.strided ? lines_.load(line) : RowIndex::kNoRow;
      JC_UNROLL
      for (int c = 0; c < Map::kIterationsContiguous; ++c) {
        const PitchLinear delta{c * Map::kDeltaContiguous, line};
        visit((s * Map::kIterationsContiguous + c) * Map::kWidth, delta,
              pointer_ + entry * stride_ + delta.contiguous,
              delta.contiguous < left_.contiguous && lines_.has(entry));
      }
    }
  }

  JC_DEVICE void advance() {
    pointer_ += kKMajor ? kExtentK : 0;
    lines_.entries += kKMajor ? 0 : kExtentK;
    (kKMajor ? left_.contiguous : left_.strided) -= kExtentK;
  }

 private:
  const T* pointer_;
  Offset stride_;
  RowIndex lines_;
  PitchLinear left_;
};

template <class T, class Tile, bool kGathers>
using TileIterator = Select<kGathers, GatheringTileIterator<T, Tile::kKMajor, Tile::kTileK>,
                            PredicatedTileIterator<T, Tile::kKMajor, Tile::kTileK>>;

}  // namespace jc
