// The top-k gate. A warp owns a token. For softmax's sum, lane j owns the columns c with
// c % 32 == j, and shuffles add the lanes up by one fixed tree. For the choice, a team of lanes
// owns a group of experts, and each lane lists its experts' keys in memory that no other touches.
// Then the lanes offer their best, k times over. Key and id order the experts totally, so it does
// not matter who offers what. A NaN key loses every comparison and marks what may not be chosen.
#include "floats.cuh"

constexpr int GATE_WARPS = 4;
constexpr int SHARED_LIST = 34;  // A lane's list lies in shared memory if it is no longer.
constexpr int NOBODY = 0x7fffffff;

// The constants of `gate_exp`, which cpu/_simd_math.py mirrors.
template <class T>
struct Real;

template <>
struct Real<float> {
  static constexpr int degree = 7;
  static constexpr float floor = -87, rounder = 0x1.8p23f;
  static constexpr float ln2_high = 0.693359375f, ln2_low = -2.1219444005469057e-4;

  // `value` times 2 to the integer in the lowest bits of `shifted`.
  static __device__ __forceinline__ float scaled(float value, float shifted) {
    return __uint_as_float(__float_as_uint(value) + (__float_as_uint(shifted) << 23));
  }
};

template <>
struct Real<double> {
  static constexpr int degree = 13;
  static constexpr double floor = -708, rounder = 0x1.8p52;
  static constexpr double ln2_high = 0.6931471803691238, ln2_low = 1.9082149292705877e-10;

  static __device__ __forceinline__ double scaled(double value, double shifted) {
    const u64 exponent = u64(__double_as_longlong(shifted)) << 52;
    return __longlong_as_double(i64(u64(__double_as_longlong(value)) + exponent));
  }
};

// The terms of Taylor's polynomial from POWER on, over r^POWER, by Horner's rule.
template <class T, int POWER = 0, i64 FACTORIAL = 1>
__device__ __forceinline__ T series(T r) {
  constexpr T coefficient = T(1.0 / FACTORIAL);
  if constexpr (POWER == Real<T>::degree) return coefficient;
  else return series<T, POWER + 1, FACTORIAL * (POWER + 1)>(r) * r + coefficient;
}

// e^x for x <= 0, as 2^n e^r with x = n ln 2 + r; 0 where it is about to be subnormal.
template <class T>
__device__ __forceinline__ T gate_exp(T x) {
  const T shifted = x * T(1.4426950408889634) + Real<T>::rounder;
  const T n = shifted - Real<T>::rounder;
  const T r = x - n * Real<T>::ln2_high - n * Real<T>::ln2_low;
  return x < Real<T>::floor ? T(0) : Real<T>::scaled(series(r), shifted);
}

__device__ __forceinline__ float lowest() { return __uint_as_float(0xff800000); }
__device__ __forceinline__ float barred() { return __uint_as_float(0x7fc00000); }

// The greater of two numbers, and `b` if `a` is NaN.
template <class T>
__device__ __forceinline__ T greater(T a, T b) {
  return a > b ? a : b;
}

template <class T>
__device__ __forceinline__ T warp_total(T sum) {
#pragma unroll
  for (int n = WARP / 2; n; n /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, n);
  return sum;
}

// One token's logits, and the function that scores them. A whole warp constructs it.
template <class Format>
struct Token {
  using T = typename Format::Wide;
  const typename Format::Stored* __restrict__ row;
  bool sigmoid;
  T peak = lowest(), total = 0;

  __device__ __forceinline__ Token(const typename Format::Stored* row, int width, bool sigmoid)
      : row(row), sigmoid(sigmoid) {
    if (sigmoid) return;
    for (int c = threadIdx.x; c < width; c += WARP) peak = greater(logit(c), peak);
#pragma unroll
    for (int n = WARP / 2; n; n /= 2) peak = greater(__shfl_xor_sync(ALL_LANES, peak, n), peak);
    for (int c = threadIdx.x; c < width; c += WARP) total += below_peak(logit(c));
    total = warp_total(total);
  }

  __device__ __forceinline__ T logit(int expert) const {
    return greater<T>(Format::widen(row[expert]), lowest());
  }

  // exp(x - peak), which is 1 at an infinite peak too.
  __device__ __forceinline__ T below_peak(T x) const {
    return gate_exp<T>(x == peak ? 0 : x - peak);
  }

  __device__ __forceinline__ T score(T x) const {
    const T term = sigmoid ? gate_exp(x > 0 ? -x : x) : below_peak(x);
    return (sigmoid && x > 0 ? 1 : term) / (sigmoid ? term + 1 : total);
  }
};

// An expert or a group on offer. Only groups have tiebreaks.
template <class T, bool GROUP>
struct Offer {
  T key = lowest(), tiebreak = lowest();
  int id = NOBODY;
  int entry = 0;  // Where the lane that made the offer lists it.

  __device__ __forceinline__ void consider(Offer other) {
    const bool on_key = other.key != key, on_tiebreak = GROUP && other.tiebreak != tiebreak;
    if (on_key ? other.key > key : on_tiebreak ? other.tiebreak > tiebreak : other.id < id) {
      *this = other;
    }
  }

  // The id of the best offer in the warp.
  __device__ __forceinline__ int winner() const {
    Offer best = *this;
#pragma unroll
    for (int n = WARP / 2; n; n /= 2) {
      best.consider({__shfl_xor_sync(ALL_LANES, best.key, n),
                     GROUP ? __shfl_xor_sync(ALL_LANES, best.tiebreak, n) : T(0),
                     __shfl_xor_sync(ALL_LANES, best.id, n)});
    }
    return best.id;
  }
};

// One lane's list. Its team takes a group in each of `rounds`, and the lane a member of that in
// each of `steps`. A round's entries are the keys, then the group's merit and its tiebreak.
template <class T>
struct List {
  T* entries;
  int num_groups, group_size, team, rounds, steps;

  __device__ __forceinline__ T& operator[](int entry) const { return entries[entry * WARP]; }
  __device__ __forceinline__ int key_entry(int round, int step) const {
    return round * (steps + 2) + step;
  }
  __device__ __forceinline__ int merit_entry(int round) const { return key_entry(round, steps); }

  // There is more than one round only for teams of one lane.
  __device__ __forceinline__ int group(int round) const {
    return round * WARP + (threadIdx.x >> (__ffs(team) - 1));
  }
  __device__ __forceinline__ int member(int step) const {
    return step * team + (threadIdx.x & (team - 1));
  }

  // Keys are the logits, or with a bias the biased scores. Also writes `scores`, if there are any.
  template <class Token>
  __device__ __forceinline__ void fill(const Token& token, const T* bias, T* scores) const {
    for (int round = 0; round < rounds; ++round) {
      for (int step = 0; step < steps; ++step) {
        T key = barred();
        if (group(round) < num_groups && member(step) < group_size) {
          const int expert = group(round) * group_size + member(step);
          key = token.logit(expert);
          if (bias || scores) {
            const T score = token.score(key);
            if (scores) scores[expert] = score;
            if (bias) key = greater<T>(score + bias[expert], lowest());
          }
        }
        (*this)[key_entry(round, step)] = key;
      }
    }
  }

  template <class Token>
  __device__ __forceinline__ void rate_groups(const Token& token, bool biased) const {
    for (int round = 0; round < rounds; ++round) {
      T best = lowest(), second = lowest();
      const auto take = [&](T key) {
        second = key > best ? best : greater(key, second);
        best = greater(key, best);
      };
      for (int step = 0; step < steps; ++step) take((*this)[key_entry(round, step)]);
      for (int n = team / 2; n; n /= 2) {
        const T their_best = __shfl_xor_sync(ALL_LANES, best, n);
        const T their_second = __shfl_xor_sync(ALL_LANES, second, n);
        take(their_best);
        take(their_second);
      }
      const T merit = biased ? best + second : token.score(best) + token.score(second);
      const int entry = merit_entry(round);
      (*this)[entry] = group(round) < num_groups ? greater<T>(merit, lowest()) : barred();
      (*this)[entry + 1] = biased ? 0 : best;
    }
  }

  // Bars the experts outside the `count` best groups.
  __device__ __forceinline__ void keep_groups(int count) const {
    for (int taken = 0; taken < count; ++taken) {
      Offer<T, true> mine;
      for (int round = 0; round < rounds; ++round) {
        const int entry = merit_entry(round);
        mine.consider({(*this)[entry], (*this)[entry + 1], group(round), entry});
      }
      if (mine.winner() == mine.id) (*this)[mine.entry] = barred();
    }
    for (int round = 0; round < rounds; ++round) {
      if (!((*this)[merit_entry(round)] >= lowest())) continue;
      for (int step = 0; step < steps; ++step) (*this)[key_entry(round, step)] = barred();
    }
  }

  __device__ __forceinline__ Offer<T, false> best_expert() const {
    Offer<T, false> best;
    for (int round = 0; round < rounds; ++round) {
      for (int step = 0; step < steps; ++step) {
        const int entry = key_entry(round, step);
        best.consider({(*this)[entry], 0, group(round) * group_size + member(step), entry});
      }
    }
    return best;
  }
};

// A block is WARP by GATE_WARPS threads. `spill` is null, or has room for every thread's list.
template <class Format, class T = typename Format::Wide>
__global__ void __launch_bounds__(WARP * GATE_WARPS)
    topk_gate(const typename Format::Stored* __restrict__ logits, i64 num_tokens, i64 num_experts,
              const T* __restrict__ bias, i64 k, i64 sigmoid, i64 normalize, i64 num_groups,
              i64 topk_groups, T scaling, i64 team, i64 rounds, i64 steps, T* spill,
              int* __restrict__ ids, T* __restrict__ weights, T* __restrict__ scores) {
  __shared__ T lists[GATE_WARPS][SHARED_LIST * WARP];
  const int lane = threadIdx.x;
  const i64 warp = i64(blockIdx.x) * GATE_WARPS + threadIdx.y;
  T* const entries = spill ? spill + warp * rounds * (steps + 2) * WARP : lists[threadIdx.y];
  const int groups = int(num_groups), group_size = int(num_experts) / groups;
  const List<T> list{entries + lane, groups, group_size, int(team), int(rounds), int(steps)};

  for (i64 t = warp; t < num_tokens; t += i64(gridDim.x) * GATE_WARPS) {
    const Token<Format> token(logits + t * num_experts, int(num_experts), sigmoid);
    list.fill(token, bias, scores ? scores + t * num_experts : nullptr);
    if (num_groups > 1) {
      list.rate_groups(token, bias != nullptr);
      list.keep_groups(int(topk_groups));
    }

    // Slot j belongs to lane j % 32, which alone reads it back.
    int* const chosen = ids + t * k;
    Offer<T, false> mine;
    bool spent = true;
    for (int slot = 0; slot < k; ++slot) {
      if (spent) mine = list.best_expert();
      const int winner = mine.winner();
      spent = winner == mine.id;
      if (spent) list[mine.entry] = barred();
      if (slot % WARP == lane) chosen[slot] = winner;
    }

    T* const weight = weights + t * k;
    T sum = 0;
    for (int slot = lane; slot < k; slot += WARP) {
      sum += weight[slot] = token.score(token.logit(chosen[slot]));
    }
    sum = warp_total(sum);
    const T divisor = normalize && sum > 0 ? sum : 1;
    for (int slot = lane; slot < k; slot += WARP) weight[slot] = weight[slot] / divisor * scaling;
  }
}
