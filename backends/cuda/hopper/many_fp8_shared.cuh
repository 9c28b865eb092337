// The shared memory of attend_many_fp8.cu, and how its warpgroups address it.
#pragma once
#include "many_heads_inputs.cuh"
#include "many_heads_results.cuh"

constexpr int STAGES = 3, STAGE_BYTES = TILE * PITCH, SUMMER_THREADS = 256;
constexpr int FP8_PANELS = SCALED ? DIM / 64 : PANELS;  // of the queries, whose keys are fp8
// As in wgmma's accumulators, a thread has two rows of OWN queries. Its value i is of row i / 2 % 2 and of its query
// i / 4 * 2 + i % 2. Its queries 2 j and 2 j + 1 are the block's 8 j + 2 (lane % 4) and the next.
constexpr int OWN = QUERIES / 4;
// A tile's fp16 weights lie in columns of 8 queries, with 16 bytes for each key. Where the queries' extra panel leaves
// them no room, each column replaces its own logits, and the scorer waits longer.
constexpr bool WEIGHTS_IN_PLACE = SPLIT_ROPE && QUERIES == 64;
constexpr int COLUMN_BYTES = 16 * (WEIGHTS_IN_PLACE ? 128 : TILE);
constexpr int SCORER = 1, BOTH_SUMMERS = 2;  // named barriers

// Of two keys that lie 8 apart. The logarithm is -inf for a pick that is ignored.
struct __align__(16) KeyFactors {
  float2 log, inverse;
};

struct Shared {
  u8 queries[PANELS + SPLIT_ROPE][PANEL_BYTES];
  union {
    struct {
      u8 own_weights[WEIGHTS_IN_PLACE ? 128 : QUERIES / 8 * COLUMN_BYTES];
      float4 logits[QUERIES / 8][128];  // of each 8 queries, as the scorer's threads hold them
      u8 stages[STAGES][STAGE_BYTES];
    };
    SplitSums split_sums;  // at the end
  };
  __align__(8) float query_scales[QUERIES], rescales[QUERIES], normalisers[QUERIES];
  SplitSoftmax split_softmax;
  __align__(16) const u8* rows[TILE];
  // A row's weight includes a factor, and each part of its values this fp16 ratio of the part's scale to that factor.
  // Of each 16 keys, 2 c, 2 c + 1, 2 c + 8 and 2 c + 9 lie together, since a summer's lane c takes those.
  __align__(8) u16 ratios[STAGES][4][TILE];
  KeyFactors key_factors[STAGES][TILE / 2];
  u8 pickers[STAGES][TILE];  // a bit for each token for which the row counts
  Mbarrier full[STAGES], scaled[STAGES], empty[STAGES], logits_full, logits_empty, counted;
  Mbarrier task_summed;  // not a named barrier, across which racecheck reports hazards
  Counts counts;

  DEVICE u32 weights() const { return WEIGHTS_IN_PLACE ? shared_address(logits) : shared_address(own_weights); }
};

// A place among the block's tiles, which are numbered on from one task to the next.
struct Cursor : Ring<STAGES> {
  DEVICE u32 tile() const { return phase * STAGES + stage; }
};

// These replace a row's scales. Step i takes a sum from the scale of part i to that of part i + 2, or to none.
DEVICE float4& steps_of(Shared& s, int stage, u32 key) {
  return *reinterpret_cast<float4*>(s.stages[stage] + key * PITCH + SCALES_AT);
}

// Of a value for each query, those of this thread's queries 2 j and 2 j + 1.
DEVICE float2 pair_of(const float* values, int j, u32 quad_lane) {
  return reinterpret_cast<const float2*>(values)[4 * j + quad_lane];
}

DEVICE int own_tiles(const Shared& s, Turns turns) { return in_uniform_register(Share(s.counts, turns).tiles()); }
