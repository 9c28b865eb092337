// How attend_many_heads.cu gets a task's queries. Eight threads share a row, and each takes a chunk of each panel.
#pragma once
#include "many_heads_tasks.cuh"

// That of an MMA's row. A row that the task lacks repeats one that it has.
struct Query {
  const u16 *nope, *rope;

  DEVICE Query(const Params& p, Task task, int row) {
    const int head = min(task.head_at(row), int(p.heads) - 1);
    const int token = TOKENS > 1 ? min(task.token_at(row), int(p.limit) - 1) : task.token;
    nope = p.q_nope + token * p.nope_token_stride + head * p.nope_head_stride;
    rope = p.q_rope + token * p.rope_token_stride + head * p.rope_head_stride;
  }

  DEVICE const u16* chunk_at(int panel, int chunk) const {
    return panel < ROTARY ? nope + dim_of(panel, chunk) : rope + 8 * chunk;
  }
};

// With 16-bit rows, the right consumer copies a block's first, and the producer the others, as soon as the task before
// has its last logits. `earlier` counts the block's tasks that had tiles.
DEVICE void copy_queries(const Params& p, Shared& s, Task task, int earlier) {
  const u32 thread = fresh_thread() % 128, chunk = thread % 8;
  s.queries_empty.wait(earlier - 1);
  UNROLL_BY(1) for (int row = thread / 8; row < 64; row += 16) {
    const Query query(p, task, row);
    UNROLL for (int panel = 0; panel < PANELS; ++panel)
      cp_async16(shared_address(s.queries[panel]) + swizzled(row, chunk), query.chunk_at(panel, chunk));
  }
  s.queries_full.arrive_after_cp_async();
}

// With fp8 rows, they change type on their way, so they pass through the consumers' registers when their task starts.
DEVICE void convert_queries(const Params& p, Shared& s, Task task) {
  const u32 thread = TOKENS > 1 ? fresh_thread() : threadIdx.x;
  const int chunk = thread % 8;
  uint4 q[2][PANELS];
  UNROLL for (int i = 0; i < 2; ++i) {
    const Query query(p, task, 32 * i + thread / 8);
    UNROLL for (int panel = 0; panel < PANELS; ++panel)
      q[i][panel] = *reinterpret_cast<const uint4*>(query.chunk_at(panel, chunk));
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    const int row = 32 * i + thread / 8;
    if constexpr (FP8 && !HALF) {
      QueryScale scale;
      UNROLL for (int panel = 0; panel < 8; ++panel) {
        const uint4 v = q[i][panel];
        const u32 pairs[4] = {v.x, v.y, v.z, v.w};
        UNROLL for (u32 pair : pairs) scale.include(pair);
      }
      scale.settle<8>();
      UNROLL for (int panel = 0; panel < 8; ++panel) {
        const uint4 v = q[i][panel];
        q[i][panel] = {scale.to_f16(v.x), scale.to_f16(v.y), scale.to_f16(v.z), scale.to_f16(v.w)};
      }
      if (chunk == 0) s.query_scales[row] = scale.down;
    }
    if constexpr (SPLIT_ROPE) {
      const uint4 v = q[i][PANELS - 1];
      q[i][PANELS - 1] = {leading_bf16(v.x), leading_bf16(v.y), leading_bf16(v.z), leading_bf16(v.w)};
    }
    UNROLL for (int panel = 0; panel < PANELS; ++panel) chunk_at(s.queries[panel], row, chunk) = q[i][panel];
  }
  fence_async_proxy();
  named_sync_across_branches(BOTH_CONSUMERS, 256);
}

// A warpgroup brings a task's queries and picks into L2.
DEVICE void prefetch_task(const Params& p, Task task, u32 thread) {
  const Query query(p, task, thread / 2);
  const int token = task.token;
  UNROLL for (int at = 0; at < DIM / 2; at += 64) prefetch(query.nope + thread % 2 * DIM / 2 + at);
  if (ROPE) prefetch(query.rope);
  if (TOKENS == 1 && token < p.limit && 32 * thread < p.width) prefetch(p.picks + token * p.picks_stride + 32 * thread);
}

// This block's next task, or else the first of a block that starts about when this one ends.
DEVICE void prefetch_next_task(const Params& p, Turns rest) {
  const u32 thread = fresh_thread() % 128, successor = blockIdx.x + sm_count();
  if (!rest.left && successor >= gridDim.x) return;
  prefetch_task(p, rest.left ? rest.task(p) : Task(p, successor), thread);
}
