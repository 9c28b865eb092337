// How the consumers of attend_many_heads.cu turn a task's sums into its output.
#pragma once
#include "many_heads_tasks.cuh"

constexpr int HALF_BYTES = DIM, OUTPUT_PITCH = HALF_BYTES + 16;  // of a head's output. The padding avoids bank conflicts

// Of this thread's two heads. Each lane of a quad has a term of the totals.
struct Softmax {
  float base[2] = {NO_BASE, NO_BASE}, total[2] = {};
};

DEVICE void publish_softmax(const Params& p, Shared& s, Task task, const Softmax& softmax) {
  UNROLL for (int h = 0; h < 2; ++h) {
    const int row = head_of(h);
    const float base = softmax.base[h], total = lanes_sum<1, 2>(softmax.total[h]);
    if (threadIdx.x % 4 > 0) continue;
    if (CLUSTERED) {
      s.split_softmax[row] = {base, total};
      continue;
    }
    s.normalisers[row] = task.has(p, row) ? normaliser(p, task.head_at(row), base, total) : 0;
    if (task.has(p, row)) write_lse(p, task.token_at(row), task.head_at(row), base, total);
  }
}

// Each consumer's half of the output passes in turn through the right half of the last tile's stage, from which TMA
// stores it. The left consumer, and the left half, meanwhile go on to the next task.
DEVICE void write_output(const Params& p, Shared& s, float (&sums)[128], Task task, int last_tile, int half) {
  rescale(sums, s.normalisers[head_of(0)], s.normalisers[head_of(1)]);
  if (TOKENS > 1) {  // a weight of 0 does not cancel a NaN in a neighbour's row, so the tokens are then taken alone
    float probe = 0;
    UNROLL for (float sum : sums) probe = fmaf(sum, 0, probe);
    if (probe != 0) groups(p)[task.token / TOKENS].served = 0;
  }
  const u32 thread = fresh_thread(), row = warp_first_row(thread) + thread % 16;
  const u32 own = shared_address(s.stages[last_tile % 2][4]) + row * OUTPUT_PITCH;
  auto stage = [&] {
    const u32 first = own + 2 * dim_of(0, thread % 32 / 16);
    UNROLL for (int k = 0; k < 16; ++k) {
      u32 packed[4];
      UNROLL for (int i = 0; i < 4; ++i) packed[i] = pack_output(sums[8 * k + 2 * i], sums[8 * k + 2 * i + 1]);
      stmatrix(first + 2 * dim_of(k / 4, 2 * (k % 4)), packed);
    }
    fence_async_proxy();
  };
  auto store = [&](int staged) {
    if (thread % 32 < 16 && task.has(p, row)) tma_store(task.output(p, row) + staged * DIM / 2, own, HALF_BYTES);
  };
  if (half == LEFT) stage();
  named_sync_across_branches(BOTH_CONSUMERS, 256);
  if (half == LEFT) return;
  store(LEFT);
  tma_wait_until_read();
  __syncwarp();
  stage();
  __syncwarp();
  store(RIGHT);
}

// For a task with no tile, which has had no stage.
DEVICE void write_zeros(const Params& p, Task task) {
  const u32 thread = fresh_thread();
  UNROLL_BY(1) for (int first = 0; first < 64; first += 4) {
    const int row = first + thread / 64;
    if (task.has(p, row)) reinterpret_cast<uint4*>(task.output(p, row))[thread % 64] = {};
  }
}

// The right consumer hands that half back.
DEVICE void release_output(Shared& s, int last_tile) {
  tma_wait_until_read();
  s.empty[last_tile % 2][RIGHT].arrive();
}

// In place of write_output. The cluster's consumer warps take the heads in turn, and sum each over the blocks.
DEVICE void join_splits(const Params& p, Shared& s, float (&sums)[128], Task task, int half) {
  const auto [token, first_head] = task;
  UNROLL for (int i = 0; i < 128; i += 2) {
    float* chunk = s.split_sums[head_of(i / 2 % 2)] + dim_of(4 * half + i / 32, i / 4 % 8);
    reinterpret_cast<float2*>(chunk)[threadIdx.x % 4] = {sums[i], sums[i + 1]};
  }
  cluster_sync();
  const int lane = threadIdx.x % 32, splits = cluster_size(), heads = min(64, int(p.heads) - first_head);
  for (int row = threadIdx.x / 32 * splits + cluster_rank(); row < heads; row += 8 * splits) {
    const float2 softmax = lane < splits ? in_block(s.split_softmax[row], lane) : float2{NO_BASE, 0};
    const float base = lanes_max<1, 16>(softmax.x), weight = exp2_fast(softmax.x - base);
    const float total = lanes_sum<1, 16>(weight * softmax.y);
    float4 joined[4] = {};
    UNROLL_BY(2) for (int split = 0; split < splits; ++split) {
      const float4* theirs = reinterpret_cast<const float4*>(in_block(s.split_sums[row], split));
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
