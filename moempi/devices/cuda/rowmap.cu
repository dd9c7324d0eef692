// Between routes and row maps. A thread owns one column of one token. Distinct slots have distinct
// rows, so no two threads write one place; atomics only find the lowest token with a fault.
#include "ids.cuh"
#include "runs.cuh"

enum Fault { OUT_OF_RANGE, REPEATED, BAD_ROW, ROWMAP_FAULTS };

// Takes what `lay_out` wrote, and replaces the experts in `maps` by their rows. A block owns `tile`
// tokens at a time, whose part of `dense` it first fills with -1. A thread also labels some rows.
__global__ void write_rowmap(int* maps, const int* runs, i64 num_tokens, i64 topk, i64 num_experts,
                             i64 tile, const int* weights, i64 words, i64 num_rows,
                             int* row_weights, int* labels, int* dense) {
  const Runs experts{runs, runs + num_experts, num_experts};
  const int* position = maps + num_tokens * topk;
  for (i64 first = blockIdx.x * tile; first < num_tokens; first += gridDim.x * tile) {
    const int count = int(lesser(tile, num_tokens - first));
    int* const part = dense + first * num_experts;
    for (int i = threadIdx.x; i < count * int(num_experts); i += blockDim.x) part[i] = -1;
    __syncthreads();
    for (u32 i = threadIdx.x; i < count * topk; i += blockDim.x) {
      const i64 slot = first * topk + i;
      const int id = maps[slot], row = experts.row(id, position[slot]);
      maps[slot] = row;
      if (!within(row, num_rows)) continue;
      part[i / u32(topk) * num_experts + id] = row;
      copy_weight(row_weights + row * words, weights + slot * words, words);
    }
  }
  for (i64 row = first_item(); labels && row < num_rows; row += item_stride()) {
    const int expert = labels[row] = experts.find(row);
    if (expert < 0) zero_weight(row_weights + row * words, words);
  }
}

// Columns follow `turn` if it is given. `row_weights` arrives zeroed.
__global__ void place_slots(const int* expert, const int* turn, const int* position, i64 size,
                            i64 topk, const int* starts, const int* lengths, i64 num_experts,
                            const int* weights, i64 words, int* row_weights, i64 num_rows,
                            int* rows) {
  const Runs experts{starts, lengths, num_experts};
  for (i64 i = first_item(); i < size; i += item_stride()) {
    const i64 first = i / topk * topk;
    const i64 slot = turn ? slot_in_turn(turn, first, topk, i - first) : i;
    const int row = rows[i] = slot < 0 ? -1 : experts.row(expert[slot], position[slot]);
    if (within(row, num_rows)) copy_weight(row_weights + row * words, weights + slot * words, words);
  }
}

// `faults`, if given, gets each block's fault words. It is only stored to, so it may be pinned.
__global__ void read_rowmap(const void* dense, i64 dense_code, i64 num_experts, const void* ids,
                            i64 code, i64 size, i64 topk, const int* row_weights, i64 words,
                            i64 num_rows, int* rows, int* weights, i64* faults) {
  __shared__ u32 lowest[ROWMAP_FAULTS];
  if (threadIdx.x < ROWMAP_FAULTS) lowest[threadIdx.x] = NO_FAULT;
  __syncthreads();
  const Ids experts{ids, code, num_experts}, rowmap{dense, dense_code, num_rows};
  for (i64 slot = first_item(); slot < size; slot += item_stride()) {
    const i64 token = u32(slot) / u32(topk), first = token * topk;
    const auto id_in = [&](int column) { return experts.checked(first + column); };
    const Order order = order_slot(id_in, slot - first, topk);
    const int id = experts.checked(slot);
    int row = -1;
    if (experts.out_of_range(slot)) {
      atomicMin(lowest + OUT_OF_RANGE, u32(token));
    } else if (order.repeat) {
      atomicMin(lowest + REPEATED, u32(token));
    } else if (id >= 0) {
      row = rowmap.checked(token * num_experts + id);
      if (rowmap.out_of_range(token * num_experts + id)) atomicMin(lowest + BAD_ROW, u32(token));
    }
    rows[first + order.turn] = row;
    if (row < 0) zero_weight(weights + slot * words, words);
    else copy_weight(weights + slot * words, row_weights + row * words, words);
  }
  __syncthreads();
  if (faults && threadIdx.x < ROWMAP_FAULTS) {
    faults[blockIdx.x * ROWMAP_FAULTS + threadIdx.x] = fault_word(lowest[threadIdx.x]);
  }
}
