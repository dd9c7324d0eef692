// Runs of rows. Only integers are added, so the results have one value.
#include "scan.cuh"

// One block; a thread owns one expert at each step. Counts are cut to `num_rows` before they are
// added, so no sum overflows.
__global__ void lay_out(const i64* counts, const i64* claimed, i64 num_experts, i64 alignment,
                        i64 num_rows, int* starts, int* lengths) {
  i64 used = 0;
  for (i64 first = 0; first < num_experts; first += blockDim.x) {
    const i64 expert = first + threadIdx.x;
    const i64 claim = expert < num_experts ? clamped(claimed[expert], num_rows) : 0;
    const Scan owned = scan_block((claim + alignment - 1) / alignment * alignment);
    if (expert < num_experts) {
      const i64 start = lesser(used + owned.before, num_rows);
      starts[expert] = int(start);
      lengths[expert] = int(clamped(counts[expert], lesser(claim, num_rows - start)));
    }
    used += owned.total;
  }
}

// A thread owns one row, and bisects for the last run that starts at or before it.
__global__ void number_rows(const int* __restrict__ starts, const int* __restrict__ lengths,
                            i64 num_runs, const int* __restrict__ first, i64 size,
                            int* __restrict__ out) {
  for (i64 row = first_item(); row < size; row += item_stride()) {
    i64 low = 0, high = num_runs;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (starts[middle] <= row) low = middle + 1;
      else high = middle;
    }
    const i64 run = low - 1;
    if (run < 0 || row - starts[run] >= lengths[run]) out[row] = -1;
    else out[row] = int(first ? first[run] + row - starts[run] : run);
  }
}
