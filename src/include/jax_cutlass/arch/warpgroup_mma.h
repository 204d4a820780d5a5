// With wgmma, the four warps of a warpgroup multiply 64 rows of A by columns of B, over 32 bytes of
// K.
#pragma once

#include "jax_cutlass/arch/stage.h"
#include "jax_cutlass/arch/types.h"

// An instruction names each of its accumulators, so these spell them out.
#define JC_ACCUM_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define JC_ACCUM_16 JC_ACCUM_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define JC_ACCUM_32 \
  JC_ACCUM_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JC_ACCUM_64                                                                    \
  JC_ACCUM_32                                                                          \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define JC_ACCUM_96                                                                    \
  JC_ACCUM_64                                                                          \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define JC_ACCUM_128                                                                               \
  JC_ACCUM_96                                                                                      \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define JC_FLOAT_ACCUM(i) "+f"(accum[i])
#define JC_INTEGER_ACCUM(i) "+r"(reinterpret_cast<int&>(accum[i]))
#define JC_BIND_8(as, i) \
  as(i), as(i + 1), as(i + 2), as(i + 3), as(i + 4), as(i + 5), as(i + 6), as(i + 7)
#define JC_BIND_16(as, i) JC_BIND_8(as, i), JC_BIND_8(as, i + 8)
#define JC_BIND_32(as, i) JC_BIND_16(as, i), JC_BIND_16(as, i + 16)
#define JC_BIND_64(as, i) JC_BIND_32(as, i), JC_BIND_32(as, i + 32)
#define JC_BIND_96(as, i) JC_BIND_64(as, i), JC_BIND_32(as, i + 64)
#define JC_BIND_128(as, i) JC_BIND_64(as, i), JC_BIND_64(as, i + 64)

// Calls `emit` with the tile's N, the number of a thread's accumulators, and the numbers of the
// next six asm operands.
#define JC_FOR_COUNT(emit, ...)                                \
  if constexpr (kCount == 8) {                                 \
    emit(16, 8, 8, 9, 10, 11, 12, 13, __VA_ARGS__);            \
  } else if constexpr (kCount == 16) {                         \
    emit(32, 16, 16, 17, 18, 19, 20, 21, __VA_ARGS__);         \
  } else if constexpr (kCount == 32) {                         \
    emit(64, 32, 32, 33, 34, 35, 36, 37, __VA_ARGS__);         \
  } else if constexpr (kCount == 64) {                         \
    emit(128, 64, 64, 65, 66, 67, 68, 69, __VA_ARGS__);        \
  } else if constexpr (kCount == 96) {                         \
    emit(192, 96, 96, 97, 98, 99, 100, 101, __VA_ARGS__);      \
  } else {                                                     \
    static_assert(kCount == 128);                              \
    emit(256, 128, 128, 129, 130, 131, 132, 133, __VA_ARGS__); \
  }
#define JC_WGMMA(columns, count, keep, form, operands)                                        \
  "{ .reg .pred keep; setp.ne.b32 keep, %" #keep                                              \
  ", 0; wgmma.mma_async.sync.aligned.m64n" #columns form " {" JC_ACCUM_##count "}, " operands \
                                                                               "; }"
// These spell the instruction's last operands, which depend on its type.
#define JC_NO_OPTIONS(transpose_a, transpose_b) ""
#define JC_SIGNS(transpose_a, transpose_b) ", 1, 1"
#define JC_TRANSPOSES(transpose_a, transpose_b) ", 1, 1, %" #transpose_a ", %" #transpose_b
#define JC_FROM_SHARED(columns, count, da, db, keep, ta, tb, unused, form, options, as)         \
  asm volatile(JC_WGMMA(columns, count, keep, form, "%" #da ", %" #db ", keep" options(ta, tb)) \
               : JC_BIND_##count(as, 0)                                                         \
               : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), "n"(kTransposeA ? 1 : 0),   \
                 "n"(kTransposeB ? 1 : 0))
#define JC_FROM_REGISTERS(columns, count, a0, a1, a2, a3, db, keep, form, options)          \
  asm volatile(JC_WGMMA(columns, count, keep, form,                                         \
                        "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #db ", keep" options) \
               : JC_BIND_##count(JC_FLOAT_ACCUM, 0)                                         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),                        \
                 "r"(static_cast<int>(accumulate)))

namespace jc {

// Starts accum = a * b, plus the old accum if `accumulate`. `a` and `b` are matrix descriptors, and
// an operand is transposed if it is MN-major. In warp w, lane l holds in accum[4 j + i] the element
// at row 16 w + l / 4 + 8 (i / 2) and column 8 j + 2 (l % 4) + i % 2. Integer accumulators hold the
// bits of an int.
template <class T, bool kTransposeA, bool kTransposeB, int kCount>
JC_DEVICE void wgmma_async(float (&accum)[kCount], Uint64 a, Uint64 b, bool accumulate) {
  if constexpr (kIsSame<T, float>) {
    JC_FOR_COUNT(JC_FROM_SHARED, "k8.f32.tf32.tf32", JC_SIGNS, JC_FLOAT_ACCUM)
  } else if constexpr (kIsSame<T, BFloat16>) {
    JC_FOR_COUNT(JC_FROM_SHARED, "k16.f32.bf16.bf16", JC_TRANSPOSES, JC_FLOAT_ACCUM)
  } else if constexpr (kIsSame<T, Float16>) {
    JC_FOR_COUNT(JC_FROM_SHARED, "k16.f32.f16.f16", JC_TRANSPOSES, JC_FLOAT_ACCUM)
  } else if constexpr (kIsSame<T, Float8<4>>) {
    JC_FOR_COUNT(JC_FROM_SHARED, "k32.f32.e4m3.e4m3", JC_SIGNS, JC_FLOAT_ACCUM)
  } else if constexpr (kIsSame<T, Float8<5>>) {
    JC_FOR_COUNT(JC_FROM_SHARED, "k32.f32.e5m2.e5m2", JC_SIGNS, JC_FLOAT_ACCUM)
  } else {
    JC_FOR_COUNT(JC_FROM_SHARED, "k32.s32.s8.s8", JC_NO_OPTIONS, JC_INTEGER_ACCUM)
  }
}

// This form takes a K-major B, and A from registers, which must not change until the instruction is
// done. In warp w, lane l holds in a[i] word l % 4 + 4 (i / 2) of row 16 w + l / 4 + 8 (i % 2).
template <class T, int kCount>
JC_DEVICE void wgmma_async(float (&accum)[kCount], const Vector<unsigned, 4>& a, Uint64 b,
                           bool accumulate) {
  if constexpr (kIsSame<T, float>) {
    JC_FOR_COUNT(JC_FROM_REGISTERS, "k8.f32.tf32.tf32", ", 1, 1")
  } else if constexpr (kIsSame<T, BFloat16>) {
    JC_FOR_COUNT(JC_FROM_REGISTERS, "k16.f32.bf16.bf16", ", 1, 1, 0")
  } else {
    JC_FOR_COUNT(JC_FROM_REGISTERS, "k16.f32.f16.f16", ", 1, 1, 0")
  }
}

// Keeps the compiler from computing a register of A only after wgmma_fence.
JC_DEVICE void fence_operand(unsigned& word) { asm volatile("" : "+r"(word)::"memory"); }

// A warp calls this before each group of wgmma_async calls.
JC_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

JC_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the kPending newest of this warp's groups are unfinished.
template <int kPending>
JC_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the accumulators above the preceding wgmma_wait.
template <int kCount>
JC_DEVICE void fence_operands(float (&accum)[kCount]) {
  JC_UNROLL
  for (float& value : accum) asm volatile("" : "+f"(value)::"memory");
}

}  // namespace jc
