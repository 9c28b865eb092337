// The shared memory of attend_many_heads.cu, and how its three warpgroups address it.
//
// Queries and rows lie in `swizzled` panels of 64 x 64 values: eight of latent values, then one of rotary ones. A
// tile's weights take the place of its rotary values. A part is two panels, whose values in fp8 share a scale.
#pragma once
#include "attend.cuh"
#include "unions.cuh"

static_assert(TOKENS == 1 || !CLUSTERED, "neighbours share rows only in large batches");

constexpr int THREADS = 384, WARPS = THREADS / 32, TILE = 64, PANEL_BYTES = 64 * 128, PANELS = DIM / 64 + ROPE / 64;
constexpr int ROTARY = DIM / 64, WEIGHTS = ROTARY;  // panels
constexpr int LEFT = 0, RIGHT = 1;                  // the halves of a stage
constexpr int BOTH_CONSUMERS = 1, LEFT_CONSUMER = 2, RIGHT_CONSUMER = 3;  // named barriers
constexpr u32 MANTISSA = 0x7fffff;

// An fp8 row has one factor, which puts the largest of its four ratios `scale / factor` at 128. A part whose ratio is
// under 2^-15 loses bits, and under 2^-24 all of them. Codes are widened by the ratio's power of two alone, since the
// softmax would magnify any rounding. Scales from another library leave fractions, which the logits get in fp32 and
// the values afterwards.
struct __align__(16) TileFacts {
  float log_factor[TILE];  // log2 of the factor, or -inf for a pick that is ignored
  float factor[TILE], inverse[TILE];
  float rescales[64];  // of each head's sums, before this tile is added
  u32 ratios[4][TILE], any_fraction[TILE];
  u32 masks[MASK_WORDS];

  // The ratio over its power of two, from 1 up to 2.
  DEVICE float fraction(int key, int part) const { return __uint_as_float(ratios[part][key] & MANTISSA | 0x3f800000); }
  DEVICE bool has_fractions() const {
    const uint2 pair = reinterpret_cast<const uint2*>(any_fraction)[threadIdx.x % 32];
    return FP8 && __any_sync(ALL_LANES, pair.x | pair.y);
  }
};

struct Shared {
  u8 queries[PANELS][PANEL_BYTES];
  union {
    u8 stages[2][WEIGHTS + 1][PANEL_BYTES];  // and, after a task's last tile, its output
    float split_sums[64][DIM + 8];           // at the end. The padding avoids bank conflicts
  };
  TileFacts facts[4];  // the right consumer can be two tiles behind the producer
  float query_scales[64], normalisers[64];
  float2 split_softmax[64];  // each head's base and total
  Mbarrier full[2][2], empty[2][2], weights_ready[2], queries_full, queries_empty;
  int tiles[WARPS];  // of each turn's task
  int3 of_groups[WARPS];
};

// The first value in a panel's chunk. 16 fp8 values go to the same chunk of two panels, which avoids bank conflicts.
DEVICE int dim_of(int panel, int chunk) {
  return FP8 ? panel / 2 * 128 + chunk * 16 + panel % 2 * 8 : panel * 64 + chunk * 8;
}

DEVICE uint4& chunk_at(u8* panel, int row, int chunk) {
  return *reinterpret_cast<uint4*>(panel + swizzled(row, chunk));
}

DEVICE uint4 multiply_eight(uint4 v, u32 pair) {
  return {multiply_f16(v.x, pair), multiply_f16(v.y, pair), multiply_f16(v.z, pair), multiply_f16(v.w, pair)};
}

// A warp of any role takes 16 rows of a panel.
DEVICE u32 warp_first_row(u32 thread = threadIdx.x) { return thread % 128 / 32 * 16; }
// As in wgmma's accumulators, a consumer's thread holds sums of the heads head_of(0) and head_of(1).
DEVICE int head_of(int h) { return warp_first_row() + threadIdx.x % 32 / 4 + 8 * h; }

DEVICE void rescale(float (&sums)[128], float factor0, float factor1) {
  UNROLL for (int i = 0; i < 128; ++i) sums[i] *= i % 4 < 2 ? factor0 : factor1;
}

// For work that is done once a task. The compiler would keep all that follows from threadIdx in registers throughout.
DEVICE u32 fresh_thread() { return opaque(threadIdx.x); }
