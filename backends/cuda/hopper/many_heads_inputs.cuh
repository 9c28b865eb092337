// How the kernels for many heads get at a task's queries and rows, and start on their first.
#pragma once
#include "many_heads_tasks.cuh"

// Queries lie in `swizzled` panels of 64 values each: eight of latent values, then one of rotary ones.
constexpr int PANELS = (DIM + ROPE) / 64, PANEL_BYTES = QUERIES * 128;

// One that the task lacks repeats one that it has.
struct Query {
  const u16 *nope, *rope;

  DEVICE Query(const Params& p, Task task, int row) {
    const int head = min(task.head_at(row), int(p.heads) - 1);
    const int token = TOKENS > 1 ? min(task.token_at(row), int(p.limit) - 1) : task.token;
    nope = p.q_nope + token * p.nope_token_stride + head * p.nope_head_stride;
    rope = p.q_rope + token * p.rope_token_stride + head * p.rope_head_stride;
  }
};

// A warpgroup starts copying a task's queries, 16 to a group. Eight threads share one, and take a chunk of each panel.
DEVICE void copy_queries(const Params& p, u8* panels, Task task) {
  const u32 thread = fresh_thread() % 128, chunk = thread % 8;
  UNROLL_BY(1) for (int first = 0; first < QUERIES; first += 16) {
    const int row = first + thread / 8;
    const Query query(p, task, row);
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      const u16* from = panel < DIM / 64 ? query.nope + 64 * panel : query.rope;
      cp_async16(shared_address(panels) + panel * PANEL_BYTES + swizzled(row, chunk), from + 8 * chunk);
    }
    cp_async_commit();
  }
}

// Brings a task's queries and picks into L2, in shares for `thread` 0 to 127.
DEVICE void prefetch_task(const Params& p, Task task, u32 thread) {
  const Query query(p, task, thread / 2 % QUERIES);
  const int token = task.token;
  UNROLL for (int at = 0; at < DIM / 2; at += 64) prefetch(query.nope + thread % 2 * DIM / 2 + at);
  if (ROPE) prefetch(query.rope);
  if (TOKENS == 1 && token < p.limit && 32 * thread < p.width) prefetch(p.picks + token * p.picks_stride + 32 * thread);
}

// A block's successor starts about when it ends.
DEVICE bool has_successor() { return blockIdx.x + sm_count() < gridDim.x; }
DEVICE Task successors_task(const Params& p) { return {p, first_task_of(p, blockIdx.x + sm_count())}; }

DEVICE void prefetch_next_task(const Params& p, Turns rest, u32 thread) {
  if (rest.left || has_successor()) prefetch_task(p, rest.left ? rest.task(p) : successors_task(p), thread);
}

// A group's list, read as a token's Picks are.
struct Listed {
  struct Found {
    int position;  // the list's entry, which has its parity
  };

  const Params& p;
  Union list;
  int length;

  DEVICE Listed(const Params& p, int group) : p(p), list(p, group, Task::count(p)), length(groups(p)[group].length) {}
  DEVICE int read(int index) const { return index < length ? list.entries[index] : -1; }
  DEVICE Found look_up(int entry) const { return {entry}; }
  DEVICE const u8* row(Found found) const {
    return found.position < 0 ? ZERO_ROW : row_of_slot(p, found.position >> 1);
  }
};

DEVICE auto rows_of(const Params& p, int token) {
  if constexpr (TOKENS > 1) {
    return Listed(p, token / TOKENS);
  } else {
    Picks picks(p, token);
    // The same address, in uniform registers, of which a producer has more to spare.
    const int table_index = in_uniform_register(token < p.limit ? p.tokens.rows[token] : 0);
    picks.table = p.tokens.table + table_index * p.tokens.table_stride;
    return picks;
  }
}

// What a block does once its barriers are initialised. It has no turns if there is nothing for it to do.
DEVICE Turns start_block(const Params& p, Counts& s) {
  if (threadIdx.x < MOST_TURNS) s.tiles[threadIdx.x] = 0;
  if (!CLUSTERED && TOKENS == 1 && blockIdx.x < sm_count() && threadIdx.x >= THREADS - 128)
    prefetch_task(p, Task(p, blockIdx.x), threadIdx.x % 128);
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  const Turns turns = Turns::find(p);
  if (!turns.left || (TOKENS > 1 && !serve_together(p, s, turns))) return {0};
  return turns;
}
