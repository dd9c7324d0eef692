// Checks a routing, lists each token's ranks, and sorts the slots by expert and by rank.
//
// A block owns `chunk_size` consecutive tokens and a thread one slot at a time. A slot's turn and
// the column of its rank are counts over its own token's slots; sort.cuh orders the positions.
#include "sort.cuh"

enum Fault { OUT_OF_RANGE, REPEATED };

// Calls `visit(slot, first slot of its token)` for this thread's share of the chunk.
template <class Visit>
__device__ __forceinline__ void each_slot(const Chunk& chunk, int topk, Visit visit) {
  for (i64 slot = chunk.begin + threadIdx.x; slot < chunk.end; slot += SORT_THREADS) {
    visit(slot, slot - u32(slot - chunk.begin) % u32(topk));
  }
}

// Lists the distinct owners of each token's experts. `spare` is overwritten.
__device__ __forceinline__ void list_ranks(const Chunk& chunk, int topk, const int* expert,
                                           Ids owner, int* rank, int* spare) {
  each_slot(chunk, topk, [&](i64 slot, i64) {
    rank[slot] = expert[slot] < 0 ? -1 : owner.checked(expert[slot]);
  });
  __syncthreads();
  each_slot(chunk, topk, [&](i64 slot, i64 first) {
    const Order order = order_slot([&](int j) { return rank[first + j]; }, slot - first, topk);
    spare[slot] = order.repeat ? -1 : rank[slot];
  });
  __syncthreads();
  each_slot(chunk, topk, [&](i64 slot, i64 first) {
    const Order order = order_slot([&](int j) { return spare[first + j]; }, slot - first, topk);
    rank[first + order.turn] = spare[slot];
  });
  __syncthreads();
}

__global__ void __launch_bounds__(SORT_THREADS, 1)
    route(i64 stage, i64 chunk_size, u32* table, WarpCounts* spilled_counts, u32* spilled_seen,
          const void* ids, i64 code, i64 num_tokens, i64 topk, i64 num_experts, const int* owner,
          i64 num_ranks, int* expert, int* turn, int* position, int* rank, int* rank_position,
          i64* tally) {
  const i64 begin = blockIdx.x * chunk_size * topk;
  const i64 end = lesser(begin + chunk_size * topk, num_tokens * topk);
  const Chunk chunk{begin, end, table, num_experts + num_ranks, spilled_counts, spilled_seen};

  u32* faults = chunk.start(stage);
  if (stage != PLACE) {
    const Ids given{ids, code, num_experts};
    int* checked = position;  // Free until the slots are placed.
    each_slot(chunk, topk, [&](i64 slot, i64) {
      checked[slot] = given.checked(slot);
      if (given.out_of_range(slot)) atomicMin(faults + OUT_OF_RANGE, u32(slot / topk));
    });
    __syncthreads();
    each_slot(chunk, topk, [&](i64 slot, i64 first) {
      const Order order = order_slot([&](int j) { return checked[first + j]; }, slot - first, topk);
      expert[slot] = order.repeat ? -1 : checked[slot];
      turn[slot] = order.turn;
      if (order.repeat) atomicMin(faults + REPEATED, u32(slot / topk));
    });
    if (rank) list_ranks(chunk, topk, expert, {owner, INT32_CODE, num_ranks}, rank, rank_position);
  }

  // A thread sorts the very entries of `expert` that it wrote, so they need no barrier.
  const Ids experts{expert, INT32_CODE, num_experts}, ranks{rank, INT32_CODE, num_ranks};
  if (stage == COUNT) {
    chunk.count(experts, 0);
    if (rank) chunk.count(ranks, num_experts);
  } else {
    chunk.place(experts, 0, position, tally);
    if (rank) chunk.place(ranks, num_experts, rank_position, tally);
  }
  chunk.finish(stage, faults, 2, tally);
}
