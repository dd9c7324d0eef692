// Checks a routing, lists each token's ranks, and sorts the slots by expert and by rank; or
// sorts them by expert, and lays the experts' rows out.
//
// A block owns `chunk_size` consecutive tokens and a thread one slot at a time. A slot's turn and
// the column of its rank are counts over its own token's slots; sort.cuh orders the positions.
#include "scan.cuh"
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

// Writes the ids that count to `expert`, and the turns if they are wanted. `spare` is overwritten.
__device__ __forceinline__ void check_slots(const Chunk& chunk, int topk, Ids given, u32* faults,
                                            int* expert, int* turn, int* spare) {
  each_slot(chunk, topk, [&](i64 slot, i64) {
    spare[slot] = given.checked(slot);
    if (given.out_of_range(slot)) atomicMin(faults + OUT_OF_RANGE, u32(slot / topk));
  });
  __syncthreads();
  each_slot(chunk, topk, [&](i64 slot, i64 first) {
    const Order order = order_slot([&](int j) { return spare[first + j]; }, slot - first, topk);
    expert[slot] = order.repeat ? -1 : spare[slot];
    if (turn) turn[slot] = order.turn;
    if (order.repeat) atomicMin(faults + REPEATED, u32(slot / topk));
  });
}

// `maps` is [3, tokens, topk], or with `owner` [5, tokens, topk].
__global__ void __launch_bounds__(SORT_THREADS, 1)
    route(i64 stage, i64 chunk_size, void* scratch, const void* ids, i64 code, i64 num_tokens,
          i64 topk, i64 num_experts, const int* owner, i64 num_ranks, int* maps, i64* tally) {
  const Chunk chunk(chunk_size, num_tokens, topk, num_experts + num_ranks, scratch);
  const i64 size = num_tokens * topk;
  int *const expert = maps, *const turn = maps + size, *const position = turn + size;
  int *const rank = position + size, *const rank_position = rank + size;

  u32* faults = chunk.start(stage);
  if (stage != PLACE) {
    check_slots(chunk, topk, {ids, code, num_experts}, faults, expert, turn, position);
    if (owner) list_ranks(chunk, topk, expert, {owner, INT32_CODE, num_ranks}, rank, rank_position);
  }

  // A thread sorts the very entries of `expert` that it wrote, so they need no barrier.
  const Ids experts{expert, INT32_CODE, num_experts}, ranks{rank, INT32_CODE, num_ranks};
  if (stage == COUNT) {
    chunk.count(experts, 0);
    if (owner) chunk.count(ranks, num_experts);
  } else {
    chunk.place(experts, 0, position, tally);
    if (owner) chunk.place(ranks, num_experts, rank_position, tally);
  }
  chunk.finish(stage, faults, 2, tally);
}

// `maps` gets the experts and then the positions, and `runs` the starts and then the lengths. The
// last block has the totals, so it lays the rows out, a thread an expert at each step.
__global__ void __launch_bounds__(SORT_THREADS, 1)
    lay_out(i64 stage, i64 chunk_size, void* scratch, const void* ids, i64 code, i64 num_tokens,
            i64 topk, i64 num_experts, i64 alignment, i64 num_rows, const int* claimed, i64* tally,
            int* maps, int* runs) {
  const Chunk chunk(chunk_size, num_tokens, topk, num_experts, scratch);
  int* const position = maps + num_tokens * topk;
  const Ids experts{maps, INT32_CODE, num_experts};

  u32* faults = chunk.start(stage);
  if (stage != PLACE) {
    check_slots(chunk, topk, {ids, code, num_experts}, faults, maps, nullptr, position);
  }
  const u32* counts = nullptr;
  if (stage == COUNT) chunk.count(experts, 0);
  else counts = chunk.place(experts, 0, position, tally);
  chunk.finish(stage, faults, 2, tally);
  if (stage == COUNT || !chunk.last()) return;

  i64 owned = 0;
  for (i64 first = 0; first < num_experts; first += SORT_THREADS) {
    const i64 expert = first + threadIdx.x;
    i64 claim = 0;
    if (expert < num_experts) claim = claimed ? u32(claimed[expert]) : counts[expert];
    const Scan scan = scan_block((claim + alignment - 1) / alignment * alignment);
    if (expert < num_experts) {
      const i64 start = lesser(owned + scan.before, num_rows);
      runs[expert] = int(start);
      runs[num_experts + expert] = int(clamped(counts[expert], lesser(claim, num_rows - start)));
    }
    owned += scan.total;
  }
  if (tally && threadIdx.x == 0) tally[num_experts + SORT_FAULTS] = owned;
}
