// Between routes and row maps. A thread owns one column of one token. Distinct slots have distinct
// rows, so no two threads write one place; atomics only find the lowest token with a fault.
#include "ids.cuh"

// Columns follow `turn` if it is given. `row_weights` arrives zeroed, and `dense` filled with -1.
__global__ void place_slots(const int* expert, const int* turn, const int* position, i64 size,
                            i64 topk, const int* starts, const int* lengths, i64 num_experts,
                            const int* weights, i64 words, int* row_weights, i64 num_rows,
                            int* dense, int* rows) {
  for (i64 i = first_item(); i < size; i += item_stride()) {
    const i64 token = i / topk, first = token * topk;
    const i64 slot = turn ? slot_in_turn(turn, first, topk, i - first) : i;
    const int id = slot < 0 ? -1 : expert[slot];
    i64 row = -1;
    if (within(id, num_experts) && position[slot] >= 0 && position[slot] < lengths[id]) {
      row = i64(starts[id]) + position[slot];
    }
    if (!within(row, ROW_LIMIT)) {
      rows[i] = -1;
      continue;
    }
    rows[i] = int(row);
    if (row < num_rows) copy_weight(row_weights + row * words, weights + slot * words, words);
    if (dense) dense[token * num_experts + id] = int(row);
  }
}

// `faults` arrives filled with -1, which is the highest u64.
__global__ void read_rowmap(const void* dense, i64 dense_code, i64 num_experts, const void* ids,
                            i64 code, i64 size, i64 topk, const int* row_weights, i64 words,
                            i64 num_rows, int* rows, int* weights, u64* faults) {
  const Ids experts{ids, code, num_experts}, rowmap{dense, dense_code, num_rows};
  for (i64 slot = first_item(); slot < size; slot += item_stride()) {
    const i64 token = slot / topk, first = token * topk;
    const auto id_in = [&](int column) { return experts.checked(first + column); };
    const Order order = order_slot(id_in, slot - first, topk);
    const int id = experts.checked(slot);
    int row = -1;
    if (experts.out_of_range(slot)) {
      atomicMin(faults, u64(token));
    } else if (order.repeat) {
      atomicMin(faults + 1, u64(token));
    } else if (id >= 0) {
      row = rowmap.checked(token * num_experts + id);
      if (rowmap.out_of_range(token * num_experts + id)) atomicMin(faults + 2, u64(token));
    }
    rows[first + order.turn] = row;
    if (row < 0) zero_weight(weights + slot * words, words);
    else copy_weight(weights + slot * words, row_weights + row * words, words);
  }
}
