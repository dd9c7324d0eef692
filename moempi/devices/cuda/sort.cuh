// A stable counting sort. Each block owns one chunk of consecutive entries.
//
// In the first launch a block counts its chunk's keys into its row of a table. In the second it
// adds up the rows before its own, which is its share of the scan, and then places its entries,
// SORT_THREADS at a step. No block waits for another. A single chunk needs only the second launch.
//
// An entry's position is the number of equal keys in earlier chunks, earlier steps, lower warps and
// lower lanes. Atomics only add up counts and take minima, and nothing reads what they return.
#pragma once
#include "ids.cuh"

constexpr int SORT_THREADS = 512;
constexpr int SHARED_KEYS = 2048;  // With more keys, the counters live in global memory.
constexpr int SORT_FAULTS = 2;

enum Stage : i64 { COUNT = 1, PLACE = 2, ALONE = 3 };

// For one key, a byte for each warp: how many of its lanes hold the key in this step.
struct alignas(16) WarpCounts {
  u32 words[SORT_THREADS / WARP / 4];

  __device__ __forceinline__ void set(int warp, int count) {
    reinterpret_cast<u8*>(words)[warp] = u8(count);
  }

  __device__ __forceinline__ int below(int warp) const {
    u32 sums = 0;  // Four sums of four bytes each, so none exceeds 128.
#pragma unroll
    for (int i = 0; i < 4; ++i) sums += words[i] & u32((1ull << 8 * clamped(warp - 4 * i, 4)) - 1);
    sums = (sums & 0x00ff00ff) + (sums >> 8 & 0x00ff00ff);
    return (sums + (sums >> 16)) & 0xffff;
  }
};

// The methods are for all threads of the block together. Several sorts may share a table and a
// tally, each from its own `offset`. The tally is only stored to, so it may be pinned; or null.
struct Chunk {
  i64 begin, end;
  i64 num_counts;
  WarpCounts* spilled_counts;  // Both are [chunks, num_counts], and exist only past SHARED_KEYS.
  u32* spilled_seen;
  u32* table;  // With several chunks, a row for each: `num_counts` counts, then the fault words.

  // The block's chunk of some tokens' slots. `scratch` holds the three arrays, in that order.
  __device__ __forceinline__ Chunk(i64 chunk_size, i64 num_tokens, i64 topk, i64 num_counts,
                                   void* scratch)
      : begin(blockIdx.x * chunk_size * topk),
        end(lesser(begin + chunk_size * topk, num_tokens * topk)),
        num_counts(num_counts),
        spilled_counts(static_cast<WarpCounts*>(scratch)) {
    const i64 spilled = num_counts > SHARED_KEYS ? gridDim.x * num_counts : 0;
    spilled_seen = reinterpret_cast<u32*>(spilled_counts + spilled);
    table = spilled_seen + spilled;
  }

  static __device__ __forceinline__ bool last() { return blockIdx.x == gridDim.x - 1; }

  __device__ __forceinline__ u32* row(i64 chunk) const {
    return table + chunk * (num_counts + SORT_FAULTS);
  }

  // Returns the block's fault words, in shared memory.
  __device__ __forceinline__ u32* start(i64 stage) const {
    __shared__ u32 faults[SORT_FAULTS];
    if (threadIdx.x < SORT_FAULTS) faults[threadIdx.x] = NO_FAULT;
    if (stage == COUNT) {
      for (i64 i = threadIdx.x; i < num_counts; i += SORT_THREADS) row(blockIdx.x)[i] = 0;
    }
    __syncthreads();
    return faults;
  }

  __device__ __forceinline__ int key_at(Ids keys, i64 i) const {
    return i < end ? keys.checked(i) : -1;
  }

  __device__ __forceinline__ void count(Ids keys, i64 offset) const {
    for (i64 first = begin; first < end; first += SORT_THREADS) {
      const int key = key_at(keys, first + threadIdx.x);
      const u32 equal = __match_any_sync(ALL_LANES, key);
      if (key >= 0 && lanes_below(equal) == 0) {
        atomicAdd(row(blockIdx.x) + offset + key, u32(__popc(equal)));
      }
    }
  }

  // Returns each key's count up to the end of this chunk.
  __device__ __forceinline__ const u32* place(Ids keys, i64 offset, int* position,
                                              i64* tally) const {
    __shared__ WarpCounts shared_counts[SHARED_KEYS];
    __shared__ u32 shared_seen[SHARED_KEYS];
    const int num_keys = int(keys.limit), warp = threadIdx.x / WARP;
    const bool fits = num_keys <= SHARED_KEYS;
    WarpCounts* counts = fits ? shared_counts : spilled_counts + blockIdx.x * num_counts;
    u32* seen = fits ? shared_seen : spilled_seen + blockIdx.x * num_counts;

    int next_key = key_at(keys, begin + threadIdx.x);
    for (int key = threadIdx.x; key < num_keys; key += SORT_THREADS) {
      counts[key] = WarpCounts{};
      seen[key] = 0;
    }
    __syncthreads();
    add_earlier_chunks(seen, num_keys, offset);

    for (i64 first = begin; first < end; first += SORT_THREADS) {
      const i64 i = first + threadIdx.x;
      const int key = next_key;
      next_key = key_at(keys, i + SORT_THREADS);
      const u32 equal = __match_any_sync(ALL_LANES, key);
      const bool leads = key >= 0 && lanes_below(equal) == 0;
      if (leads) counts[key].set(warp, __popc(equal));
      __syncthreads();
      if (key >= 0) {
        const WarpCounts by_warp = counts[key];
        position[i] = int(seen[key]) + by_warp.below(warp) + lanes_below(equal);
      } else if (i < end) {
        position[i] = -1;
      }
      __syncthreads();
      if (leads) {
        counts[key].set(warp, 0);
        atomicAdd(seen + key, u32(__popc(equal)));
      }
      __syncwarp();  // Another lane may lead this key in the next step.
    }
    __syncthreads();
    if (tally && last()) {
      for (int key = threadIdx.x; key < num_keys; key += SORT_THREADS) {
        tally[offset + key] = seen[key];
      }
    }
    return seen;
  }

  // Passes the first `used` fault words on: to the table, or from all chunks to the tally.
  __device__ __forceinline__ void finish(i64 stage, u32* faults, u32 used, i64* tally) const {
    if (stage == PLACE && last()) {
      for (u32 i = threadIdx.x; i < gridDim.x * used; i += SORT_THREADS) {
        atomicMin(faults + i % used, row(i / used)[num_counts + i % used]);
      }
    }
    __syncthreads();
    if (threadIdx.x >= used) return;
    const u32 fault = faults[threadIdx.x];
    if (stage == COUNT) row(blockIdx.x)[num_counts + threadIdx.x] = fault;
    else if (tally && last()) tally[num_counts + threadIdx.x] = fault_word(fault);
  }

  static __device__ __forceinline__ int lanes_below(u32 lanes) {
    return __popc(lanes & ((1u << threadIdx.x % WARP) - 1));
  }

  // With few keys, several threads share each key's column of the table.
  __device__ __forceinline__ void add_earlier_chunks(u32* seen, int num_keys, i64 offset) const {
    if (blockIdx.x == 0 || num_keys == 0) return;
    const int shares = num_keys < SORT_THREADS ? SORT_THREADS / num_keys : 1;
    for (int i = threadIdx.x; i < num_keys * shares; i += SORT_THREADS) {
      const int key = i % num_keys;
      u32 sum = 0;
#pragma unroll 8
      for (u32 chunk = i / num_keys; chunk < blockIdx.x; chunk += shares) {
        sum += row(chunk)[offset + key];
      }
      atomicAdd(seen + key, sum);
    }
  }
};
