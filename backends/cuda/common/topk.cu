// Exact top-k, with ties to the lower position and picks in ascending order.
//
// A cluster takes a row, and reads it once. A sample gives a threshold that a few more than k scores should pass. Each
// warp streams spans of 1024 scores through its own ring, 32 adjacent ones to a lane, and lists those that pass in
// order of position. The first block takes the list into registers, and finds the exact cut with histograms (a radix
// select). The list's length proves the threshold right. If that lies on a plateau of equal scores, the first k of
// those are listed too. Where no threshold serves, the whole row is searched. A short row needs none: it fits in registers.
// A prefill's longest rows are not read whole: see maxima.cuh.
//
//   every warp:   row --TMA, landed--> ring --> its block's list
//   every block:  its share of a long row's sample --DSMEM, samples_landed--> every block
//                 its list's length --DSMEM, counts_landed--> every block
//                 its list ----------DSMEM, lists_landed----> first block --> picks
//
// Generated constants, beside RELAYED (see passes.cuh) and those of tokens.cuh and maxima.cuh:
//   THREADS  in a block            BLOCKS       that fit on one SM
//   STAGES   spans in a ring       SHARED_ROW   the longest row that a cluster leaves to one block
//   MAX_K    the largest k         CLUSTER      the most blocks in a cluster
#include "maxima.cuh"
#include "passes.cuh"
#include "topk_cut.cuh"

// Each thread takes ITEMS adjacent scores, by way of shared memory so that the loads are whole lines.
DEVICE Candidates take_short_row(Block& block, const Row& row, Items& items) {
  float scores[ITEMS];
  UNROLL for (int i = 0; i < ITEMS; ++i) scores[i] = row.score_at(i * THREADS + threadIdx.x);
  int own = 0, count = 0;
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    const int position = i * THREADS + threadIdx.x;
    own += (block.s.short_row[position] = row.key_of(scores[i], position)) != 0;
  }
  block.running_sum(own, count);
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    items.positions[i] = threadIdx.x * ITEMS + i;
    items.sort_keys[i] = block.s.short_row[items.positions[i]];
  }
  return {count, sort_key(NEG_INF) + 1};
}

// Spares L2 writing them back to memory, which would slow attention's gather.
DEVICE void discard_scores(const Row& row, int blocks) {
  constexpr int LINE = 32;
  const int first = LINE * (cluster_rank() * THREADS + threadIdx.x);
  UNROLL_BY(1) for (int at = first; at < row.length; at += LINE * THREADS * blocks) discard_line(row.scores + at);
}

// As `choose`. Only a cluster's first block gets the picks.
DEVICE int select(Block& block, const Row& row, int k, int blocks) {
  Items items;
  Candidates candidates;
  auto whole_row = [&](auto visit) {
    for (int first = 0; first < row.length; first += CAPACITY) {
      UNROLL for (int i = 0; i < ITEMS; ++i) {
        const int at = items.positions[i] = first + threadIdx.x * ITEMS + i;
        items.sort_keys[i] = row.key_of(at < row.length ? row.scores[row.position_of(at)] : NEG_INF, at);
      }
      visit(items);
    }
  };
  if (row.length > CAPACITY) {
    candidates = find_candidates(block, row, k, blocks);
    if (row.spent && candidates.count <= CAPACITY) discard_scores(row, blocks);
    if (cluster_rank() > 0) return 0;
    if (candidates.count > CAPACITY) return choose(block, whole_row, candidates, k);
    UNROLL for (int i = 0; i < ITEMS; ++i) {
      const uint2 candidate = block.s.candidates[threadIdx.x * ITEMS + i];
      items.sort_keys[i] = threadIdx.x * ITEMS + i < candidates.count ? sort_key(__uint_as_float(candidate.x)) : 0;
      items.positions[i] = candidate.y;
    }
  } else {
    candidates = take_short_row(block, row, items);
  }
  return choose(block, [&](auto visit) { visit(items); }, candidates, k);
}

DEVICE void write_picks(const Shared& s, const Row& row, int found, int k, int* out) {
  UNROLL for (int i = 0; i < MAX_K; i += THREADS) {
    const int at = i + threadIdx.x, pick = s.picks[at];
    if (at < k) out[at] = at < found ? row.position_of(pick) : -1;
  }
}

DEVICE void select_row(Block& block, const Row& row, int k, int blocks, int* out) {
  const int found = select(block, row, k, blocks);
  if (cluster_rank() == 0) write_picks(block.s, row, found, k, out);
}

// Selects among the maxima, and then among the scores of the runs that won. The loop keeps to one copy of that code.
DEVICE void select_by_maxima(Block& block, const Row& whole, const float* maxima, int k, int* out) {
  Shared& s = block.s;
  for (Row row = {maxima, whole.length / SCORE_RUN};;) {
    const int found = select(block, row, k, 1);
    if (row.gathered) return write_picks(s, row, found, k, out);
    // A last run that is not whole is always taken, since its maximum counts scores that the token does not see.
    for (int i = threadIdx.x; i <= found; i += THREADS) s.runs[i] = i < found ? s.picks[i] : row.length;
    __syncthreads();
    row = {whole.scores, found * SCORE_RUN + whole.length % SCORE_RUN, {}, false, true};
  }
}

DEVICE void write_all_seen(const Mask& mask, int seen, int k, int* out) {
  for (int i = threadIdx.x; i < k; i += THREADS) {
    int position = i < seen ? i : -1;
    if (TREES && position >= mask.prefix) {
      u64 rest = mask.ancestors;
      for (int skip = i - mask.prefix; skip > 0; --skip) rest &= rest - 1;
      position = mask.prefix + __ffsll(rest) - 1;
    }
    out[i] = position;
  }
}

DYNAMIC_SHARED(Shared);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) topk(const __grid_constant__ Pass given) {
  Shared& s = dynamic_shared<Shared>();
  const Params& p = params_of(given.params);
  const int pass = given.index;  // -1 for dense scores
  // Packed scores come from a kernel that started after the plan was whole, so the plan can be read before it ends.
  if (pass < 0) pdl_wait();
  pdl_launch_dependents();
  const int k = p.k, first = pass > 0 ? p.tokens.pass_tokens[pass] : 0;
  const int stop = pass < 0 ? p.rows : min(int(p.rows), p.tokens.pass_tokens[pass + 1]);
  if (pass > 0 && first + cluster_index() >= stop) return pdl_exit();
  // A prompt's first rows would otherwise spend most of their time waiting for these.
  const int later = first + cluster_index() + (threadIdx.x + 1) * cluster_count();
  if (threadIdx.x < 32 && later < min(stop, int(p.live_rows)) && p.tokens.slots) {
    const int* facts[] = {p.tokens.positions, p.tokens.slots, p.tokens.visible, p.tokens.score_offsets};
    UNROLL for (const int* each : facts) prefetch_to_l1(each + p.first_token + later);
  }
  Block block = {s};
  reinterpret_cast<int4*>(s.bins)[threadIdx.x] = {};
  if (threadIdx.x % 32 < STAGES) s.landed[threadIdx.x / 32][threadIdx.x % 32].init(1);
  if (threadIdx.x == 0) {
    s.samples_landed.init(1);
    s.counts_landed[0].init(1);
    s.counts_landed[1].init(1);
    s.lists_landed.init(1);
  }
  Mbarrier::publish();
  __syncwarp();
  if (cluster_size() > 1) {
    cluster_arrive();
    cluster_wait();
  }

  for (int index = first + cluster_index(); index < stop; index += cluster_count()) {
    Row row = {p.scores + index * p.row_stride, 0};
    Mask& mask = row.mask;
    int seen = 0;
    if (index < p.live_rows && p.tokens.slots) {
      const int token = p.first_token + index, position = p.tokens.positions[token];
      if (pass >= 0) row.scores = p.scores + i64(p.tokens.score_offsets[token]) * SCORE_TILE;
      mask = Mask(p.tokens, token, p.cache_slots);
      seen = mask.visible ? position + 1 : 0;
      row.length = seen > k ? min(mask.visible, int(p.width)) : 0;
      row.spent = i64(row.length) * (stop - first) <= p.spent_scores;
    } else if (index < p.live_rows) {
      row.length = min(p.lengths[index], int(p.width));
    }
    pdl_wait();
    const int blocks = row.length > max(SHARED_ROW, CAPACITY) ? cluster_size() : 1;  // else it costs more than it saves
    if (cluster_rank() >= blocks) continue;
    int* out = p.out + index * p.out_stride;
    if (row.length <= 0) write_all_seen(mask, seen, k, out);
    else if (!MAXIMA || row.length < p.long_row) select_row(block, row, k, blocks, out);
    else select_by_maxima(block, row, maximum_of(p, row.scores), k, out);
    __syncthreads();
  }
  pdl_exit();
}
