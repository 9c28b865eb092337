// The summers of attend_many_fp8.cu. After a tile's softmax, a warp takes 64 values of each row, and an MMA 16 of those
// from each warp.
#pragma once
#include "many_fp8_softmax.cuh"
#include "wgmma.cuh"

using Sums = float[4][2 * OWN];

DEVICE void scale_sums(Sums& sums, const float* factors) {
  const u32 quad_lane = fresh_thread() % 4;
  UNROLL for (int j = 0; j < OWN / 2; ++j) {
    const float2 factor = pair_of(factors, j, quad_lane);
    UNROLL for (int i = 0; i < 16; ++i) sums[i / 4][4 * j + i % 4] *= i % 2 ? factor.y : factor.x;
  }
}

// MMA m adds 16 keys, from 16 * (m / 4) on, to sums[m % 4]. They go two at a time, and the first two's values are
// widened before `await_weights`.
template <class Await> DEVICE void add_values(Shared& s, Cursor at, Sums& sums, Await await_weights) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 row = shared_address(s.stages[at.stage]) + lane % 16 * PITCH + 64 * warp + lane / 16 * 16;
  const u64 weights = wgmma_block_descriptor(s.weights(), COLUMN_BYTES);
  const uint2* own_ratios = reinterpret_cast<const uint2*>(s.ratios[at.stage][warp / 2]) + lane % 4;
  u32 codes[4];
  uint2 ratios;
  auto load = [&](int m) {
    ldmatrix_trans(codes, row + m / 4 * 16 * PITCH + m % 4 * 16);
    if (SCALED && m % 4 == 0) ratios = own_ratios[m];
  };
  load(0);
  UNROLL for (int first = 0; first < 16; first += 2) {
    u32 values[2][4];
    UNROLL for (int i = 0; i < 4; ++i)
      widen_transposed_e4m3(codes[i], values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
    UNROLL for (int i = 0; i < 8 && SCALED; ++i)
      values[i / 4][i % 4] = multiply_f16(values[i / 4][i % 4], i % 4 < 2 ? ratios.x : ratios.y);
    if (first < 14) load(first + 2);
    if (first == 0) await_weights();
    wgmma_fence();
    UNROLL for (int m = first; m < first + 2; ++m)
      wgmma_f16_n_major(sums[m % 4], values[m % 2], wgmma_advance(weights, m / 4 * 16 * 16), true);
    wgmma_commit();
    wgmma_wait<1>();
    if (first % 4) scheduling_barrier();  // or widening too far ahead leaves some variants no registers for their MMAs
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
  s.task_summed.arrive();
  UNROLL for (auto& each : sums) decline_unless_finite(p, task, each);
  each_query(sums, [&](int query, int first, auto pair) {
    if (!task.has(p, query)) return;
    u32* to = reinterpret_cast<u32*>(task.output(p, query) + first);
    UNROLL for (int m = 0; m < 4; ++m) to[8 * m] = pack_output(pair(m).x, pair(m).y);
  });
}

// In a cluster, in place of write_output.
DEVICE void save_split(Shared& s, const Sums& sums) {
  each_query(sums, [&](int query, int first, auto pair) {
    UNROLL for (int m = 0; m < 4; ++m) reinterpret_cast<float2*>(s.split_sums[query] + first)[8 * m] = pair(m);
  });
}

DEVICE void sum_tasks(const Params& p, Shared& s, Turns turns) {
  count_tiles<SUMMER_THREADS / 32>(p, s.counts, turns);
  s.counted.arrive();
  s.counted.wait(0);
  Cursor at;
  for (; turns.left; turns = turns.rest()) {
    Sums sums = {};
    Softmax softmax;
    for (int left = own_tiles(s, turns); left > 0; --left, at.advance()) {
      s.logits_full.wait(at.tile());  // and so the scorer has seen the stage full and scaled
      const bool moves = softmax.weigh(s, at);
      add_values(s, at, sums, [&] {
        fence_async_proxy();
        const bool moved = named_any(BOTH_SUMMERS, SUMMER_THREADS, moves);
        if (__builtin_expect(moved, 0)) scale_sums(sums, s.rescales);
        UNROLL for (auto& each : sums) pin(each);
      });
      if (WEIGHTS_IN_PLACE) s.logits_empty.arrive();
      s.empty[at.stage].arrive();
    }
    const Task task = Turns{opaque(turns.left)}.task(p);  // found here, so that it holds no register meanwhile
    s.task_summed.wait(1);  // the last task's normalisers have been read
    softmax.publish(p, s, task);
    s.task_summed.arrive();
    s.task_summed.wait(0);  // and in a cluster, the sums may replace the stages
    if (CLUSTERED) save_split(s, sums), join_splits(p, s.split_sums, s.split_softmax, task);
    else write_output(p, s, sums, task);
    check_step_slot(p, task.token);
  }
}
