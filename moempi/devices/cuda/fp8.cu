// Block-scaled FP8. A warp owns a stretch of two spans of one row. A span is four blocks of 128
// columns, whose UE8M0 scales share a word. Eight lanes own a block and take its vectors in turn, so
// each of their accesses is contiguous. Lanes share only a maximum, which has no order.
#include "packed.cuh"

constexpr int FP8_THREADS = 256;
constexpr int BLOCK = 128;
constexpr int BLOCK_LANES = 8;
constexpr int SPAN = BLOCK * WARP / BLOCK_LANES;
constexpr int STRETCH = 1024;

constexpr u32 MAGNITUDE = 0x7fffffff;
constexpr u32 INFINITE_BITS = 0x7f800000;
constexpr u32 NAN_BITS = 0x7fc00000;

// float8_e4m3fn. From sm_89 on, one instruction converts a pair, whose first code is its low byte.
struct Float8 {
  static constexpr u32 nan = 0x7f;
  static constexpr u32 rebias = (127 - 7) << 23;

  static __device__ __forceinline__ float widen(u32 code) {
    // In a float's last exponent bits and first fraction bits, a code is off by a power of two.
    const float shifted = __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20);
    return (code & 0x7f) == nan ? __uint_as_float(NAN_BITS) : shifted * 0x1p120f;
  }

  // To nearest-even, for magnitudes up to 464.
  static __device__ __forceinline__ u32 narrow(float value) {
    const u32 size = __float_as_uint(value) & MAGNITUDE;
    // The last place of 2^14 is the smallest float8, so the sum's low byte is a subnormal's code.
    const u32 tiny = __float_as_uint(__uint_as_float(size) + 0x1p14f) & 0xff;
    const u32 code = size < rebias + (1 << 23) ? tiny : round_off(size - rebias, 20);
    return code | (__float_as_uint(value) >> 24 & 0x80);
  }

  static __device__ __forceinline__ void widen_pair(u16 pair, float& low, float& high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    low = Float16::widen(u16(halves));
    high = Float16::widen(u16(halves >> 16));
#else
    low = widen(pair);
    high = widen(pair >> 8);
#endif
  }

  static __device__ __forceinline__ u16 narrow_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return u16(narrow(low) | narrow(high) << 8);
#endif
  }
};

// The bits of the greater magnitude, or of a NaN if either is one. `largest` has no sign.
__device__ __forceinline__ u32 greater_magnitude(u32 largest, float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(__uint_as_float(largest)), "f"(fabsf(value)));
  return __float_as_uint(result);
#else
  return max(largest, __float_as_uint(value) & MAGNITUDE);
#endif
}

// Divides by a block's scale in three instructions: a product with the reciprocal, corrected by its
// remainder. The quotient rounds to the same float8 as a true division's, as the exhaustive test
// in tests/ops/test_fp8.py shows, and with the signs placed as here a zero keeps its own.
struct Divisor {
  float scale, reciprocal;

  __device__ __forceinline__ Divisor(float scale) : scale(scale), reciprocal(__frcp_rn(scale)) {}

  __device__ __forceinline__ float divide(float x) const {
    const float estimate = x * reciprocal;
    const float excess = __fmaf_rn(scale, estimate, -x);
    return __fmaf_rn(excess, -reciprocal, estimate);
  }
};

// N codes in one integer, the first in the lowest byte.
template <int N>
struct Codes {
  using Type = Bytes<N>;
};
template <>
struct Codes<4> {
  using Type = u32;
};
template <>
struct Codes<8> {
  using Type = u64;
};

// One lane's part of a span, in vectors V of the wide rows.
template <class V>
struct Part {
  static constexpr int depth = BLOCK / BLOCK_LANES / V::size;
  using Code = typename Codes<V::size>::Type;

  int lane, quarter;  // The lane's place in the warp, and its block's in the span.
  int reach;          // Columns from the span's first to the end of the row or of the stretch.
  int offset;         // Columns from the span's first to the lane's.
  i64 first;          // The lane's first vector.
  i64 scale_index;    // The place of the block's float32 scale, or of the span's UE8M0 word.

  // In the first span of the stretch that begins at column `start`.
  __device__ __forceinline__ Part(i64 row, i64 start, i64 width, bool ue8m0)
      : lane(threadIdx.x % WARP),
        quarter(lane / BLOCK_LANES),
        reach(int(lesser<i64>(width - start, STRETCH))),
        offset(quarter * BLOCK + lane % BLOCK_LANES * V::size),
        first(u64(row * width + start + offset) / V::size),
        scale_index(ue8m0 ? row * (u64(width + SPAN - 1) / SPAN) + u64(start) / SPAN
                          : row * (u64(width + BLOCK - 1) / BLOCK) + u64(start) / BLOCK + quarter) {}

  // The same lane's part, so many spans on.
  __device__ __forceinline__ Part later(int spans, bool ue8m0) const {
    Part part = *this;
    part.reach -= spans * SPAN;
    part.first += spans * (SPAN / V::size);
    part.scale_index += ue8m0 ? spans : spans * (SPAN / BLOCK);
    return part;
  }

  __device__ __forceinline__ bool has(int n) const {
    return offset + n * BLOCK_LANES * V::size < reach;
  }
  __device__ __forceinline__ i64 vector(int n) const { return first + n * BLOCK_LANES; }
};

// Calls `finish(part, load(part))` for this warp's spans. The size of a vector divides the rows'
// width. With the widest vectors, all of a stretch's loads are in flight together; narrower ones
// would need too many registers for that.
template <class Format, class Load, class Finish>
__device__ __forceinline__ void for_each_span(i64 num_rows, i64 width, i64 vector_width, bool ue8m0,
                                              Load load, Finish finish) {
  with_width<sizeof(typename Format::Stored)>(vector_width, [&](auto bytes) {
    using V = Packed<Format, decltype(bytes)::bytes>;
    constexpr int AT_ONCE = sizeof(V) == 16 ? STRETCH / SPAN : 1;
    const u64 stretches = u64(width + STRETCH - 1) / STRETCH;
#pragma unroll 1
    for (u64 i = u64(first_item()) / WARP; i < num_rows * stretches; i += u64(item_stride()) / WARP) {
      const u64 row = i / stretches;
#pragma unroll 1
      for (Part<V> part(row, (i - row * stretches) * STRETCH, width, ue8m0); part.reach > 0;
           part = part.later(AT_ONCE, ue8m0)) {
        decltype(load(part)) loaded[AT_ONCE];
#pragma unroll
        for (int s = 0; s < AT_ONCE; ++s) loaded[s] = load(part.later(s, ue8m0));
#pragma unroll
        for (int s = 0; s < AT_ONCE; ++s) {
          if (s * SPAN < part.reach) finish(part.later(s, ue8m0), loaded[s]);
        }
        if constexpr (AT_ONCE * SPAN == STRETCH) break;
      }
    }
  });
}

// A lane's values in a span. Those past the end of the row are zero.
template <class V>
struct Values {
  V at[Part<V>::depth] = {};
};

template <class V>
__device__ __forceinline__ Values<V> load_values(Part<V> part, const void* __restrict__ x) {
  Values<V> values;
#pragma unroll
  for (int n = 0; n < Part<V>::depth; ++n) {
    if (part.has(n)) values.at[n] = static_cast<const V*>(x)[part.vector(n)];
  }
  return values;
}

template <class V>
__device__ __forceinline__ void quantize_part(Part<V> part, const V (&values)[Part<V>::depth],
                                              void* __restrict__ q, u32* __restrict__ scales,
                                              bool ue8m0) {
  using Code = typename Part<V>::Code;
  // As integers, magnitudes keep their order and NaN lies above infinity.
  u32 largest = __float_as_uint(1e-4f);
#pragma unroll
  for (int n = 0; n < Part<V>::depth; ++n) {
#pragma unroll
    for (int i = 0; i < V::size; ++i) largest = greater_magnitude(largest, float(values[n].get(i)));
  }
#pragma unroll
  for (int n = BLOCK_LANES / 2; n; n /= 2) {
    largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, n));
  }
  const bool finite = largest < INFINITE_BITS;
  u32 scale = __float_as_uint(__uint_as_float(largest) / 448);
  if (ue8m0) scale = (scale + 0x7fffff) & ~0x7fffffu;
  if (!finite) scale = NAN_BITS;

  // No quotient exceeds 448 by more than a float's last place, so none needs clamping.
  const Divisor divisor(__uint_as_float(scale));
#pragma unroll
  for (int n = 0; n < Part<V>::depth; ++n) {
    Code codes = 0;
#pragma unroll
    for (int i = 0; i < V::size; i += 2) {
      const float low = divisor.divide(float(values[n].get(i)));
      const float high = V::size > 1 ? divisor.divide(float(values[n].get(i + 1))) : 0;
      codes |= Code(Code(Float8::narrow_pair(low, high)) << 8 * i);
    }
    if (!finite) codes = Code(Float8::nan * 0x0101010101010101ull);
    if (part.has(n)) static_cast<Code*>(q)[part.vector(n)] = codes;
  }

  if (part.lane % BLOCK_LANES) return;
  u32* const word = scales + part.scale_index;
  if (ue8m0) reinterpret_cast<u8*>(word)[part.quarter] = part.has(0) ? scale >> 23 : 0;
  else if (part.has(0)) *word = scale;
}

// Left to itself, the compiler spills the wider formats' values to fit more blocks.
template <class Format>
__global__ void __launch_bounds__(FP8_THREADS, 8 / sizeof(typename Format::Stored))
    quantize_fp8(const void* __restrict__ x, void* __restrict__ q, u32* __restrict__ scales,
                 i64 ue8m0, i64 num_rows, i64 width, i64 vector_width) {
  for_each_span<Format>(
      num_rows, width, vector_width, ue8m0, [&](auto part) { return load_values(part, x); },
      [&](auto part, const auto& values) { quantize_part(part, values.at, q, scales, ue8m0); });
}

// A lane's codes in a span, and the word that holds their scale.
template <class V>
struct Quantized {
  typename Part<V>::Code codes[Part<V>::depth] = {};
  u32 scale = 0;
};

template <class V>
__device__ __forceinline__ Quantized<V> load_quantized(Part<V> part, const void* __restrict__ q,
                                                       const u32* __restrict__ scales) {
  using Code = typename Part<V>::Code;
  Quantized<V> given;
#pragma unroll
  for (int n = 0; n < Part<V>::depth; ++n) {
    if (part.has(n)) given.codes[n] = static_cast<const Code*>(q)[part.vector(n)];
  }
  if (part.has(0)) given.scale = scales[part.scale_index];
  return given;
}

template <class Wide, class V>
__device__ __forceinline__ void dequantize_part(Part<V> part, const Quantized<V>& given,
                                                void* __restrict__ x, bool ue8m0) {
  u32 scale = given.scale;
  if (ue8m0) {
    // Byte 0 is 2^-127, which is subnormal.
    const u32 exponent = scale >> 8 * part.quarter & 0xff;
    scale = exponent == 0xff ? NAN_BITS : max(exponent << 23, 1u << 22);
  }
#pragma unroll
  for (int n = 0; n < Part<V>::depth; ++n) {
    Wide products[V::size];
#pragma unroll
    for (int i = 0; i < V::size; i += 2) {
      float low, high;
      Float8::widen_pair(u16(given.codes[n] >> 8 * i), low, high);
      products[i] = Wide(low) * Wide(__uint_as_float(scale));
      if constexpr (V::size > 1) products[i + 1] = Wide(high) * Wide(__uint_as_float(scale));
    }
    V rounded;
    rounded.set(products);
    if (part.has(n)) static_cast<V*>(x)[part.vector(n)] = rounded;
  }
}

template <class Format>
__global__ void __launch_bounds__(FP8_THREADS)
    dequantize_fp8(void* __restrict__ x, const void* __restrict__ q, const u32* __restrict__ scales,
                   i64 ue8m0, i64 num_rows, i64 width, i64 vector_width) {
  using Wide = typename Format::Wide;
  for_each_span<Format>(
      num_rows, width, vector_width, ue8m0,
      [&](auto part) { return load_quantized(part, q, scales); },
      [&](auto part, const auto& given) { dequantize_part<Wide>(part, given, x, ue8m0); });
}
