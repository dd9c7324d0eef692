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

  __device__ __forceinline__ bool has(int n) const { return n * int(blockDim.x) < reach; }

  template <class V, int DEPTH>
  __device__ __forceinline__ void load(V (&values)[DEPTH], const void* rows, i64 row) const {
    const V* source = static_cast<const V*>(rows) + row * row_length + first;
#pragma unroll
    for (int n = 0; n < DEPTH; ++n) {
      if (has(n)) values[n] = source[n * blockDim.x];
    }
  }

  template <class V, int DEPTH>
  __device__ __forceinline__ void store(const V (&values)[DEPTH], void* rows, i64 row) const {
    V* out = static_cast<V*>(rows) + row * row_length + first;
#pragma unroll
    for (int n = 0; n < DEPTH; ++n) {
      if (has(n)) out[n * blockDim.x] = values[n];
    }
  }
};

// The next entry of a token's map that lies in [0, num_rows), or -1. It advances `column`.
__device__ __forceinline__ int next_row(const int* __restrict__ map, int& column, int topk,
                                        i64 num_rows) {
  while (column < topk) {
    const int row = map[column++];
    if (within(row, num_rows)) return row;
  }
  return -1;
}
