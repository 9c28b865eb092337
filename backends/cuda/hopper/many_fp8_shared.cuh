// The shared memory of attend_many_fp8.cu, and how its warpgroups address it.
#pragma once
#include "many_heads_inputs.cuh"
#include "many_heads_results.cuh"

constexpr int STAGES = 3, STAGE_BYTES = TILE * PITCH, SUMMER_THREADS = 256;
constexpr int FP8_PANELS = SCALED ? DIM / 64 : PANELS;  // of the queries, whose keys are fp8
// As in wgmma's accumulators, a thread has two rows of OWN queries. Its value i is of row i / 2 % 2 and of its query
// i / 4 * 2 + i % 2. Its queries 2 j and 2 j + 1 are the block's 8 j + 2 (lane % 4) and the next.
constexpr int OWN = QUERIES / 4;
constexpr int SCORER = 1, BOTH_SUMMERS = 2;  // named barriers

// Whether the bases moved at a tile, and then the factors for the sums so far.
struct __align__(16) Rebasing {
  float factors[QUERIES];
  int happened;
};

struct Shared {
  u8 queries[PANELS + SPLIT_ROPE][PANEL_BYTES];
  union {
    struct {
      u8 weights[2][TILE * 128];  // fp16 and `swizzled`, with a row for each key
      u8 stages[STAGES][STAGE_BYTES];
    };
    SplitSums split_sums;  // at the end
  };
  Rebasing rebasings[2];
  float query_scales[QUERIES], bases[QUERIES], of_warps[4][QUERIES], normalisers[QUERIES];
  SplitSoftmax split_softmax;
  __align__(16) const u8* rows[TILE];
  // A row's weight includes a factor, and each part of its values this fp16 ratio of the part's scale to that factor.
  // Of each 16 keys, 2 c, 2 c + 1, 2 c + 8 and 2 c + 9 lie together, since a summer's lane c takes those.
  __align__(8) u16 ratios[STAGES][4][TILE];
  u8 pickers[STAGES][TILE];  // a bit for each token for which the row counts
  Mbarrier full[STAGES], empty[STAGES], weights_ready[2], softmax_full, softmax_empty, counted;
  Counts counts;
};

// A place among the block's tiles, which are numbered on from one task to the next.
struct Cursor : Ring<STAGES> {
  DEVICE u32 tile() const { return phase * STAGES + stage; }
};

// Of a value for each query, those of this thread's queries 2 j and 2 j + 1.
DEVICE float2 pair_of(const float* values, int j, u32 quad_lane) {
  return reinterpret_cast<const float2*>(values)[4 * j + quad_lane];
}

DEVICE int own_tiles(const Shared& s, Turns turns) { return in_uniform_register(Share(s.counts, turns).tiles()); }
