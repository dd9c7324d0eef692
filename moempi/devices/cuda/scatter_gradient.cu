// A team owns one whole row, and its threads share the row's 32 accumulators: with vectors of N
// values it has 32 / N threads, each with N consecutive accumulators. Every accumulator takes its
// columns in ascending order and the tree is fixed, so the dot product does not depend on N.
//
// The slots of a token fall to neighbouring teams, which share its gradient through the cache.
#include "packed.cuh"
#include "teams.cuh"

constexpr int GRADIENT_DEPTH = 4;

// For DEPTH vectors, one team apart: writes `weight * gradient` to `out`, and adds `gradient * y`
// to this thread's accumulators.
template <int DEPTH, class V, class Wide>
__device__ __forceinline__ void scale_and_dot(const V* __restrict__ gradient,
                                              const V* __restrict__ y, V* __restrict__ out,
                                              Wide weight, Wide (&sums)[V::size]) {
  constexpr int TEAM = WARP / V::size;
  V gs[DEPTH], ys[DEPTH];
#pragma unroll
  for (int n = 0; n < DEPTH; ++n) {
    gs[n] = gradient[n * TEAM];
    ys[n] = y[n * TEAM];
  }
#pragma unroll
  for (int n = 0; n < DEPTH; ++n) {
    Wide scaled[V::size];
#pragma unroll
    for (int i = 0; i < V::size; ++i) {
      sums[i] += gs[n].get(i) * ys[n].get(i);
      scaled[i] = weight * gs[n].get(i);
    }
    V rounded;
    rounded.set(scaled);
    out[n * TEAM] = rounded;
  }
}

// The same for this thread's part of a row: whole batches with no test inside, then the rest.
template <class V, class Wide>
__device__ __forceinline__ void scale_and_dot_row(const V* __restrict__ gradient,
                                                  const V* __restrict__ y, V* __restrict__ out,
                                                  i64 row_length, Wide weight,
                                                  Wide (&sums)[V::size]) {
  constexpr int TEAM = WARP / V::size;
  i64 i = threadIdx.x;
#pragma unroll 1
  for (; i + (GRADIENT_DEPTH - 1) * TEAM < row_length; i += GRADIENT_DEPTH * TEAM) {
    scale_and_dot<GRADIENT_DEPTH>(gradient + i, y + i, out + i, weight, sums);
  }
#pragma unroll 1
  for (; i < row_length; i += TEAM) scale_and_dot<1>(gradient + i, y + i, out + i, weight, sums);
}

// The sum of a team's accumulators, in its first thread. The whole warp must call it.
template <class Wide, int N>
__device__ __forceinline__ Wide fold(Wide (&sums)[N]) {
#pragma unroll
  for (int distance = WARP / 2; distance >= 1; distance /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (distance >= N) sums[i] += __shfl_down_sync(ALL_LANES, sums[i], distance / N);
      else if (i < distance) sums[i] += sums[i + distance];
    }
  }
  return sums[0];
}

template <class Format>
__global__ void __launch_bounds__(ROW_THREADS, 6)
    scatter_gradient(const void* __restrict__ source, const void* __restrict__ y,
                     void* __restrict__ out, i64 row_length, i64 vector_width, i64 num_sources,
                     i64 num_rows, const int* __restrict__ rows, i64 num_slots, i64 topk,
                     const int* __restrict__ index, const int* __restrict__ labels,
                     const typename Format::Wide* __restrict__ weights,
                     typename Format::Wide* __restrict__ dots) {
  with_width<sizeof(typename Format::Stored)>(vector_width, [&](auto width) {
    using V = Packed<Format, decltype(width)::bytes>;
    for (i64 row = first_team(); labels && row < num_rows; row += team_stride()) {
      if (labels[row] >= 0) continue;
      for (i64 i = threadIdx.x; i < row_length; i += blockDim.x) {
        static_cast<V*>(out)[row * row_length + i] = V{};
      }
      if (threadIdx.x == 0) dots[row] = 0;
    }

    // All teams of a block go round together, for the sake of the shuffles.
    for (i64 slot = first_team(); slot - threadIdx.y < num_slots; slot += team_stride()) {
      i64 row = -1, from = -1;
      if (slot < num_slots) {
        row = rows[slot];
        from = index ? index[slot / topk] : slot / topk;
      }
      const bool filled = within(row, num_rows) && within(from, num_sources);
      typename Format::Wide sums[V::size] = {};
      if (filled) {
        scale_and_dot_row(static_cast<const V*>(source) + from * row_length,
                          static_cast<const V*>(y) + row * row_length,
                          static_cast<V*>(out) + row * row_length, row_length, weights[row], sums);
      }
      const auto dot = fold(sums);
      if (filled && threadIdx.x == 0) dots[row] = dot;
    }
  });
}
