// A radix selection. A block owns one segment at a time, and a thread one value of a digit and
// every DIGITS-th row.
//
// The block finds the heaviest weight that is dropped, a byte at a pass. Atomics only build
// histograms. Rows that tie with that weight are numbered by a prefix sum, so the earliest stay.
#include "scan.cuh"

constexpr int DIGITS = 256;  // Also the size of a block.

// A key that ascends as the weight descends. Both zeros share one, and NaN has minus infinity's.
__device__ __forceinline__ u64 lightness(const void* weights, i64 words, i64 row) {
  const u64 sign = words == 2 ? 1ull << 63 : 1ull << 31;
  const u64 infinity = words == 2 ? 0x7ffull << 52 : 0xffull << 23;
  const u64 bits =
      words == 2 ? static_cast<const u64*>(weights)[row] : static_cast<const u32*>(weights)[row];
  const u64 size = bits & (sign - 1);
  if (size > infinity) return sign + infinity;
  return bits & sign ? sign + size : sign - size;
}

// `out` arrives zeroed.
__global__ void __launch_bounds__(DIGITS)
    mark_lightest(const void* weights, i64 words, i64 num_rows, const int* starts,
                  const int* lengths, i64 num_segments, i64 capacity, int* out) {
  __shared__ u32 histogram[DIGITS];
  __shared__ i64 chosen_digit, heavier;
  for (i64 segment = blockIdx.x; segment < num_segments; segment += gridDim.x) {
    const i64 begin = clamped(starts[segment], num_rows);
    const i64 end = begin + clamped(lengths[segment], num_rows - begin);
    if (end - begin <= capacity) continue;

    u64 cut = 0, known = 0;  // The digits found so far, and a mask of them.
    i64 room = capacity;     // How many of the rows that have those digits stay.
    for (int shift = 32 * int(words) - 8; shift >= 0; shift -= 8) {
      histogram[threadIdx.x] = 0;
      __syncthreads();
      for (i64 row = begin + threadIdx.x; row < end; row += DIGITS) {
        const u64 key = lightness(weights, words, row);
        if ((key & known) == cut) atomicAdd(histogram + (key >> shift) % DIGITS, 1u);
      }
      __syncthreads();
      const i64 count = histogram[threadIdx.x], before = scan_block(count).before;
      if (within(room - before, count)) {
        chosen_digit = threadIdx.x;
        heavier = before;
      }
      __syncthreads();
      cut |= u64(chosen_digit) << shift;
      known |= u64(DIGITS - 1) << shift;
      room -= heavier;
    }

    for (i64 first = begin; first < end; first += DIGITS) {
      const i64 row = first + threadIdx.x;
      const u64 key = row < end ? lightness(weights, words, row) : 0;  // No weight has key 0.
      const Scan ties = scan_block(key == cut);
      if (key > cut || (key == cut && ties.before >= room)) out[row] = 1;
      room -= ties.total;
    }
  }
}
