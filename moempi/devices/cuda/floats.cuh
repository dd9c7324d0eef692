// The summable formats. `Stored` lies in memory and `Wide` is computed in. Widening is exact, and
// narrowing rounds to nearest-even; both keep subnormals.
#pragma once
#include "common.cuh"

template <class T>
struct Native {
  using Stored = T;
  using Wide = T;
  static __device__ __forceinline__ T widen(T value) { return value; }
  static __device__ __forceinline__ T narrow(T value) { return value; }
};

using Float32 = Native<float>;
using Float64 = Native<double>;

// `bits >> shift`, rounded to nearest-even.
__device__ __forceinline__ u32 round_off(u32 bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

struct BFloat16 {
  using Stored = u16;
  using Wide = float;

  static __device__ __forceinline__ float widen(u16 bits) {
    return __uint_as_float(u32(bits) << 16);
  }

  static __device__ __forceinline__ u16 narrow(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    return value != value ? u16(0x7fff) : u16(round_off(__float_as_uint(value), 16));
#endif
  }

  static __device__ __forceinline__ u32 narrow_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrow(low) | u32(narrow(high)) << 16;
#endif
  }
};

struct Float16 {
  using Stored = u16;
  using Wide = float;

  static __device__ __forceinline__ float widen(u16 bits) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const u32 sign = u32(bits & 0x8000) << 16, size = bits & 0x7fff;
    if (size >= 0x7c00) return __uint_as_float(sign | 0x7f800000 | size << 13);
    if (size >= 0x0400) return __uint_as_float(sign | ((size << 13) + (112u << 23)));
    return __uint_as_float(sign | __float_as_uint(float(size) * 0x1p-24f));
#endif
  }

  static __device__ __forceinline__ u16 narrow(float value) {
#ifdef __CUDA_ARCH__
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const u32 sign = __float_as_uint(value) >> 16 & 0x8000;
    const u32 size = __float_as_uint(value) & 0x7fffffff;
    const int exponent = size >> 23;
    if (size > 0x7f800000) return 0x7fff;
    if (exponent > 112) return u16(sign | lesser(round_off(size - (112u << 23), 13), 0x7c00u));
    if (exponent < 102) return u16(sign);
    return u16(sign | round_off((size & 0x7fffff) | 0x800000, 126 - exponent));
#endif
  }

  static __device__ __forceinline__ u32 narrow_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrow(low) | u32(narrow(high)) << 16;
#endif
  }
};
