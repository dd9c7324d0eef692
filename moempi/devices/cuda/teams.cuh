// How the row kernels share out work. A team is the blockDim.x threads, at most a warp, that have
// one threadIdx.y. It owns a piece of a row: `span` consecutive vectors, dealt to its threads in
// turn. So a wide row is spread over many blocks, and a block takes many narrow rows.
#pragma once
#include "vectors.cuh"

constexpr int ROW_THREADS = 128;

__device__ __forceinline__ i64 first_team() { return i64(blockIdx.x) * blockDim.y + threadIdx.y; }
__device__ __forceinline__ i64 team_stride() { return i64(gridDim.x) * blockDim.y; }

// Bit j says whether `vote` holds in the team's thread j. The whole team must call it.
__device__ __forceinline__ u32 team_ballot(bool vote) {
  if (blockDim.x == WARP) return __ballot_sync(ALL_LANES, vote);
  const u32 first = threadIdx.y * blockDim.x % WARP, team = (1u << blockDim.x) - 1;
  return __ballot_sync(team << first, vote) >> first & team;
}

// Clears the lowest set bit, and returns its place.
__device__ __forceinline__ int take_lowest(u32& bits) {
  const int place = __ffs(bits) - 1;
  bits &= bits - 1;
  return place;
}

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

  template <class V, int DEPTH>
  __device__ __forceinline__ void load(V (&values)[DEPTH], const void* rows, u32 row) const {
    const u64 offset = first + row * u64(row_length);
#pragma unroll
    for (int n = 0; n < DEPTH; ++n) {
      if (has(n)) values[n] = (static_cast<const V*>(rows) + offset)[n * WARP];
    }
  }

  template <class V, int DEPTH>
  __device__ __forceinline__ void store(const V (&values)[DEPTH], void* rows, u32 row) const {
    const u64 offset = first + row * u64(row_length);
#pragma unroll
    for (int n = 0; n < DEPTH; ++n) {
      if (has(n)) (static_cast<V*>(rows) + offset)[n * WARP] = values[n];
    }
  }
};

// One token's row numbers. A team reads them in rounds, in which each thread tests one column, so
// an empty slot costs nothing more.
struct RowMap {
  const int* __restrict__ columns;
  u32 topk, num_rows, first_row;

  // The rows that count are the `num_rows` from `first_row`.
  __device__ __forceinline__ RowMap(const int* map, u32 topk, u32 token, u32 num_rows,
                                    u32 first_row = 0)
      : columns(map + u64(token) * topk), topk(topk), num_rows(num_rows), first_row(first_row) {}

  // Bit j says whether column `first + j` names a row. The whole team must call it.
  __device__ __forceinline__ u32 filled(u32 first) const {
    const u32 column = first + threadIdx.x;
    return team_ballot(column < topk && columns[column] - first_row < num_rows);
  }

  // The leftmost row that is left in `bits`, which `filled(first)` returned.
  __device__ __forceinline__ u32 take(u32 first, u32& bits) const {
    return columns[first + take_lowest(bits)];
  }
};
