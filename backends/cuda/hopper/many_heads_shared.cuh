// The shared memory of attend_many_heads.cu, and how its three warpgroups address it.
//
// Queries and rows lie in `swizzled` panels of 64 x 64 values: eight of latent values, then one of rotary ones. A
// tile's weights take the place of its rotary values.
#pragma once
#include "many_heads_inputs.cuh"
#include "many_heads_results.cuh"

static_assert(QUERIES == 64, "they are an MMA's rows");

constexpr int WEIGHTS = DIM / 64;                     // a panel
constexpr int LEFT = 0, RIGHT = 1;                    // the halves of a stage
constexpr int BOTH_CONSUMERS = 1, LEFT_CONSUMER = 2;  // named barriers

struct __align__(16) TileFacts {
  float biases[TILE];  // of each key's logits: 0, or -inf for a pick that is ignored
  float rescales[64];  // of each head's sums, before this tile is added
  u32 masks[MASK_WORDS];
};

struct Shared {
  u8 queries[PANELS][PANEL_BYTES];
  union {
    u8 stages[2][WEIGHTS + 1][PANEL_BYTES];  // and, after a task's last tile, its output
    SplitSums split_sums;                    // at the end
  };
  TileFacts facts[4];  // the right consumer can be two tiles behind the producer
  float normalisers[64];
  SplitSoftmax split_softmax;
  Mbarrier full[2][2], empty[2][2], weights_ready[2], queries_full, queries_empty;
  // Not a named barrier, across which racecheck reports hazards.
  Mbarrier task_summed;
  Counts counts;
};

// A warp of any role takes 16 rows of a panel.
DEVICE u32 warp_first_row(u32 thread = threadIdx.x) { return thread % 128 / 32 * 16; }
// As in wgmma's accumulators, a consumer's thread holds sums of the heads head_of(0) and head_of(1).
DEVICE int head_of(int h) { return warp_first_row() + threadIdx.x % 32 / 4 + 8 * h; }

DEVICE void rescale(float (&sums)[128], float factor0, float factor1) {
  UNROLL for (int i = 0; i < 128; ++i) sums[i] *= i % 4 < 2 ? factor0 : factor1;
}
