// What the two kernels for many heads share: which tasks fall to a block, and how many tiles each has.
//
// A block fills a multiprocessor, so nothing else hides a task's start and end. In a prompt it therefore takes several
// tasks in turn, and its producer runs on into the next one's rows.
//
// With few heads, a task's queries are those of TOKENS neighbours, and its rows those that unite.cu has listed for them.
// A mask keeps each token to its own picks. Generated constants, beside those of attend.cuh and tokens.cuh:
//   QUERIES  of a task    HEAD_BLOCKS  tasks of a token
//   TOKENS   of a task    CLUSTERED    whether a cluster shares a task's tiles (split-K)
#pragma once
#include "attend.cuh"
#include "unions.cuh"

static_assert(TOKENS == 1 || !CLUSTERED, "neighbours share rows only in large batches");

constexpr int THREADS = FP8 ? 512 : 384, WARPS = THREADS / 32, TILE = 64, MOST_TURNS = 8;
// Query r of a block's MMAs is head `first_head + r % HEAD_ROWS` of token `token + r / HEAD_ROWS`.
constexpr int HEAD_ROWS = QUERIES / TOKENS;

// For work that is done once a task. The compiler would keep all that follows from threadIdx in registers throughout.
DEVICE u32 fresh_thread() { return opaque(threadIdx.x); }

// In shared memory.
struct Counts {
  int tiles[MOST_TURNS];  // of each turn's task
  int3 of_groups[WARPS];
};

struct Task {
  int token, first_head;

  // Large batches go from the last token, since a prompt's later tokens have more rows.
  DEVICE Task(const Params& p, u32 number) {
    if (!CLUSTERED) number = count(p) - 1 - number;
    token = number / HEAD_BLOCKS * TOKENS;
    first_head = number % HEAD_BLOCKS * QUERIES;
  }

  DEVICE static int count(const Params& p) { return TOKENS > 1 ? group_count<TOKENS>(p) : int(p.rows) * HEAD_BLOCKS; }
  DEVICE int token_at(int query) const { return TOKENS > 1 ? token + query / HEAD_ROWS : token; }
  DEVICE int head_at(int query) const { return TOKENS > 1 ? query % HEAD_ROWS : first_head + query; }
  DEVICE u16* output(const Params& p, int query) const {
    return p.out + token_at(query) * p.out_token_stride + head_at(query) * p.out_head_stride;
  }
  DEVICE bool has(const Params& p, int query) const {
    return head_at(query) < p.heads && (TOKENS == 1 || token_at(query) < p.limit);
  }
};

// The grid's last blocks take one of the last tasks each, and the others are dealt the rest.
DEVICE u32 lone_blocks(const Params& p) { return CLUSTERED || TOKENS > 1 ? 0 : p.lone_blocks; }
DEVICE u32 dealt_blocks(const Params& p) { return gridDim.x - lone_blocks(p); }
DEVICE u32 first_task_of(const Params& p, u32 block) {
  return block < dealt_blocks(p) ? block : Task::count(p) - gridDim.x + block;
}

// A bit for each turn in which the block still has a task. Dealing to and fro evens out a prompt's.
struct Turns {
  u32 left;

  DEVICE static u32 number(const Params& p, int turn) {
    if (CLUSTERED) return cluster_index();
    const u32 first = first_task_of(p, blockIdx.x);
    return turn * dealt_blocks(p) + (turn % 2 ? dealt_blocks(p) - 1 - first : first);
  }

  DEVICE static Turns find(const Params& p) {
    if (CLUSTERED) return {1};
    const u32 turn = threadIdx.x % 32, own = number(p, turn);
    bool wanted = blockIdx.x < dealt_blocks(p) ? own < Task::count(p) - lone_blocks(p) : turn == 0;
    if (wanted && TOKENS > 1) wanted = groups(p)[Task(p, own).token / TOKENS].length != DECLINED;
    if (wanted && TOKENS == 1) wanted = !is_served(p, Task(p, own).token);
    return {__ballot_sync(ALL_LANES, wanted)};
  }

  DEVICE int now() const { return CLUSTERED ? 0 : __ffs(left) - 1; }
  DEVICE Task task(const Params& p) const { return {p, number(p, now())}; }
  DEVICE Turns rest() const { return {CLUSTERED ? 0 : left & (left - 1)}; }
};

// Each task's tiles, up to the last pick that counts. The block's first COUNTERS warps share out the tasks.
template <int COUNTERS> DEVICE void count_tiles(const Params& p, Counts& s, Turns turns) {
  static_assert(COUNTERS >= MOST_TURNS);
  constexpr int BATCH = CLUSTERED ? (64 + COUNTERS - 1) / COUNTERS : 11;  // loads in flight
  const int sharers = COUNTERS / (32 - __clz(turns.left)), stride = 32 * sharers;
  const int turn = warp_uniform(threadIdx.x / 32) / sharers;
  if (!(turns.left >> turn & 1)) return;
  const int token = Task(p, Turns::number(p, turn)).token;
  const Picks picks(p, token);
  int used = TOKENS > 1 ? groups(p)[token / TOKENS].length : min(picks.width, WINDOW_PICKS);
  // From the end, where most tokens have a pick at once.
  for (int last = picks.width - 1 - threadIdx.x % stride; TOKENS == 1 && last >= used; last -= BATCH * stride) {
    int batch[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i)
      batch[i] = last - i * stride >= WINDOW_PICKS ? picks.picks[last - i * stride] : -1;
    UNROLL for (int i = BATCH - 1; i >= 0; --i) used = picks.mask.sees(batch[i]) ? last - i * stride + 1 : used;
  }
  used = __reduce_max_sync(ALL_LANES, used);
  if (threadIdx.x % 32 == 0) atomicMax(s.tiles + turn, (used + TILE - 1) / TILE);
}

// A task's picks from `first` up to `stop`, in tiles. The blocks of a cluster each take a share.
struct Share {
  int first, stop;

  DEVICE Share(const Counts& s, Turns turns) : first(0), stop(s.tiles[turns.now()]) {
    if (CLUSTERED) first = stop * cluster_rank() / cluster_size(), stop = stop * (cluster_rank() + 1) / cluster_size();
  }
  DEVICE int tiles() const { return stop - first; }
};

// Whether this launch is worth its while. A few long lists would leave most SMs idle, and every block finds the same.
DEVICE bool serve_together(const Params& p, Counts& s, Turns turns) {
  auto reduced = [](int3 v) {
    return int3{__reduce_max_sync(ALL_LANES, v.x), __reduce_add_sync(ALL_LANES, v.y), __reduce_add_sync(ALL_LANES, v.z)};
  };
  int3 rows = {};  // of the longest list; and in tiles, of all lists and of their tokens alone
  for (int i = threadIdx.x; i < Task::count(p); i += THREADS) {
    const int length = groups(p)[i].length, alone = groups(p)[i].alone;
    if (length != DECLINED) rows = {max(rows.x, length), rows.y + length / TILE, rows.z + alone / TILE};
  }
  rows = reduced(rows);
  if (threadIdx.x % 32 == 0) s.of_groups[threadIdx.x / 32] = rows;
  __syncthreads();
  rows = reduced(threadIdx.x % 32 < WARPS ? s.of_groups[threadIdx.x % 32] : int3{});
  // The last wave is half idle, on average.
  const int longest = rows.x / TILE * sm_count(), together = max(longest, rows.y + longest / 2 * (rows.y > longest));
  if (together >= rows.z) return false;
  if (threadIdx.x < MOST_TURNS && turns.left >> threadIdx.x & 1)
    groups(p)[Task(p, Turns::number(p, threadIdx.x)).token / TOKENS].served = 1;
  return true;
}
