// wgmma: four warps multiply 64 rows of A with columns of B, 32 bytes deep, from shared memory.
#pragma once

#include "jax_cutlass/arch/types.h"

// An instruction names each of its accumulators, so these spell them out in runs of 32.
#define JC_RUN_0                                                           \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JC_RUN_1                                                                     \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define JC_RUN_2                                                                     \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define JC_RUN_3                                                                                 \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define JC_BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define JC_BIND_16(i) JC_BIND_4(i), JC_BIND_4(i + 4), JC_BIND_4(i + 8), JC_BIND_4(i + 12)
#define JC_BIND_RUN(run) JC_BIND_16(32 * run), JC_BIND_16(32 * run + 16)

#define JC_WGMMA_OF(depth_and_types, transposes, columns, runs, da, db, keep, ...)                 \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #keep                                      \
               ", 0;"                                                                              \
               "  wgmma.mma_async.sync.aligned.m64n" #columns depth_and_types " {" runs "}, %" #da \
               ", %" #db ", keep, 1, 1" transposes "; }"                                           \
               : __VA_ARGS__                                                                       \
               : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), "n"(kTransposeA ? 1 : 0),      \
                 "n"(kTransposeB ? 1 : 0))
// `da` to `transpose_b` are the numbers of the operands that follow the accumulators.
#define JC_WGMMA(columns, runs, da, db, keep, transpose_a, transpose_b, ...)                       \
  if constexpr (kIsSame<T, float>) {                                                               \
    JC_WGMMA_OF("k8.f32.tf32.tf32", "", columns, runs, da, db, keep, __VA_ARGS__);                 \
  } else if constexpr (kIsSame<T, BFloat16>) {                                                     \
    JC_WGMMA_OF("k16.f32.bf16.bf16", ", %" #transpose_a ", %" #transpose_b, columns, runs, da, db, \
                keep, __VA_ARGS__);                                                                \
  } else {                                                                                         \
    JC_WGMMA_OF("k16.f32.f16.f16", ", %" #transpose_a ", %" #transpose_b, columns, runs, da, db,   \
                keep, __VA_ARGS__);                                                                \
  }
#define JC_WGMMA_FROM_REGISTERS(columns, runs, a0, a1, a2, a3, db, keep, ...)           \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #keep                           \
               ", 0;"                                                                   \
               "  wgmma.mma_async.sync.aligned.m64n" #columns "k8.f32.tf32.tf32 {" runs \
               "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #db ", keep, 1, 1; }"   \
               : __VA_ARGS__                                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),                    \
                 "r"(static_cast<int>(accumulate)))

namespace jc {

// Starts sums = a * b, plus the old sums if `accumulate`. `a` and `b` are matrix descriptors, and
// an operand is transposed if its lines run across K. In warp w, lane l holds in sums[4 j + i] the
// element at row 16 w + l / 4 + 8 (i / 2) and column 8 j + 2 (l % 4) + i % 2.
template <class T, bool kTransposeA, bool kTransposeB, int kCount>
JC_DEVICE void start_mma(float (&sums)[kCount], Uint64 a, Uint64 b, bool accumulate) {
  if constexpr (kCount == 32) {
    JC_WGMMA(64, JC_RUN_0, 32, 33, 34, 35, 36, JC_BIND_RUN(0))
  } else if constexpr (kCount == 64) {
    JC_WGMMA(128, JC_RUN_0 ", " JC_RUN_1, 64, 65, 66, 67, 68, JC_BIND_RUN(0), JC_BIND_RUN(1))
  } else if constexpr (kCount == 96) {
    JC_WGMMA(192, JC_RUN_0 ", " JC_RUN_1 ", " JC_RUN_2, 96, 97, 98, 99, 100, JC_BIND_RUN(0),
             JC_BIND_RUN(1), JC_BIND_RUN(2))
  } else {
    static_assert(kCount == 128);
    JC_WGMMA(256, JC_RUN_0 ", " JC_RUN_1 ", " JC_RUN_2 ", " JC_RUN_3, 128, 129, 130, 131, 132,
             JC_BIND_RUN(0), JC_BIND_RUN(1), JC_BIND_RUN(2), JC_BIND_RUN(3))
  }
}

// The same in tf32, with A from registers, which must not change until the instruction is done. In
// warp w, lane l holds in a[i] the element at row 16 w + l / 4 + 8 (i % 2) and depth
// l % 4 + 4 (i / 2).
template <int kCount>
JC_DEVICE void start_mma(float (&sums)[kCount], const Vector<unsigned, 4>& a, Uint64 b,
                         bool accumulate) {
  if constexpr (kCount == 32) {
    JC_WGMMA_FROM_REGISTERS(64, JC_RUN_0, 32, 33, 34, 35, 36, 37, JC_BIND_RUN(0));
  } else if constexpr (kCount == 64) {
    JC_WGMMA_FROM_REGISTERS(128, JC_RUN_0 ", " JC_RUN_1, 64, 65, 66, 67, 68, 69, JC_BIND_RUN(0),
                            JC_BIND_RUN(1));
  } else if constexpr (kCount == 96) {
    JC_WGMMA_FROM_REGISTERS(192, JC_RUN_0 ", " JC_RUN_1 ", " JC_RUN_2, 96, 97, 98, 99, 100, 101,
                            JC_BIND_RUN(0), JC_BIND_RUN(1), JC_BIND_RUN(2));
  } else {
    static_assert(kCount == 128);
    JC_WGMMA_FROM_REGISTERS(256, JC_RUN_0 ", " JC_RUN_1 ", " JC_RUN_2 ", " JC_RUN_3, 128, 129, 130,
                            131, 132, 133, JC_BIND_RUN(0), JC_BIND_RUN(1), JC_BIND_RUN(2),
                            JC_BIND_RUN(3));
  }
}

// Reads a word of a stage that the thread has waited for.
JC_DEVICE unsigned load_from_stage(SharedAddress address) {
  unsigned word = 0;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// Keeps the compiler from computing a word of A only after the group has opened.
JC_DEVICE void pin_word(unsigned& word) { asm volatile("" : "+r"(word)::"memory"); }

// Comes before a group of start_mma calls.
JC_DEVICE void open_mma_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

JC_DEVICE void commit_mma_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the kPending newest of this warp's groups are unfinished.
template <int kPending>
JC_DEVICE void wait_for_mma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums to before the wait that precedes this.
template <int kCount>
JC_DEVICE void pin_sums(float (&sums)[kCount]) {
  JC_UNROLL
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

}  // namespace jc
