// The values of one format that fill a vector, held as whole words so that they load as one.
#pragma once
#include "floats.cuh"
#include "vectors.cuh"

template <class Format, int BYTES, bool PAIRED = sizeof(typename Format::Stored) == 2 && BYTES >= 4>
struct alignas(BYTES) Packed {
  using Wide = typename Format::Wide;
  static constexpr int size = BYTES / sizeof(typename Format::Stored);
  typename Format::Stored values[size];

  __device__ __forceinline__ Wide get(int i) const { return Format::widen(values[i]); }

  __device__ __forceinline__ void set(const Wide (&wide)[size]) {
#pragma unroll
    for (int i = 0; i < size; ++i) values[i] = Format::narrow(wide[i]);
  }
};

template <class Format, int BYTES>
struct alignas(BYTES) Packed<Format, BYTES, true> {
  static constexpr int size = BYTES / 2;
  u32 pairs[size / 2];

  __device__ __forceinline__ float get(int i) const {
    return Format::widen(u16(pairs[i / 2] >> i % 2 * 16));
  }

  __device__ __forceinline__ void set(const float (&wide)[size]) {
#pragma unroll
    for (int i = 0; i < size; i += 2) pairs[i / 2] = Format::narrow_pair(wide[i], wide[i + 1]);
  }
};
