// Ids of any integer dtype. A code is the dtype's size in bytes, negated if it is signed.
#pragma once
#include "common.cuh"

constexpr i64 INT32_CODE = -4;

// Kernels find the lowest index with a fault as a u32, and the host gets it as an i64.
constexpr u32 NO_FAULT = ~0u;
__device__ __forceinline__ i64 fault_word(u32 index) { return index == NO_FAULT ? -1 : i64(index); }

// A uint64 that no i64 holds saturates, so it is out of every range and never looks like -1.
__device__ __forceinline__ i64 load_id(const void* ids, i64 code, i64 i) {
  if (code == -4) return static_cast<const int*>(ids)[i];
  if (code == -8) return static_cast<const i64*>(ids)[i];
  if (code == -2) return static_cast<const i16*>(ids)[i];
  if (code == -1) return static_cast<const i8*>(ids)[i];
  if (code == 1) return static_cast<const u8*>(ids)[i];
  if (code == 2) return static_cast<const u16*>(ids)[i];
  if (code == 4) return static_cast<const u32*>(ids)[i];
  return i64(lesser(static_cast<const u64*>(ids)[i], ~0ull >> 1));
}

// Stores an id that was loaded with `code`: in the same dtype, or as int64 if that is unsigned.
__device__ __forceinline__ void store_signed(void* ids, i64 code, i64 i, i64 id) {
  if (code == -4) static_cast<int*>(ids)[i] = int(id);
  else if (code == -2) static_cast<i16*>(ids)[i] = i16(id);
  else if (code == -1) static_cast<i8*>(ids)[i] = i8(id);
  else static_cast<i64*>(ids)[i] = id;
}

struct Ids {
  const void* data;
  i64 code;
  i64 limit;

  // The id, or -1 if it is empty or out of range.
  __device__ __forceinline__ int checked(i64 i) const {
    const i64 id = load_id(data, code, i);
    return within(id, limit) ? int(id) : -1;
  }

  __device__ __forceinline__ bool out_of_range(i64 i) const {
    const i64 id = load_id(data, code, i);
    return id != -1 && !within(id, limit);
  }
};

struct Order {
  int turn;     // The slot's place when its token's slots are sorted by id and then by column.
  bool repeat;  // Whether an earlier column has the same id.
};

// `id_in(j)` is the checked id in column j of the token. Empty slots take the last turns.
template <class IdIn>
__device__ __forceinline__ Order order_slot(IdIn id_in, int column, int topk) {
  const int id = id_in(column);
  Order order{0, false};
  for (int j = 0; j < topk; ++j) {
    const int other = id_in(j);
    const bool earlier_twin = other == id && j < column;
    order.turn += u32(other) < u32(id) || earlier_twin;
    order.repeat |= earlier_twin && id >= 0;
  }
  return order;
}

// The slot that takes a turn, among the `topk` slots from `first`; -1 if none does.
__device__ __forceinline__ i64 slot_in_turn(const int* turns, i64 first, i64 topk, i64 turn) {
  i64 slot = -1;
  for (i64 i = first; i < first + topk; ++i) {
    if (turns[i] == turn) slot = i;
  }
  return slot;
}
