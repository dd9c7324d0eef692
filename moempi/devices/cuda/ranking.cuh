// A warp chooses the best entries of a list, 32 in each pass over it. Lane j holds the j-th best so
// far. The list is read in ascending order and an entry passes only those that it beats outright,
// so ties go to the lower id. A NaN key marks what may not be chosen.
#pragma once
#include "common.cuh"

__device__ __forceinline__ float lowest() { return __uint_as_float(0xff800000); }
__device__ __forceinline__ float barred() { return __uint_as_float(0x7fc00000); }

// Minus infinity in place of a NaN.
template <class T>
__device__ __forceinline__ T no_nan(T value) {
  return max(value, T(lowest()));
}

// A number's highest 32 bits as an integer that keeps its order, and the least number with them.
__device__ __forceinline__ u32 to_ordinal(u32 bits) { return bits >> 31 ? ~bits : bits | 1u << 31; }
__device__ __forceinline__ u32 ordinal(float value) { return to_ordinal(__float_as_uint(value)); }
__device__ __forceinline__ u32 ordinal(double value) { return to_ordinal(__double2hiint(value)); }

template <class T>
__device__ __forceinline__ T least_with(u32 ordinal) {
  const bool positive = ordinal >> 31;
  const u32 bits = positive ? ordinal ^ 1u << 31 : ~ordinal;
  if constexpr (sizeof(T) == 4) return __uint_as_float(bits);
  else return __hiloint2double(bits, positive ? 0 : -1);
}

__device__ __forceinline__ u32 warp_max(u32 value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#pragma unroll
  for (int n = WARP / 2; n; n /= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, n));
  return value;
#else
  return __reduce_max_sync(ALL_LANES, value);
#endif
}

// An entry of a list. Only with TIES does it have a tiebreak. The default is an empty place.
template <class T, bool TIES>
struct Entry {
  T key = barred(), tiebreak = 0;
  int id = 0;

  // For an entry that is not barred.
  __device__ __forceinline__ bool beats(Entry other) const {
    return !(key <= other.key) | (TIES & (key == other.key) & (tiebreak > other.tiebreak));
  }

  // Member by member: a choice between whole entries may go through local memory.
  __device__ __forceinline__ void replace_if(bool condition, Entry other) {
    key = condition ? other.key : key;
    tiebreak = condition ? other.tiebreak : tiebreak;
    id = condition ? other.id : id;
  }

  __device__ __forceinline__ Entry in_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, key, lane), TIES ? __shfl_sync(ALL_LANES, tiebreak, lane) : 0};
  }

  __device__ __forceinline__ Entry in_lane_before() const {
    return {__shfl_up_sync(ALL_LANES, key, 1), TIES ? __shfl_up_sync(ALL_LANES, tiebreak, 1) : 0,
            __shfl_up_sync(ALL_LANES, id, 1)};
  }
};

template <class T, bool TIES>
struct Candidates {
  T* keys;
  const T* tiebreaks;
  int size;

  __device__ __forceinline__ Entry<T, TIES> operator[](int id) const {
    return {keys[id], TIES ? tiebreaks[id] : 0, id};
  }

  // A key that the best `count` all reach: just under the count-th greatest of the lanes' maxima.
  // Few others reach it, so few entries are inserted only to drop out again.
  __device__ __forceinline__ T floor(int count) const {
    T peak = lowest();
#pragma unroll 1
    for (int id = threadIdx.x; id < size; id += WARP) peak = max(keys[id], peak);
    // With the lane in their lowest bits no two are equal, so each round takes one out.
    constexpr u32 HIGH_BITS = ~u32(WARP - 1);
    u32 mine = (ordinal(peak) & HIGH_BITS) | threadIdx.x, greatest = 0;
#pragma unroll 1
    for (int round = 0; round < count; ++round) {
      greatest = warp_max(mine);
      if (mine == greatest) mine = 0;
    }
    return no_nan(least_with<T>(greatest & HIGH_BITS));
  }

  // In lane j < count, the id of the j-th best.
  __device__ __forceinline__ int best(int count) const {
    const T least = floor(count);
    Entry<T, TIES> mine, last;  // `last` keeps a long run of equal keys out.
#pragma unroll 1
    for (int first = 0; first < size; first += WARP) {
      const int id = first + threadIdx.x;
      const Entry<T, TIES> offer = id < size ? (*this)[id] : Entry<T, TIES>{};
      u32 pending = __ballot_sync(ALL_LANES, offer.key >= least && offer.beats(last));
      if (!pending) continue;
      do {
        const Entry<T, TIES> entry = (*this)[first + __ffs(pending) - 1];
        const Entry<T, TIES> before = mine.in_lane_before();
        mine.replace_if(entry.beats(mine), entry);
        mine.replace_if(threadIdx.x && entry.beats(before), before);
      } while (pending &= pending - 1);
      last = mine.in_lane(count - 1);
    }
    return mine.id;
  }
};

// Bars the best `count` candidates, and calls `take(place, id)` for each in lane `place % 32`. That
// many must be open. The whole warp calls it, and afterwards any lane may touch any key.
template <class T, bool TIES, class Take>
__device__ __forceinline__ void take_best(Candidates<T, TIES> candidates, int count, Take take) {
#pragma unroll 1
  for (int first = 0; first < count; first += WARP) {
    const int id = candidates.best(min(count - first, WARP)), place = first + threadIdx.x;
    __syncwarp();
    if (place < count) {
      candidates.keys[id] = barred();
      take(place, id);
    }
    __syncwarp();
  }
}
