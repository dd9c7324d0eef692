// A block owns `chunk_size` consecutive keys and a thread one of them at each step. sort.cuh says
// why the positions have one order.
#include "sort.cuh"

__global__ void __launch_bounds__(SORT_THREADS, 1)
    rank_slots(i64 stage, i64 chunk_size, void* scratch, const void* ids, i64 code, i64 size,
               i64 num_keys, int* position, i64* tally) {
  const Chunk chunk(chunk_size, size, 1, num_keys, scratch);
  const Ids keys{ids, code, num_keys};

  u32* faults = chunk.start(stage);
  if (stage != PLACE) {
    for (i64 i = chunk.begin + threadIdx.x; i < chunk.end; i += SORT_THREADS) {
      if (keys.out_of_range(i)) atomicMin(faults, u32(i));
    }
  }
  if (stage == COUNT) chunk.count(keys, 0);
  else chunk.place(keys, 0, position, tally);
  chunk.finish(stage, faults, 1, tally);
}
