// The shared memory of topk.cu, what a block does with it together, and the row that it reads.
#pragma once
#include "tokens.cuh"

constexpr int WARPS = THREADS / 32, BINS = 4 * THREADS, SPAN = 1024, ROUND = WARPS * SPAN;
// ITEMS is odd, which avoids bank conflicts. AIM lies about as many of the sample's deviations from k as from CAPACITY.
constexpr int ITEMS = 4096 / THREADS + 1, CAPACITY = ITEMS * THREADS, AIM = 2950, SAMPLED_ATTEMPTS = 3;
static_assert(MAX_K <= CAPACITY, "the picks must fit");

struct Shared {
  float spans[WARPS][STAGES][SPAN];
  Mbarrier landed[WARPS][STAGES];
  union {
    uint2 candidates[CAPACITY];  // a score's bits and its position
    u32 short_row[CAPACITY];     // sort keys
    int picks[CAPACITY];
  };
  __align__(16) int bins[BINS + 1];  // zero between histograms, but for the last, which is never read
  u32 of_warps[2][WARPS];
  int4 cut_bin;  // its number, the items above it, and those in it
  int counts[2][CLUSTER];
  union {
    int samples[CLUSTER][THREADS];
    int runs[MAXIMA ? MAX_K + 1 : 1];  // of a gathered row, which no cluster shares
  };
  Mbarrier samples_landed, counts_landed[2], lists_landed;
};

// Unsigned sort keys, which order as the scores do. Adding zero makes -0.0 equal 0.0.
DEVICE u32 sort_key(float score) {
  const u32 bits = __float_as_uint(__fadd_rn(score, 0.0f));
  return bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}

// What all threads of a block do together.
struct Block {
  Shared& s;
  int turn = 0;                   // two buffers, so that one barrier a call is enough
  Ring<STAGES> filling, reading;  // this warp's spans
  int samplings = 0, exchanges = 0, joins = 0;

  // Lane w gets the value of lane 31 of warp w % WARPS.
  DEVICE u32 of_warps(u32 value) {
    u32* values = s.of_warps[turn ^= 1];
    if (threadIdx.x % 32 == 31) values[threadIdx.x / 32] = value;
    __syncthreads();
    return values[threadIdx.x % WARPS];
  }

  // `total` plus the values of the threads before this one. Then all values are added to `total`.
  DEVICE int running_sum(int value, int& total) {
    const int lane = threadIdx.x % 32;
    int sum = value;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      asm volatile("{ .reg .s32 v; .reg .pred p; shfl.sync.up.b32 v|p, %0, %1, 0, -1; @p add.s32 %0, %0, v; }"
                   : "+r"(sum)
                   : "r"(distance));
    }
    const int theirs = of_warps(sum);
    const int before = total + __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? theirs : 0) + sum - value;
    total += __reduce_add_sync(ALL_LANES, lane < WARPS ? theirs : 0);
    return before;
  }
};

struct Row {
  const float* scores;
  int length;
  Mask mask;   // read only for trees
  bool spent;  // whether its scores are probably in L2, and nothing else will read them
  bool gathered;  // whether it stands for those of a longer row's runs that `Shared::runs` lists

  DEVICE int position_of(u32 i) const {
    return gathered ? dynamic_shared<Shared>().runs[i / SCORE_RUN] * SCORE_RUN + i % SCORE_RUN : i;
  }
  DEVICE bool hides(int position) const { return TREES && position >= mask.prefix && !mask.sees(position); }
  DEVICE float score_at(int position) const { return position < length ? __ldcg(scores + position_of(position)) : NEG_INF; }
  // 0 for a score that is never picked.
  DEVICE u32 key_of(float score, int position) const { return score > NEG_INF && !hides(position) ? sort_key(score) : 0; }
  DEVICE int misalignment() const { return reinterpret_cast<u64>(scores) / 4 % 4; }
};
