// This loader fills an XorTile with cp.async, in pieces that the mainloop spreads between its
// steps. Whatever lies outside the operand becomes zero.
#pragma once

#include "jax_cutlass/arch/memory.h"
#include "jax_cutlass/tile/row_index.h"
#include "jax_cutlass/tile/schedule.h"
#include "jax_cutlass/tile/xor_tile.h"

namespace jc {

// It describes a batch of matrices whose lines are whole vectors, and less than 4 GiB apart.
template <class T>
struct VectorOperand {
  static constexpr int kRun = 128;

  TensorRef<const T> matrices;
  // A line of bytes comes in runs of kRun, which are so far apart. Only packed weights have gaps.
  Offset run_stride;
};

// Copies one vector from an address that cp.async cannot take. It is slow, and needs few registers.
template <class T>
JC_DEVICE void copy_unaligned(float* target, const T* source, bool valid) {
  constexpr int kPerWord = 4 / sizeof(T);
  JC_UNROLL_BY(1)
  for (int word = 0; word < kVectorWidth; ++word) {
    Vector<T, kPerWord> values{};
    JC_UNROLL
    for (int i = 0; i < kPerWord; ++i) {
      if (valid) values[i] = load_global<1>(source + word * kPerWord + i)[0];
    }
    store_shared(target + word, reinterpreted<Vector<float, 1>>(values));
  }
}

// A piece has no branch, so the compiler interleaves its copies with the warp's other instructions.
// With kGathers, the lines come from a table through a row index. A thread holds their entries, and
// if they run along K, it loads those of the next stage as soon as it has used them.
template <class Tile, int kThreads, int kPieces, bool kGathers>
class VectorTileLoader {
  using T = typename Tile::Value;
  static constexpr bool kKMajor = Tile::kKMajor;
  static constexpr int kRun = VectorOperand<T>::kRun;
  // A line gets the fewest threads that still coalesce, so that a thread has few addresses.
  using Map = StripMinedThreadMap<Tile::kContiguous, Tile::kStrided, kThreads, 16 / sizeof(T),
                                  Arrangement::kInterleaved, max_of(8, kThreads / Tile::kStrided)>;
  static_assert(Map::is_active(kThreads - 1));
  static constexpr int kAcross = Map::kIterationsContiguous;
  static constexpr int kAccesses = kAcross * Map::kIterationsStrided;

 public:
  static constexpr bool kAsync = true;

  // The tile starts at row or column `outer` of the operand's `outer_end`.
  JC_DEVICE VectorTileLoader(const VectorOperand<T>& operand, const RowIndex& index,
                             const Work& work, int outer, int outer_end, int thread)
      : run_stride_(operand.run_stride),
        line_bytes_(static_cast<unsigned>(operand.matrices.stride * sizeof(T))),
        first_(Tile::offset(Map::first(thread))),
        k_(work.k) {
    const PitchLinear own = Map::first(thread);
    const int line = (kKMajor ? outer : work.k) + own.strided;
    const Offset along = sizeof(T) == 1 ? work.k / kRun * run_stride_ + work.k % kRun : work.k;
    const T* matrix = operand.matrices.matrix(work.operands);
    is_aligned_ = jc::is_aligned(operand.matrices.data);
    pointer_ =
        lines_after(matrix + (kKMajor ? along : outer) + own.contiguous, kGathers ? 0 : line);
    left_ = {(kKMajor ? work.k_extent : outer_end - outer) - own.contiguous,
             (kKMajor ? outer_end - outer : work.k_extent) - own.strided};
    if constexpr (kGathers) {
      index_ = {index.entries + line, index.table_rows};
      JC_UNROLL
      for (int s = 0; s < Map::kIterationsStrided; ++s) entries_[s] = entry(s * Map::kDeltaStrided);
    }
  }

  JC_DEVICE void start(float* stage, int piece, bool wanted) {
    JC_UNROLL
    for (int i = 0; i < kAccesses; ++i) {
      if (i * kPieces / kAccesses != piece) continue;
      const PitchLinear delta = delta_of(i);
      const int line = kGathers ? entries_[i / kAcross] : delta.strided;
      cp_async_if(Tile::moved(stage, first_, delta), lines_after(pointer_, line) + delta.contiguous,
                  wanted, is_valid(delta, line));
      if (kGathers && !kKMajor && i % kAcross == kAcross - 1)
        entries_[i / kAcross] = entry(Tile::kTileK + delta.strided);
    }
    if (piece == kPieces - 1) advance();
  }

  JC_DEVICE void finish(float* /*stage*/) const {}

  JC_DEVICE bool is_aligned() const { return is_aligned_; }

  JC_DEVICE void load_unaligned(float* stage) const {
    JC_UNROLL_BY(1)
    for (int i = 0; i < kAccesses; ++i) {
      const PitchLinear delta = delta_of(i);
      const int line = kGathers ? entry(delta.strided) : delta.strided;
      copy_unaligned(Tile::moved(stage, first_, delta),
                     lines_after(pointer_, line) + delta.contiguous, is_valid(delta, line));
    }
  }

 private:
  static JC_CONSTEXPR PitchLinear delta_of(int access) {
    return {access % kAcross * Map::kDeltaContiguous, access / kAcross * Map::kDeltaStrided};
  }

  JC_DEVICE const T* lines_after(const T* pointer, unsigned lines) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(pointer) +
                                      Address{lines} * line_bytes_);
  }

  JC_DEVICE int entry(int line) const {
    return line < left_.strided ? index_.load(line) : RowIndex::kNoRow;
  }

  JC_DEVICE bool is_valid(PitchLinear delta, int line) const {
    return delta.contiguous < left_.contiguous &&
           (kGathers ? index_.has(line) : line < left_.strided);
  }

  JC_DEVICE void advance() {
    (kKMajor ? left_.contiguous : left_.strided) -= Tile::kTileK;
    if constexpr (kKMajor) {
      pointer_ += Tile::kTileK;
      k_ += Tile::kTileK;
      if (sizeof(T) == 1 && k_ % kRun == 0) pointer_ += run_stride_ - kRun;
    } else if constexpr (kGathers) {
      index_.entries += Tile::kTileK;
    } else {
      pointer_ = lines_after(pointer_, Tile::kTileK);
    }
  }

  Offset run_stride_;
  unsigned line_bytes_;
  int first_;
  unsigned k_;
  bool is_aligned_;
  const T* pointer_;
  PitchLinear left_;
  RowIndex index_{};
  int entries_[Map::kIterationsStrided] = {};
};

}  // namespace jc
