// How the consumers of attend_many_heads.cu turn a task's sums into its output.
#pragma once
#include "many_heads_softmax.cuh"

constexpr int OUTPUT_BYTES = 2 * DIM, OUTPUT_PITCH = OUTPUT_BYTES + 16;  // of a head. The padding avoids bank conflicts

DEVICE void publish_softmax(const Params& p, Shared& s, Task task, const Softmax& softmax) {
  UNROLL for (int h = 0; h < 2; ++h) {
    const int row = head_of(h);
    const float base = softmax.base[h], total = lanes_sum<1, 2>(softmax.total[h]);
    if (threadIdx.x % 4 > 0) continue;
    record_softmax(p, s, task, row, base, total);
  }
}

// The output passes through the last tile's stage, from which the right consumer has TMA store it. The left consumer
// meanwhile goes on to the next task.
DEVICE void write_output(const Params& p, Shared& s, float (&sums)[128], Task task, int last_tile, int half) {
  rescale(sums, s.normalisers[head_of(0)], s.normalisers[head_of(1)]);
  decline_unless_finite(p, task, sums);
  const u32 thread = fresh_thread(), row = warp_first_row(thread) + thread % 16;
  const u32 own = shared_address(s.stages[last_tile % 2]) + row * OUTPUT_PITCH;
  UNROLL for (int k = 0; k < 16; ++k) {
    u32 packed[4];
    UNROLL for (int i = 0; i < 4; ++i) packed[i] = pack_output(sums[8 * k + 2 * i], sums[8 * k + 2 * i + 1]);
    stmatrix(own + half * OUTPUT_BYTES / 2 + thread % 32 / 16 * 16 + 32 * k, packed);
  }
  fence_async_proxy();
  named_sync_across_branches(BOTH_CONSUMERS, 256);
  if (half == RIGHT && thread % 32 < 16 && task.has(p, row)) tma_store(task.output(p, row), own, OUTPUT_BYTES);
}

// For a task with no tile, which has had no stage.
DEVICE void write_zeros(const Params& p, Task task) {
  const u32 thread = fresh_thread();
  UNROLL_BY(1) for (int first = 0; first < 64; first += 4) {
    const int row = first + thread / 64;
    if (task.has(p, row)) reinterpret_cast<uint4*>(task.output(p, row))[thread % 64] = {};
  }
}

// The right consumer hands that stage back.
DEVICE void release_output(Shared& s, int last_tile) {
  tma_wait_until_read();
  UNROLL for (Mbarrier& half : s.empty[last_tile % 2]) half.arrive();
}

// In a cluster, in place of write_output.
DEVICE void save_split(Shared& s, float (&sums)[128], int half) {
  UNROLL for (int i = 0; i < 128; i += 2) {
    float* chunk = s.split_sums[head_of(i / 2 % 2)] + DIM / 2 * half + i / 4 * 8;
    reinterpret_cast<float2*>(chunk)[threadIdx.x % 4] = {sums[i], sums[i + 1]};
  }
}
