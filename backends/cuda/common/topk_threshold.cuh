// How topk.cu estimates, from a sample of a row, a threshold that a few more than k scores pass.
#pragma once
#include "topk_shared.cuh"

// The n-th largest value, counted from 0, among each LANES lanes. A bitonic sort finds it.
template <int LANES> DEVICE float lanes_nth_largest(float x, int n) {
  UNROLL for (int size = 2; size <= LANES; size *= 2) {
    UNROLL for (int bit = size / 2; bit > 0; bit /= 2) {
      const float other = __shfl_xor_sync(ALL_LANES, x, bit == size / 2 ? size - 1 : bit);
      x = threadIdx.x & bit ? fminf(x, other) : fmaxf(x, other);
    }
  }
  return __shfl_sync(ALL_LANES, x, n);
}

// The largest `own` of this thread and its like in the cluster's other blocks. An exchange of counts parts two calls.
DEVICE float best_of_cluster(Block& block, float own, int blocks) {
  Shared& s = block.s;
  if (threadIdx.x == 0) s.samples_landed.arrive_expecting(4 * THREADS * blocks);
  for (int to = 0; to < blocks; ++to)
    DsmemPeer(to, s.samples_landed).send(s.samples[cluster_rank()][threadIdx.x], __float_as_int(own));
  s.samples_landed.receive(block.samplings++);
  float best = NEG_INF;
  for (int from = 0; from < blocks; ++from) best = fmaxf(best, __int_as_float(s.samples[from][threadIdx.x]));
  return best;
}

DEVICE u32 scrambled(u32 n) { return n * n * 0x9e3779b1u; }

struct Threshold {
  float value;
  bool tied;  // whether the cut may lie among scores that equal it
};

// Each thread takes the best of several scores from all over the row: so many that about half of the threads should
// pass the threshold. It is then a quantile of a warp, whatever the scores' distribution. Every block gets the same
// one. Scattered loads are slow, so where they take more than one batch a cluster's blocks share them out.
struct Sample {
  static constexpr int BATCH = 3;
  const Row& row;
  int skipped, loads, last, sharers;
  u32 place;  // within a stride, of 2^32
  float stride;
  float4 batch[BATCH];

  DEVICE Sample(const Row& row, int draw, int blocks) : row(row) {
    skipped = -row.misalignment() & 3;  // scores before the first 16-byte boundary
    last = (row.length - skipped) / 4 - 1;
    loads = u32(row.length) / 22000 + 1;
    stride = __fdividef(last + 1, loads);
    // A scrambled place within each stratum, and a shift for each load, make a periodic row look typical.
    const u32 seed = threadIdx.x + THREADS * draw;
    const u32 stratum = threadIdx.x % 32 * WARPS + threadIdx.x / 32;  // spreads each warp over the whole stride
    place = stratum * (0x80000000u / THREADS * 2) + scrambled(seed) / THREADS;
    sharers = CLUSTER > 1 && loads > BATCH ? blocks : 1;
  }

  DEVICE void load(int first) {
    UNROLL for (int i = 0; i < BATCH; ++i) {
      batch[i] = {NEG_INF, NEG_INF, NEG_INF, NEG_INF};
      const int own = (first + i) * sharers + (sharers > 1 ? cluster_rank() : 0);
      if (own >= loads) continue;
      const int vector = min(last, int((own + (place + scrambled(own)) * 0x1p-32f) * stride));
      batch[i] = __ldcg(reinterpret_cast<const float4*>(row.scores + row.position_of(skipped + 4 * vector)));
    }
  }

  // A score that about `share` of the row exceeds. The first batch has been loaded.
  DEVICE Threshold estimate(Block& block, float share) {
    float4 best = {NEG_INF, NEG_INF, NEG_INF, NEG_INF};
    for (int first = BATCH;; first += BATCH) {
      UNROLL for (float4 v : batch)
        best = {fmaxf(best.x, v.x), fmaxf(best.y, v.y), fmaxf(best.z, v.z), fmaxf(best.w, v.w)};
      if (first * sharers >= loads) break;
      load(first);
    }
    // Adjacent keys often score alike, so they go to different lanes.
    auto of_lane = [](float x, int flip) { return __shfl_xor_sync(ALL_LANES, x, flip); };
    float own = fmaxf(fmaxf(best.x, of_lane(best.y, 8)), fmaxf(of_lane(best.z, 16), of_lane(best.w, 24)));
    const bool single = share > 0.25f;  // the best of four would nearly always pass
    if (single) own = best.x;
    if (sharers > 1) own = best_of_cluster(block, own, sharers);
    const float passing = 1 - __powf(1 - fminf(share, 0.9f), single ? loads : 4 * loads);
    const float quantile = lanes_nth_largest<32>(own, min(31, int(32.3f * passing)));
    const float quantiles = __uint_as_float(block.of_warps(__float_as_uint(quantile)));
    const float median = __fadd_rn(lanes_nth_largest<WARPS>(quantiles, WARPS / 2 - 1), 0.0f);  // never -0.0
    return {median, __popc(__ballot_sync(ALL_LANES, quantiles == median)) > 32 / WARPS};  // in more than one warp
  }
};
