// A thread owns one row, and looks for its run.
#include "runs.cuh"

__global__ void number_rows(const int* starts, const int* lengths, i64 num_runs, const int* first,
                            i64 size, int* __restrict__ out) {
  const Runs runs{starts, lengths, num_runs};
  for (i64 row = first_item(); row < size; row += item_stride()) {
    const int run = runs.find(row);
    out[row] = run >= 0 && first ? int(first[run] + row - starts[run]) : run;
  }
}
