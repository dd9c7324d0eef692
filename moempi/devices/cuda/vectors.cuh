// Wide accesses. The launch code picks the widest vector, of 1 to 16 bytes, that divides every
// address and row length, and passes its size at run time.
#pragma once
#include "common.cuh"

template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

template <int BYTES>
struct Width {
  static constexpr int bytes = BYTES;
};

template <int BYTES>
struct Raw {
  using Type = Vector<u32, BYTES / 4>;
};
template <>
struct Raw<2> {
  using Type = u16;
};
template <>
struct Raw<1> {
  using Type = u8;
};

// What is moved with one instruction.
template <int BYTES>
using Bytes = typename Raw<BYTES>::Type;

// Calls `body(Width<bytes>{})`, for `bytes` of at least NARROWEST. All threads take one branch.
template <int NARROWEST, int BYTES = 16, class Body>
__device__ __forceinline__ void with_width(i64 bytes, Body body) {
  if constexpr (BYTES == NARROWEST) body(Width<BYTES>{});
  else if (bytes == BYTES) body(Width<BYTES>{});
  else with_width<NARROWEST, BYTES / 2>(bytes, body);
}
