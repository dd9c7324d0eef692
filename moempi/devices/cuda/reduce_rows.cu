// A team owns one piece of one token's sum (see teams.cuh), and a thread up to REDUCE_DEPTH vectors
// of it. The thread loads BATCH rows before it uses any, and then adds them in the order of the
// map. No sum is shared between threads, so it has that one order for every launch shape.
#include "packed.cuh"
#include "teams.cuh"

constexpr int REDUCE_DEPTH = 2;
constexpr int BATCH = 4;

template <class V, class Wide>
__device__ __forceinline__ void reduce_share(Share share, const void* __restrict__ source,
                                             RowMap map, const Wide* __restrict__ weights,
                                             void* __restrict__ out, int token) {
  Wide sums[REDUCE_DEPTH][V::size] = {};
  for (int column = 0; column < map.topk; column += BATCH) {
    int rows[BATCH];
    if (!map.read(rows, column)) continue;

    // A missing row is +0 times 1. Adding that changes no sum, since none can be -0.
    V values[BATCH][REDUCE_DEPTH] = {};
    Wide factors[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      share.load(values[b], source, rows[b]);
      factors[b] = rows[b] >= 0 && weights ? weights[rows[b]] : 1;
    }
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
#pragma unroll
      for (int n = 0; n < REDUCE_DEPTH; ++n) {
#pragma unroll
        for (int i = 0; i < V::size; ++i) sums[n][i] += factors[b] * values[b][n].get(i);
      }
    }
  }
  V rounded[REDUCE_DEPTH];
#pragma unroll
  for (int n = 0; n < REDUCE_DEPTH; ++n) rounded[n].set(sums[n]);
  share.store(rounded, out, token);
}

template <class Format>
__global__ void __launch_bounds__(ROW_THREADS, 6)
    reduce_rows(const void* __restrict__ source, void* __restrict__ out, i64 row_length,
                i64 vector_width, i64 span, i64 pieces, i64 num_rows, const int* __restrict__ rows,
                i64 num_tokens, i64 topk, const typename Format::Wide* __restrict__ weights) {
  with_width<sizeof(typename Format::Stored)>(vector_width, [&](auto width) {
    using V = Packed<Format, decltype(width)::bytes>;
    for (i64 team = first_team(); team < num_tokens * pieces; team += team_stride()) {
      const i64 token = team / pieces;
      const Share share(row_length, span, team - token * pieces);
      const RowMap map{rows + token * topk, int(topk), u32(num_rows)};
      reduce_share<V>(share, source, map, weights, out, int(token));
    }
  });
}
