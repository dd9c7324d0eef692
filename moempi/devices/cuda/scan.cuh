// A prefix sum over the threads of a one-dimensional block of whole warps.
#pragma once
#include "common.cuh"

struct Scan {
  i64 before;  // The sum over the threads below this one.
  i64 total;
};

// Every thread of the block must call it.
__device__ __forceinline__ Scan scan_block(i64 value) {
  __shared__ i64 warp_totals[WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  i64 through = value;
  for (int distance = 1; distance < WARP; distance *= 2) {
    const i64 below = __shfl_up_sync(ALL_LANES, through, distance);
    if (lane >= distance) through += below;
  }
  if (lane == WARP - 1) warp_totals[warp] = through;
  __syncthreads();
  Scan scan{through - value, 0};
  for (int other = 0; other < int(blockDim.x / WARP); ++other) {
    if (other < warp) scan.before += warp_totals[other];
    scan.total += warp_totals[other];
  }
  __syncthreads();  // The next call overwrites the totals.
  return scan;
}
