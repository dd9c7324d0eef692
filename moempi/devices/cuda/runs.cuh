// Runs of rows: run j is the `lengths[j]` rows from `starts[j]`.
#pragma once
#include "common.cuh"

struct Runs {
  const int *starts, *lengths;
  i64 count;

  // The row at a position in a run, or -1 if there is none.
  __device__ __forceinline__ int row(int run, int position) const {
    if (!within(run, count) || position < 0 || position >= lengths[run]) return -1;
    const i64 row = i64(starts[run]) + position;
    return within(row, ROW_LIMIT) ? int(row) : -1;
  }

  // The run that holds a row, or -1. It bisects, so the starts must ascend.
  __device__ __forceinline__ int find(i64 row) const {
    i64 low = 0, high = count;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (starts[middle] <= row) low = middle + 1;
      else high = middle;
    }
    const i64 run = low - 1;
    return run < 0 || row - starts[run] >= lengths[run] ? -1 : int(run);
  }
};
