// A block owns `chunk_size` consecutive keys and a thread one of them at each step. sort.cuh says
// why the positions have one order.
#include "sort.cuh"

__global__ void __launch_bounds__(SORT_THREADS, 1)
    rank_slots(i64 stage, i64 chunk_size, u32* table, WarpCounts* spilled_counts, u32* spilled_seen,
               const void* ids, i64 code, i64 size, i64 num_keys, int* position, i64* tally) {
  const i64 begin = blockIdx.x * chunk_size, end = lesser(begin + chunk_size, size);
  const Chunk chunk{begin, end, table, num_keys, spilled_counts, spilled_seen};
  const Ids keys{ids, code, num_keys};

  u32* faults = chunk.start(stage);
  if (stage != PLACE) {
    for (i64 i = begin + threadIdx.x; i < end; i += SORT_THREADS) {
      if (keys.out_of_range(i)) atomicMin(faults, u32(i));
    }
  }
  if (stage == COUNT) chunk.count(keys, 0);
  else chunk.place(keys, 0, position, tally);
  chunk.finish(stage, faults, 1, tally);
}
