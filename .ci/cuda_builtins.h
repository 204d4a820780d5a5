// What nvcc declares by itself, so that clang-tidy can read arch/ without a CUDA toolkit.
#pragma once
#pragma clang system_header

#define __CUDACC__
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __grid_constant__ __attribute__((grid_constant))
#define __forceinline__ inline
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))

#include <__clang_cuda_builtin_vars.h>

#include <math.h>
#include <string.h>

extern "C" __device__ int printf(const char*, ...);
__device__ bool __isGlobal(const void*) __attribute__((const));
__device__ unsigned long __cvta_generic_to_shared(const void*);
__device__ void* __cvta_shared_to_generic(unsigned long);
__device__ float __fmaf_rn(float, float, float);
__device__ double __fma_rn(double, double, double);
__device__ void* memcpy(void*, const void*, size_t);
__device__ int __any_sync(unsigned, int);
__device__ unsigned atomicAdd(unsigned*, unsigned);
__device__ unsigned __match_any_sync(unsigned, int);
__device__ int __popc(unsigned);
__device__ unsigned __reduce_max_sync(unsigned, unsigned);
__device__ int __shfl_sync(unsigned, int, int);
__device__ unsigned __shfl_sync(unsigned, unsigned, int, int);
__device__ void __syncwarp();
__device__ unsigned __umulhi(unsigned, unsigned);
__device__ float __uint_as_float(unsigned);
__device__ unsigned __float_as_uint(float);
__device__ float erfinvf(float);
__device__ double erfinv(double);
__device__ double exp(double);
__device__ float rsqrtf(float);
__device__ double rsqrt(double);
__device__ double fmax(double, double);
__device__ double fmin(double, double);
__device__ float fmaxf(float, float);
__device__ float fminf(float, float);
__device__ float copysignf(float, float);
