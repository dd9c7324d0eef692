// How the row kernels share out work. A team is the blockDim.x threads, at most a warp, that have
// one threadIdx.y. It owns a piece of a row: `span` consecutive vectors, dealt to its threads in
// turn. So a wide row is spread over many blocks, and a block takes many narrow rows.
#pragma once
#include "vectors.cuh"

constexpr int ROW_THREADS = 128;

__device__ __forceinline__ i64 first_team() { return i64(blockIdx.x) * blockDim.y + threadIdx.y; }
__device__ __forceinline__ i64 team_stride() { return i64(gridDim.x) * blockDim.y; }

// One thread's vectors in a piece, in any row of the same length.
struct Share {
  i64 row_length, first;
  int reach;

  __device__ __forceinline__ Share(i64 row_length, i64 span, i64 piece)
      : row_length(row_length),
        first(piece * span + threadIdx.x),
        reach(int(lesser(span, row_length - piece * span)) - int(threadIdx.x)) {}

  // A team of less than a warp has rows so short that a thread gets one vector at most.
  __device__ __forceinline__ bool has(int n) const { return n * WARP < reach; }

  // A negative row loads nothing.
  template <class V, int DEPTH>
  __device__ __forceinline__ void load(V (&values)[DEPTH], const void* rows, int row) const {
    const i64 offset = first + u32(row) * u64(row_length);
#pragma unroll
    for (int n = 0; n < DEPTH; ++n) {
      if (row >= 0 && has(n)) values[n] = (static_cast<const V*>(rows) + offset)[n * WARP];
    }
  }

  template <class V, int DEPTH>
  __device__ __forceinline__ void store(const V (&values)[DEPTH], void* rows, int row) const {
    const i64 offset = first + u32(row) * u64(row_length);
#pragma unroll
    for (int n = 0; n < DEPTH; ++n) {
      if (has(n)) (static_cast<V*>(rows) + offset)[n * WARP] = values[n];
    }
  }
};

// One token's row numbers.
struct RowMap {
  const int* __restrict__ columns;
  int topk;
  u32 num_rows;

  // Reads N columns at once, as -1 where there is no row, and says whether there was any.
  template <int N>
  __device__ __forceinline__ bool read(int (&rows)[N], int first) const {
    bool any = false;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const int row = first + n < topk ? columns[first + n] : -1;
      rows[n] = u32(row) < num_rows ? row : -1;
      any |= rows[n] >= 0;
    }
    return any;
  }
};
