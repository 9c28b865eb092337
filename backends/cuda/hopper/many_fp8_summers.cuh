// The summers of attend_many_fp8.cu. A warp takes 64 values of each row, and an MMA 16 of those from each warp.
#pragma once
#include "many_fp8_shared.cuh"
#include "wgmma.cuh"

using Sums = float[4][2 * OWN];

DEVICE void scale_sums(Sums& sums, const float* factors) {
  const u32 quad_lane = fresh_thread() % 4;
  UNROLL for (int j = 0; j < OWN / 2; ++j) {
    const float2 factor = pair_of(factors, j, quad_lane);
    UNROLL for (int i = 0; i < 16; ++i) sums[i / 4][4 * j + i % 4] *= i % 2 ? factor.y : factor.x;
  }
}

// MMA m adds 16 keys, from 16 * (m / 4) on, to sums[m % 4]. There are no registers for widening further ahead.
DEVICE void add_values(Shared& s, Cursor at, Sums& sums) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 row = shared_address(s.stages[at.stage]) + lane % 16 * PITCH + 64 * warp + lane / 16 * 16;
  const u64 weights = wgmma_descriptor(shared_address(s.weights[at.tile() % 2]));
  const uint2* own_ratios = reinterpret_cast<const uint2*>(s.ratios[at.stage][warp / 2]) + lane % 4;
  u32 codes[4];
  uint2 ratios;
  auto load = [&](int m) {  // for that MMA and the next
    ldmatrix_trans(codes, row + m / 4 * 16 * PITCH + m % 4 * 16);
    if (SCALED && m % 4 == 0) ratios = own_ratios[m];
  };
  load(0);
  UNROLL for (int m = 0; m < 16; ++m) {
    u32 values[4];
    // The transpose moves byte pairs. Regrouped, the MMA's rows r and r + 8 are values 2r and 2r + 1.
    UNROLL for (int i = 0; i < 2; ++i)
      widen_e4m3(__byte_perm(codes[m % 2 * 2 + i], 0, 0x3120), values[2 * i], values[2 * i + 1]);
    UNROLL for (int i = 0; i < 4 && SCALED; ++i) values[i] = multiply_f16(values[i], i < 2 ? ratios.x : ratios.y);
    if (m % 2 && m < 15) load(m + 1);
    wgmma_fence();
    wgmma_f16_n_major(sums[m % 4], values, wgmma_advance(weights, m / 4 * 16 * 128), true);
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
  UNROLL for (auto& each : sums) pin(each);
}

// Calls visit(query, first, pair) for each of this thread's queries. pair(m) is its values first + 16 m and the next.
template <class Visit> DEVICE void each_query(const Sums& sums, Visit visit) {
  const u32 thread = fresh_thread();
  UNROLL for (int i = 0; i < OWN; ++i) {
    auto pair = [&](int m) { return float2{sums[m][i / 2 * 4 + i % 2], sums[m][i / 2 * 4 + i % 2 + 2]}; };
    visit(i / 2 * 8 + thread % 4 * 2 + i % 2, thread / 32 * 64 + thread % 32 / 4 * 2, pair);
  }
}

DEVICE void write_output(const Params& p, Shared& s, Sums& sums, Task task) {
  scale_sums(sums, s.normalisers);
  s.softmax_empty.arrive();
  UNROLL for (auto& each : sums) decline_unless_finite(p, task, each);
  each_query(sums, [&](int query, int first, auto pair) {
    if (!task.has(p, query)) return;
    u32* to = reinterpret_cast<u32*>(task.output(p, query) + first);
    UNROLL for (int m = 0; m < 4; ++m) to[8 * m] = pack_output(pair(m).x, pair(m).y);
  });
}

// In a cluster, in place of write_output.
DEVICE void save_split(Shared& s, const Sums& sums) {
  named_sync(BOTH_SUMMERS, SUMMER_THREADS);  // the sums replace the stages
  each_query(sums, [&](int query, int first, auto pair) {
    UNROLL for (int m = 0; m < 4; ++m) reinterpret_cast<float2*>(s.split_sums[query] + first)[8 * m] = pair(m);
  });
}

DEVICE void sum_tasks(const Params& p, Shared& s, Turns turns) {
  count_tiles<SUMMER_THREADS / 32>(p, s.counts, turns);
  s.counted.arrive();
  s.counted.wait(0);
  Cursor at;
  for (int earlier = 0; turns.left; turns = turns.rest(), ++earlier) {
    Sums sums = {};
    for (int left = own_tiles(s, turns); left > 0; --left, at.advance()) {
      const Rebasing& rebasing = s.rebasings[at.tile() % 2];
      s.full[at.stage].wait(at.phase);
      s.weights_ready[at.tile() % 2].wait(at.tile() / 2);
      if (__builtin_expect(rebasing.happened, 0)) scale_sums(sums, rebasing.factors);
      UNROLL for (auto& each : sums) pin(each);
      add_values(s, at, sums);
      s.empty[at.stage].arrive();
    }
    const Task task = Turns{opaque(turns.left)}.task(p);  // found here, so that it holds no register meanwhile
    s.softmax_full.wait(earlier);
    if (CLUSTERED) save_split(s, sums), join_splits(p, s.split_sums, s.split_softmax, task);
    else write_output(p, s, sums, task);
    check_step_slot(p, task.token);
  }
}
