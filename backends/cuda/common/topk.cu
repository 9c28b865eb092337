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
#include "tokens.cuh"

constexpr int WARPS = THREADS / 32, BINS = 4 * THREADS, SPAN = 1024, ROUND = WARPS * SPAN;
// ITEMS is odd, which avoids bank conflicts. AIM lies about as many of the sample's deviations from k as from CAPACITY.
constexpr int ITEMS = 4096 / THREADS + 1, CAPACITY = ITEMS * THREADS, AIM = 2950, SAMPLED_ATTEMPTS = 3;
static_assert(MAX_K <= CAPACITY, "the picks must fit");

struct Shared {
  float spans[WARPS][STAGES][SPAN];
  Mbarrier landed[WARPS][STAGES];
  union {
    uint2 candidates[CAPACITY];  // a score's bits and its position
    u32 short_row[CAPACITY];     // sort keys
    int picks[CAPACITY];
  };
  __align__(16) int bins[BINS];  // zero between histograms
  u32 of_warps[2][WARPS];
  int4 cut_bin;  // its number, the items above it, and those in it
  int counts[2][CLUSTER];
  union {
    int samples[CLUSTER][THREADS];
    int runs[MAXIMA ? MAX_K + 1 : 1];  // of a gathered row, which no cluster shares
  };
  Mbarrier samples_landed, counts_landed[2], lists_landed;
};

// Unsigned sort keys, which order as the scores do. Adding zero makes -0.0 equal 0.0.
DEVICE u32 sort_key(float score) {
  const u32 bits = __float_as_uint(__fadd_rn(score, 0.0f));
  return bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}

// What all threads of a block do together.
struct Block {
  Shared& s;
  int turn = 0;                   // two buffers, so that one barrier a call is enough
  Ring<STAGES> filling, reading;  // this warp's spans
  int samplings = 0, exchanges = 0, joins = 0;

  // Lane w gets the value of lane 31 of warp w % WARPS.
  DEVICE u32 of_warps(u32 value) {
    u32* values = s.of_warps[turn ^= 1];
    if (threadIdx.x % 32 == 31) values[threadIdx.x / 32] = value;
    __syncthreads();
    return values[threadIdx.x % WARPS];
  }

  // `total` plus the values of the threads before this one. Then all values are added to `total`.
  DEVICE int running_sum(int value, int& total) {
    const int lane = threadIdx.x % 32;
    int sum = value;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      asm volatile("{ .reg .s32 v; .reg .pred p; shfl.sync.up.b32 v|p, %0, %1, 0, -1; @p add.s32 %0, %0, v; }"
                   : "+r"(sum)
                   : "r"(distance));
    }
    const int theirs = of_warps(sum);
    const int before = total + __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? theirs : 0) + sum - value;
    total += __reduce_add_sync(ALL_LANES, lane < WARPS ? theirs : 0);
    return before;
  }
};

struct Row {
  const float* scores;
  int length;
  Mask mask;   // read only for trees
  bool spent;  // whether its scores are probably in L2, and nothing else will read them
  bool gathered;  // whether it stands for those of a longer row's runs that `Shared::runs` lists

  DEVICE int position_of(u32 i) const {
    return gathered ? dynamic_shared<Shared>().runs[i / SCORE_RUN] * SCORE_RUN + i % SCORE_RUN : i;
  }
  DEVICE bool hides(int position) const { return TREES && position >= mask.prefix && !mask.sees(position); }
  DEVICE float score_at(int position) const { return position < length ? __ldcg(scores + position_of(position)) : NEG_INF; }
  // 0 for a score that is never picked.
  DEVICE u32 key_of(float score, int position) const { return score > NEG_INF && !hides(position) ? sort_key(score) : 0; }
  DEVICE int misalignment() const { return reinterpret_cast<u64>(scores) / 4 % 4; }
};

// ---- The threshold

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

// ---- The candidates

DEVICE void copy_span(Block& block, int warp, const Row& row, int first, int stop) {
  if (first >= stop) return;
  float* span = block.s.spans[warp][block.filling.stage];
  Mbarrier& landed = block.s.landed[warp][block.filling.stage];
  const int count = min(stop - first, SPAN), in_bulk = row.gathered || row.misalignment() ? 0 : count & ~3;
  if (elect_one()) {
    landed.arrive_expecting(4 * in_bulk);
    if (in_bulk) tma_copy(shared_address(span), row.scores + first, 4 * in_bulk, landed);
  }
  if (row.gathered) {
    UNROLL_BY(4) for (int i = threadIdx.x % 32 * 4; i < count; i += 128)
      cp_async16(shared_address(span + i), row.scores + row.position_of(first + i));
  } else {
    UNROLL_BY(1) for (int i = in_bulk + threadIdx.x % 32; i < count; i += 32)
      cp_async4(shared_address(span + i), row.scores + first + i);
  }
  block.filling.advance();
}

// A bit for each of a lane's 32 scores that exceeds the threshold, the first one highest. NaN and -inf never do. Lanes
// start at different scores, which avoids bank conflicts.
DEVICE u32 passing(const float* scores, float threshold) {
  u32 bits = 0;
  UNROLL for (int i = 0; i < 8; ++i) {
    const float4 v = reinterpret_cast<const float4*>(scores)[(threadIdx.x + i) % 8];
    const float four[4] = {v.x, v.y, v.z, v.w};
    // threshold - score is negative for a score that passes, and the funnel shift appends that sign bit.
    UNROLL for (float score : four) bits = __funnelshift_l(__float_as_uint(__fsub_rn(threshold, score)), bits, 1);
  }
  return __funnelshift_r(bits, bits, 4 * threadIdx.x);  // undoes the lane's own start
}

// Lane b gets the `own` of the cluster's block b, or 0 past the last.
DEVICE int exchange(Block& block, int own, int blocks) {
  const int lane = threadIdx.x % 32, turn = block.exchanges++;
  int (&counts)[CLUSTER] = block.s.counts[turn % 2];  // another block can be one turn ahead
  Mbarrier& landed = block.s.counts_landed[turn % 2];
  if (threadIdx.x == 0) landed.arrive_expecting(4 * blocks);
  if (threadIdx.x < blocks) DsmemPeer(threadIdx.x, landed).send(counts[cluster_rank()], own);
  landed.receive(turn / 2);
  return lane < blocks ? counts[lane] : 0;
}

DEVICE int sum_before_own_block(int theirs) {
  return __reduce_add_sync(ALL_LANES, threadIdx.x % 32 < cluster_rank() ? theirs : 0);
}

// Of a lane's `ties`, those among the block's first `most`. `seen` counts the block's.
DEVICE u32 first_ties(Block& block, u32 ties, int most, int& seen) {
  const int room = most - block.running_sum(__popc(ties), seen);
  while (room > 0 && __popc(ties) > room) ties &= ties - 1;
  return room > 0 ? ties : 0;
}

struct Listed {
  int count, ties;
};

// Lists the scores from `first` to `stop` that exceed the threshold, and the first `most_ties` that equal it. Past the
// capacity they are only counted.
DEVICE Listed list_candidates(Block& block, const Row& row, int first, int stop, float threshold, int most_ties) {
  const int warp = warp_uniform(threadIdx.x / 32);
  int count = 0, ties = 0;
  for (; first < stop; first += ROUND) {
    const float* own = block.s.spans[warp][block.reading.stage] + threadIdx.x % 32 * 32;
    const int start = first + warp * SPAN, position = first + 32 * threadIdx.x;
    u32 bits = 0, tied = 0;
    if (start < stop) {
      block.s.landed[warp][block.reading.stage].wait(block.reading.phase);
      block.reading.advance();
      if (row.gathered || row.misalignment() || stop - start < SPAN) {
        cp_async_wait_all();
        fence_async_proxy();
        __syncwarp();
      }
      u32 seen = ~__funnelshift_rc(~0u, 0, max(0, stop - position));  // the scores before `stop`
      if (TREES && seen && position + 32 > row.mask.prefix) {
        UNROLL_BY(1) for (int i = 0; i < 32; ++i) seen &= ~(u32(row.hides(position + i)) << (31 - i));
      }
      bits = passing(own, threshold) & seen;
      if (__builtin_expect(ties < most_ties, 0)) tied = passing(own, nextafterf(threshold, NEG_INF)) & seen & ~bits;
    }
    if (__builtin_expect(ties < most_ties, 0)) bits |= first_ties(block, tied, most_ties, ties);
    uint2* front = block.s.candidates + block.running_sum(__popc(bits), count);
    uint2* back = front + __popc(bits) - 1;
    // From both ends at once, which halves the wait.
    for (bits = count <= CAPACITY ? bits : 0; bits; ++front, --back) {
      const int i = __clz(bits), j = __clz(bits & -bits);  // the first and the last that are left
      bits &= (bits - 1) & ~(0x80000000u >> i);
      const uint2 earlier = {__float_as_uint(own[i]), u32(position + i)};
      const uint2 later = {__float_as_uint(own[j]), u32(position + j)};
      *front = earlier;
      *back = later;
    }
    __syncwarp();
    copy_span(block, warp, row, start + STAGES * ROUND, stop);
  }
  return {count, min(ties, most_ties)};
}

// Moves the blocks' lists behind the first one's, if they fit, and returns their length in all.
DEVICE int join_lists(Block& block, int own, int blocks) {
  Shared& s = block.s;
  const int rank = cluster_rank(), join = block.joins++;
  const int theirs = exchange(block, own, blocks), count = __reduce_add_sync(ALL_LANES, theirs);
  if (rank == 0) {
    if (threadIdx.x == 0) s.lists_landed.arrive_expecting(count <= CAPACITY ? 8 * (count - own) : 0);
    s.lists_landed.receive(join);
  } else if (count <= CAPACITY) {
    const DsmemPeer first(0, s.lists_landed);
    const int before = sum_before_own_block(theirs);
    for (int i = threadIdx.x; i < own; i += THREADS) first.send(s.candidates[before + i], s.candidates[i]);
  }
  return count;
}

struct Candidates {
  int count;  // over the capacity if no threshold served
  u32 least_key;  // that a candidate can have
};

DEVICE Candidates find_candidates(Block& block, const Row& row, int k, int blocks) {
  const int slice = blocks == 1 ? row.length : (u32(row.length - 1) / SPAN / blocks + 1) * SPAN;
  const int first = cluster_rank() * slice, stop = min(first + slice, row.length);
  const int warp = warp_uniform(threadIdx.x / 32);
  float aim = __fdividef(AIM, row.length);
  Threshold threshold;
  int most_ties;
  bool proven = false;  // the threshold, by an attempt that listed too many ties
  UNROLL_BY(1) for (int attempt = 0;; ++attempt) {
    const bool sampled = attempt < SAMPLED_ATTEMPTS && !proven;
    // The corrected aim makes up for this draw's error, so the second attempt keeps the draw.
    Sample sample(row, attempt / 2, blocks);
    if (sampled) sample.load(0);
    UNROLL_BY(1) for (int stage = 0; stage < STAGES; ++stage) {
      copy_span(block, warp, row, first + stage * ROUND + warp * SPAN, stop);
    }
    if (!proven) {
      threshold = sampled ? sample.estimate(block, aim) : Threshold{NEG_INF};
      threshold.tied |= attempt > 0;
      most_ties = threshold.tied ? k : 0;
    }
    const Listed own = list_candidates(block, row, first, stop, threshold.value, most_ties);
    __syncthreads();
    int count = blocks > 1 ? join_lists(block, own.count, blocks) : own.count;
    if (!sampled || (count <= CAPACITY && (count >= k || threshold.value == NEG_INF))) {
      return {count, sort_key(threshold.value) + !threshold.tied};
    }
    if (count > CAPACITY && threshold.tied) {  // now each block can tell how many of its ties are wanted
      const int theirs = blocks > 1 ? exchange(block, own.ties, blocks) : threadIdx.x % 32 ? 0 : own.ties;
      count -= __reduce_add_sync(ALL_LANES, theirs);
      most_ties = max(0, k - count - sum_before_own_block(theirs));
      proven = count <= CAPACITY;
    }
    aim *= fminf(3.0f, __powf(__fdividef(AIM, count + 1), 0.75f));  // in full, it would often overshoot
  }
}

// ---- The cut. `each(visit)` calls visit(items) for batches that follow each other in order of position.

struct Items {
  u32 sort_keys[ITEMS];  // 0 for none
  int positions[ITEMS];
};

// The sort keys low..high hold `inside` items, of which the best `wanted` are still to be chosen.
struct Range {
  u32 low, high;
  int inside, wanted;
};

// Narrows the range until all its items are wanted, or it is a single sort key.
template <class Each> DEVICE Range narrow(Block& block, Each each, Range range) {
  Shared& s = block.s;
  while (range.inside > range.wanted && range.low < range.high) {
    const u32 extent = range.high - range.low;
    const int shift = max(0, __clz(BINS - 1) - __clz(extent));
    each([&](const Items& items) {  // bins count down from the best sort key
      UNROLL for (int i = 0; i < ITEMS; ++i) {
        const u32 depth = range.high - items.sort_keys[i];
        count_if(depth <= extent, s.bins + (depth >> shift));
      }
    });
    __syncthreads();
    int4& own = reinterpret_cast<int4*>(s.bins)[threadIdx.x];
    const int counts[4] = {own.x, own.y, own.z, own.w};
    own = {};
    int total = 0, above = block.running_sum(counts[0] + counts[1] + counts[2] + counts[3], total);
    UNROLL for (int i = 0; i < 4; above += counts[i++]) {
      // The bin that holds the last wanted item: above < wanted <= above + counts[i].
      if (u32(range.wanted - 1 - above) < counts[i]) s.cut_bin = {int(4 * threadIdx.x + i), above, counts[i]};
    }
    __syncthreads();
    const int4 cut = s.cut_bin;
    const u32 skipped = u32(cut.x) << shift, high = range.high - skipped;
    range = {high - min(extent - skipped, (1u << shift) - 1), high, cut.z, range.wanted - cut.y};
  }
  return range;
}

// Leaves the positions of the best k items in `Shared::picks`, ascending, and returns how many there are.
template <class Each> DEVICE int choose(Block& block, Each each, Candidates candidates, int k) {
  u32 best = 0;
  each([&](const Items& items) {
    UNROLL for (int i = 0; i < ITEMS; ++i) best = max(best, items.sort_keys[i]);
  });
  best = __reduce_max_sync(ALL_LANES, block.of_warps(__reduce_max_sync(ALL_LANES, best)));
  const Range cut = narrow(block, each, {candidates.least_key, best, candidates.count, k});

  int found = 0, ties = 0;
  each([&](Items& items) {
    int own = 0;
    if (cut.inside > cut.wanted) {
      UNROLL for (int i = 0; i < ITEMS; ++i) own += items.sort_keys[i] == cut.low;
      int tie = block.running_sum(own, ties);
      UNROLL for (int i = 0; i < ITEMS; ++i)
        if (items.sort_keys[i] == cut.low && tie++ >= cut.wanted) items.sort_keys[i] = 0;
      own = 0;
    }
    UNROLL for (int i = 0; i < ITEMS; ++i) own += items.sort_keys[i] >= cut.low;
    int* to = block.s.picks + block.running_sum(own, found);
    UNROLL for (int i = 0; i < ITEMS; ++i)
      if (items.sort_keys[i] >= cut.low) *to++ = items.positions[i];
  });
  __syncthreads();
  return found;
}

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

// ---- The rows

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
