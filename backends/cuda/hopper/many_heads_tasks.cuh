// Which tasks fall to a block of attend_many_heads.cu, and how many tiles each has.
#pragma once
#include "many_heads_shared.cuh"

// Row r of a block's MMAs is head `first_head + r % HEAD_ROWS` of token `token + r / HEAD_ROWS`.
constexpr int HEAD_ROWS = 64 / TOKENS;

struct Task {
  int token, first_head;

  // Large batches go from the last token, since a prompt's later tokens have more rows.
  DEVICE Task(const Params& p, u32 number) {
    if (!CLUSTERED) number = count(p) - 1 - number;
    const u32 head_blocks = TOKENS > 1 ? 1 : (u32(p.heads) + 63) / 64;
    token = number / head_blocks * TOKENS;
    first_head = number % head_blocks * 64;
  }

  DEVICE static int count(const Params& p) {
    return TOKENS > 1 ? group_count<TOKENS>(p) : int(p.rows) * ((int(p.heads) + 63) / 64);
  }
  DEVICE int token_at(int row) const { return TOKENS > 1 ? token + row / HEAD_ROWS : token; }
  DEVICE int head_at(int row) const { return TOKENS > 1 ? row % HEAD_ROWS : first_head + row; }
  DEVICE u16* output(const Params& p, int row) const {
    return p.out + token_at(row) * p.out_token_stride + head_at(row) * p.out_head_stride;
  }
  DEVICE bool has(const Params& p, int row) const {
    return head_at(row) < p.heads && (TOKENS == 1 || token_at(row) < p.limit);
  }
};

// A bit for each turn in which the block still has a task: WARPS at most. Dealing to and fro evens out a prompt's.
struct Turns {
  u32 left;

  DEVICE static u32 number(int turn) {
    return CLUSTERED ? cluster_index() : turn * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  DEVICE static Turns find(const Params& p) {
    if (CLUSTERED) return {1};
    const u32 own = number(threadIdx.x % 32);
    bool wanted = own < Task::count(p);
    if (wanted && TOKENS > 1) wanted = groups(p)[Task(p, own).token / TOKENS].length != DECLINED;
    if (wanted && TOKENS == 1) wanted = !is_served(p, Task(p, own).token);
    return {__ballot_sync(ALL_LANES, wanted)};
  }

  DEVICE int now() const { return CLUSTERED ? 0 : __ffs(left) - 1; }
  DEVICE Task task(const Params& p) const { return {p, number(now())}; }
  DEVICE Turns rest() const { return {CLUSTERED ? 0 : left & (left - 1)}; }
};

// Each task's tiles, up to the last pick that counts. The warps share out the tasks.
DEVICE void count_tiles(const Params& p, Shared& s, Turns turns) {
  constexpr int BATCH = CLUSTERED ? 6 : 11;  // loads in flight
  const int sharers = WARPS / (32 - __clz(turns.left)), turn = threadIdx.x / 32 / sharers, stride = 32 * sharers;
  if (!(turns.left >> turn & 1)) return;
  const int token = Task(p, Turns::number(turn)).token;
  const Picks picks(p, token);
  int used = TOKENS > 1 ? groups(p)[token / TOKENS].length : min(picks.width, WINDOW_PICKS);
  for (int first = WINDOW_PICKS + threadIdx.x % stride; TOKENS == 1 && first < picks.width; first += BATCH * stride) {
    int batch[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i)
      batch[i] = first + i * stride < picks.width ? picks.picks[first + i * stride] : -1;
    UNROLL for (int i = 0; i < BATCH; ++i) used = picks.mask.sees(batch[i]) ? first + i * stride + 1 : used;
  }
  used = __reduce_max_sync(ALL_LANES, used);
  if (threadIdx.x % 32 == 0) atomicMax(s.tiles + turn, (used + TILE - 1) / TILE);
}

// A task's picks from `first` up to `stop`, in tiles. The blocks of a cluster each take a share.
struct Share {
  int first, stop;

  DEVICE Share(const Shared& s, Turns turns) : first(0), stop(s.tiles[turns.now()]) {
    if (CLUSTERED) first = stop * cluster_rank() / cluster_size(), stop = stop * (cluster_rank() + 1) / cluster_size();
  }
  DEVICE int tiles() const { return stop - first; }
};

// Whether this launch is worth its while. A few long lists would leave most SMs idle, and every block finds the same.
DEVICE bool serve_together(const Params& p, Shared& s, Turns turns) {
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
  if (threadIdx.x < WARPS && turns.left >> threadIdx.x & 1)
    groups(p)[Task(p, Turns::number(threadIdx.x)).token / TOKENS].served = 1;
  return true;
}
