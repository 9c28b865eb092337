// The scorer of attend_many_fp8.cu, which turns a tile's keys into weights. Its warps share each query's base.
#pragma once
#include "many_fp8_keys.cuh"
#include "many_fp8_queries.cuh"

using Totals = float[OWN];        // this thread's terms of them
using Weights = u32[OWN / 4][4];  // as stmatrix takes them

// Leaves in `of_warps` each warp's reduced(i), which is of the thread's query i.
template <class Reduced> DEVICE void gather_from_warps(Shared& s, Reduced reduced) {
  const u32 thread = fresh_thread() % 128;
  UNROLL for (int j = 0; j < OWN / 2; ++j) {
    const float2 pair = {reduced(2 * j), reduced(2 * j + 1)};
    if (thread % 32 < 4) reinterpret_cast<float2*>(s.of_warps[thread / 32])[4 * j + thread % 4] = pair;
  }
  named_sync(SCORER, 128);
}

DEVICE void rebase(Shared& s, Rebasing& rebasing, const Logits& logits, Totals& totals) {
  gather_from_warps(s, [&](int i) {
    return lanes_max<4, 16>(fmaxf(logits[i / 2 * 4 + i % 2], logits[i / 2 * 4 + i % 2 + 2]));
  });
  if (const int query = fresh_thread() % 128; query < QUERIES) {
    float moved = s.bases[query];
    UNROLL for (int warp = 0; warp < 4; ++warp) moved = fmaxf(moved, s.of_warps[warp][query] - LEVEL);
    rebasing.factors[query] = exp2_fast(s.bases[query] - moved);
    s.bases[query] = moved;
  }
  named_sync(SCORER, 128);
  const u32 quad_lane = fresh_thread() % 4;
  UNROLL for (int j = 0; j < OWN / 2; ++j) {
    const float2 factor = pair_of(rebasing.factors, j, quad_lane);
    totals[2 * j] *= factor.x;
    totals[2 * j + 1] *= factor.y;
  }
}

// Returns whether any of them is past the headroom.
DEVICE bool find_weights(const Shared& s, const Offsets& own, const Key (&keys)[2], const Logits& logits,
                         Weights& weights, Totals& totals) {
  u32 largest = 0;
  UNROLL for (int i = 0; i < 2 * OWN; i += 2) {
    const float2 base = pair_of(s.bases, i / 4, own.quad_lane);
    const float a = exp2_fast(logits[i] - base.x), b = exp2_fast(logits[i + 1] - base.y);
    totals[i / 4 * 2] = fmaf(a, keys[i / 2 % 2].inverse, totals[i / 4 * 2]);
    totals[i / 4 * 2 + 1] = fmaf(b, keys[i / 2 % 2].inverse, totals[i / 4 * 2 + 1]);
    largest = max_f16(largest, weights[i / 8][i / 2 % 4] = pack_f16(a, b));
  }
  return fmaxf(f16_low(largest), f16_high(largest)) > float(1 << int(HEADROOM));
}

// Past a task's first tile the bases seldom move. So the weights are worked out at once, and again if they have to.
DEVICE void weigh(Shared& s, const Offsets& own, Cursor at, const Key (&keys)[2], Logits& logits, Weights& weights,
                  Totals& totals) {
  // The summers have finished with this tile's buffers once they have handed back the stage before the last.
  Mbarrier& spent = s.empty[(at.stage + 1) % STAGES];
  const int spent_phase = at.phase - (at.stage < 2);
  const bool is_spent = spent.test(spent_phase);
  const u32 pickers[2] = {s.pickers[at.stage][own.key], s.pickers[at.stage][own.key + 8]};
  UNROLL for (int i = 0; i < 2 * OWN; ++i) {
    const float2 scale = pair_of(s.query_scales, i / 4, own.quad_lane);
    const bool picked = pickers[i / 2 % 2] >> (i / 4 * 8 / HEAD_ROWS) & 1;
    logits[i] = fmaf(logits[i], i % 2 ? scale.y : scale.x, picked ? keys[i / 2 % 2].log_factor : NEG_INF);
  }
  Totals tried;
  UNROLL for (int i = 0; i < OWN; ++i) tried[i] = totals[i];
  const bool too_large = named_any(SCORER, 128, find_weights(s, own, keys, logits, weights, tried));
  if (!__all_sync(ALL_LANES, is_spent)) spent.wait(spent_phase);
  Rebasing& rebasing = s.rebasings[at.tile() % 2];
  if (__builtin_expect(too_large, 0)) {
    rebase(s, rebasing, logits, totals);
    find_weights(s, own, keys, logits, weights, totals);
  } else {
    UNROLL for (int i = 0; i < OWN; ++i) totals[i] = tried[i];
  }
  if (own.weights == 0) rebasing.happened = too_large;  // one thread
}

DEVICE void score_tiles(Shared& s, Cursor& at, int tiles, Totals& totals) {
  const Offsets own;
  const u32 first = at.tile(), stop = first + tiles;
  auto hand_over = [&](u32 tile) {
    fence_async_proxy();
    s.weights_ready[tile % 2].arrive();
  };
  FirstCodes codes;
  s.full[at.stage].wait(at.phase);
  read_first_codes(s, own, at.stage, codes);
  while (at.tile() < stop) {
    Key keys[2];
    Logits logits;
    Weights weights;
    multiply_keys(s, own, at.stage, codes, keys, logits, [&] {
      if (at.tile() > first) hand_over(at.tile() - 1);
    });
    weigh(s, own, at, keys, logits, weights, totals);
    const Cursor done = at;
    at.advance();
    if (at.tile() < stop) s.full[at.stage].wait(at.phase);
    read_first_codes(s, own, at.tile() < stop ? at.stage : done.stage, codes);
    const u32 buffer = shared_address(s.weights[done.tile() % 2]);
    UNROLL for (int i = 0; i < OWN / 4; ++i) stmatrix(buffer + (own.weights ^ 32 * i), weights[i]);
  }
  hand_over(stop - 1);
}

// `earlier` counts the block's tasks.
DEVICE void publish_softmax(const Params& p, Shared& s, Task task, const Totals& totals, int earlier) {
  gather_from_warps(s, [&](int i) { return lanes_sum<4, 16>(totals[i]); });
  s.softmax_empty.wait(earlier - 1);
  if (const int query = fresh_thread() % 128; query < QUERIES) {
    const float total = s.of_warps[0][query] + s.of_warps[1][query] + s.of_warps[2][query] + s.of_warps[3][query];
    if (CLUSTERED) s.split_softmax[query] = {s.bases[query], total};
    else s.normalisers[query] = finish_softmax(p, task, query, s.bases[query], total);
  }
  s.softmax_full.arrive();
  named_sync(SCORER, 128);  // the next task's queries reset the bases
}

DEVICE void score_tasks(const Params& p, Shared& s, Turns turns) {
  Cursor at;
  copy_queries(p, s.queries[0], turns.task(p));
  for (int earlier = 0; turns.left; turns = turns.rest(), ++earlier) {
    convert_queries(p, s);
    s.counted.wait(0);
    Totals totals = {};
    if (const int tiles = own_tiles(s, turns)) score_tiles(s, at, tiles, totals);
    // The tasks are found here, so that they hold no register meanwhile.
    if (turns.rest().left) copy_queries(p, s.queries[0], Turns{opaque(turns.left)}.rest().task(p));
    publish_softmax(p, s, Turns{opaque(turns.left)}.task(p), totals, earlier);
  }
  if (CLUSTERED) cluster_sync();  // the first of join_splits, after which other blocks read this one's softmax
}
