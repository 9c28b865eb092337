// How the kernels for many heads finish a task: alone, or in a small batch by joining a cluster's sums through DSMEM.
#pragma once
#include "many_heads_tasks.cuh"

// Writes a query's lse, and returns its normaliser.
DEVICE float finish_softmax(const Params& p, Task task, int query, float base, float total) {
  if (!task.has(p, query)) return 0;
  const float factor = normaliser(p, task.head_at(query), base, total);
  write_lse(p, task.token_at(query), task.head_at(query), base, total);
  return factor;
}

// Leaves in the block's shared memory what a query's sums wait for: its normaliser, or in a cluster its own softmax.
template <class Shared>
DEVICE void record_softmax(const Params& p, Shared& s, Task task, int query, float base, float total) {
  if (CLUSTERED) s.split_softmax[query] = {base, total};
  else s.normalisers[query] = finish_softmax(p, task, query, base, total);
}

// A weight of 0 does not cancel a NaN in a neighbour's row, so the tokens are then taken alone.
template <int N> DEVICE void decline_unless_finite(const Params& p, Task task, const float (&sums)[N]) {
  if (TOKENS == 1) return;
  float probe = 0;
  UNROLL for (float sum : sums) probe = fmaf(sum, 0, probe);
  if (probe != 0) groups(p)[task.token / TOKENS].served = 0;
}

using SplitSums = float[QUERIES][DIM + 8];  // the padding avoids bank conflicts
using SplitSoftmax = float2[QUERIES];       // each head's base and total

// For each block's first 8 warps, once the others have ended or will. They take the heads in turn, and sum each over
// the blocks.
DEVICE void join_splits(const Params& p, const SplitSums& sums, const SplitSoftmax& softmaxes, Task task) {
  const auto [token, first_head] = task;
  cluster_sync();
  const int lane = threadIdx.x % 32, splits = cluster_size(), heads = min(QUERIES, int(p.heads) - first_head);
  for (int row = threadIdx.x / 32 * splits + cluster_rank(); row < heads; row += 8 * splits) {
    const float2 softmax = lane < splits ? in_block(softmaxes[row], lane) : float2{NO_BASE, 0};
    const float base = lanes_max<1, 16>(softmax.x), weight = exp2_fast(softmax.x - base);
    const float total = lanes_sum<1, 16>(weight * softmax.y);
    float4 joined[4] = {};
    UNROLL_BY(2) for (int split = 0; split < splits; ++split) {
      const float4* theirs = reinterpret_cast<const float4*>(in_block(sums[row], split));
      const float w = __shfl_sync(ALL_LANES, weight, split);
      UNROLL for (int i = 0; i < 4; ++i) {
        const float4 v = theirs[32 * i + lane], j = joined[i];
        joined[i] = {fmaf(v.x, w, j.x), fmaf(v.y, w, j.y), fmaf(v.z, w, j.z), fmaf(v.w, w, j.w)};
      }
    }
    const int head = first_head + row;
    const float share = normaliser(p, head, base, total);
    uint2* to = reinterpret_cast<uint2*>(p.out + token * p.out_token_stride + head * p.out_head_stride);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float4 j = joined[i];
      to[32 * i + lane] = {pack_output(j.x * share, j.y * share), pack_output(j.z * share, j.w * share)};
    }
    if (lane == 0) write_lse(p, token, head, base, total);
  }
  cluster_sync();  // a block's memory ends with it
}
