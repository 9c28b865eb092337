// Exact top-k, with ties to the lower position and picks in ascending order.
//
// A cluster takes a row, and reads it once. A sample gives a threshold that a few more than k scores should reach.
// Each block copies the scores of its share that do into shared memory, and the first block finds the exact cut among
// them with histograms. The count of candidates proves the threshold right; where no threshold is (a row of ties, say),
// the same search runs over the whole row. A bitmap of the chosen positions then gives each one its rank.
#include "tokens.cuh"

constexpr int WARPS = THREADS / 32, BINS = 2048, CAPACITY = 8192, WINDOW_WORDS = 4096;
constexpr int BATCH = THREADS * LOADS * 4;  // scores that a block loads at once
constexpr int SAMPLE_LOADS = 1024 / THREADS, SAMPLES = 4096, ATTEMPTS = 3;
constexpr float LOWEST = -3.4028234663852886e38f;

struct Params {
  Tokens tokens;
  const float* scores;
  i64 row_stride, width;
  const int* lengths;
  i64 live_rows;
  int* out;
  i64 out_stride, rows, k, cache_slots, first_token, pass;  // pass is -1 for dense scores
};

struct Shared {
  uint2 candidates[CAPACITY];  // a score's bits and its position
  int bins[BINS];              // zero between histograms; also stages the picks
  u32 chosen[WINDOW_WORDS];
  u16 chosen_before[WINDOW_WORDS];
  int warp_sums[WARPS];
  u32 warp_lows[WARPS], warp_highs[WARPS];
  int bin, above, inside, count;
};

// Unsigned keys that order as the scores do. Adding zero makes -0.0 equal 0.0.
DEVICE u32 key_of(float score) {
  const u32 bits = __float_as_uint(__fadd_rn(score, 0.0f));
  return bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}
DEVICE float score_of(u32 key) { return __uint_as_float(key ^ (u32(int(~key) >> 31) | 0x80000000u)); }

struct Row {
  const float* scores;
  int length;

  DEVICE bool aligned() const { return reinterpret_cast<u64>(scores) % 16 == 0; }
  // Four scores from a multiple of four on, with -inf from `stop` on.
  DEVICE float4 load(int at, int stop) const {
    if (aligned() && at + 4 <= stop) return __ldcg(reinterpret_cast<const float4*>(scores + at));
    auto one = [&](int i) { return i < stop ? __ldcg(scores + i) : NEG_INF; };
    return {one(at), one(at + 1), one(at + 2), one(at + 3)};
  }
};

DEVICE int warp_running_sum(int value) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    asm volatile("{ .reg .s32 v; .reg .pred p; shfl.sync.up.b32 v|p, %0, %1, 0, -1; @p add.s32 %0, %0, v; }"
                 : "+r"(value)
                 : "r"(step));
  }
  return value;
}

// The sum of `value` over the threads before this one. A barrier must follow before the next call.
DEVICE int sum_before(Shared& s, int value, int& total) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, running = warp_running_sum(value);
  if (lane == 31) s.warp_sums[warp] = running;
  __syncthreads();
  const int sum = lane < WARPS ? s.warp_sums[lane] : 0;
  total = __reduce_add_sync(ALL_LANES, sum);
  return __reduce_add_sync(ALL_LANES, lane < warp ? sum : 0) + running - value;
}

// The keys low..high hold `inside` items, of which the best `wanted` are still to be chosen.
struct Range {
  u32 low, high;
  int inside, wanted;
};

// `each(visit)` calls visit(key, position) for this thread's items, here and below.
template <class Each> DEVICE Range whole_range(Shared& s, Each each, int wanted) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 low = ~0u, high = 0;
  int count = 0;
  each([&](u32 key, int) { low = min(low, key), high = max(high, key), ++count; });
  low = __reduce_min_sync(ALL_LANES, low), high = __reduce_max_sync(ALL_LANES, high);
  count = __reduce_add_sync(ALL_LANES, count);
  if (lane == 0) s.warp_lows[warp] = low, s.warp_highs[warp] = high, s.warp_sums[warp] = count;
  __syncthreads();
  return {__reduce_min_sync(ALL_LANES, s.warp_lows[lane % WARPS]), __reduce_max_sync(ALL_LANES, s.warp_highs[lane % WARPS]),
          __reduce_add_sync(ALL_LANES, lane < WARPS ? s.warp_sums[lane] : 0), wanted};
}

// Narrows the range around the cut until it holds at most `slack` unwanted items, or a single key.
template <class Each> DEVICE Range narrow(Shared& s, Each each, Range range, int slack) {
  constexpr int OWN = BINS / THREADS;
  while (range.inside - range.wanted > slack && range.low < range.high) {
    const u32 span = range.high - range.low;
    const int shift = max(0, 21 - __clz(span));
    // Bins count down from the best key.
    each([&](u32 key, int) {
      if (range.high - key <= span) atomicAdd(&s.bins[(range.high - key) >> shift], 1);
    });
    __syncthreads();
    int counts[OWN], own = 0, total;
    UNROLL for (int i = 0; i < OWN; ++i) own += counts[i] = s.bins[threadIdx.x * OWN + i];
    UNROLL for (int i = 0; i < OWN; ++i) s.bins[threadIdx.x * OWN + i] = 0;
    int above = sum_before(s, own, total);
    UNROLL for (int i = 0; i < OWN; ++i) {
      if (above < range.wanted && range.wanted <= above + counts[i]) {
        s.bin = threadIdx.x * OWN + i, s.above = above, s.inside = counts[i];
      }
      above += counts[i];
    }
    __syncthreads();
    const u32 skipped = u32(s.bin) << shift, high = range.high - skipped;
    range = {high - min(span - skipped, (1u << shift) - 1), high, s.inside, range.wanted - s.above};
  }
  return range;
}

// Writes the positions of the best k items, ascending, then -1.
template <class Each> DEVICE void choose(Shared& s, Each each, int length, int k, int* out) {
  constexpr int OWN = WINDOW_WORDS / THREADS;
  const Range cut = narrow(s, each, whole_range(s, each, k), 0);
  int last_tie = length;
  if (cut.inside > cut.wanted) {
    auto ties = [&](auto visit) { each([&](u32 key, int at) { if (key == cut.low) visit(~u32(at), at); }); };
    last_tie = ~narrow(s, ties, {~u32(length), ~0u, cut.inside, cut.wanted}, 0).low;
  }

  int found = 0;
  for (int first = 0; first < length; first += 32 * WINDOW_WORDS) {
    auto each_chosen = [&](auto visit) {
      each([&](u32 key, int at) {
        const bool chosen = key > cut.low || (key == cut.low && at <= last_tie);
        if (chosen && u32(at - first) < 32 * WINDOW_WORDS) visit(u32(at - first) / 32, 1u << (at & 31), at);
      });
    };
    uint4* own_words = reinterpret_cast<uint4*>(s.chosen + threadIdx.x * OWN);
    const bool used = first + 32 * OWN * threadIdx.x < length;
    each_chosen([&](u32 word, u32 bit, int) { atomicOr(&s.chosen[word], bit); });
    __syncthreads();
    int counts[OWN], own = 0, total;
    UNROLL for (int i = 0; i < OWN / 4; ++i) {
      const uint4 w = used ? own_words[i] : uint4{};
      counts[4 * i] = __popc(w.x), counts[4 * i + 1] = __popc(w.y);
      counts[4 * i + 2] = __popc(w.z), counts[4 * i + 3] = __popc(w.w);
    }
    UNROLL for (int i = 0; i < OWN; ++i) own += counts[i];
    int before = found + sum_before(s, own, total);
    UNROLL for (int i = 0; i < OWN; i += 2) {
      if (used) reinterpret_cast<u32*>(s.chosen_before)[(threadIdx.x * OWN + i) / 2] = before | (before + counts[i]) << 16;
      before += counts[i] + counts[i + 1];
    }
    found += total;
    __syncthreads();
    each_chosen([&](u32 word, u32 bit, int at) { s.bins[s.chosen_before[word] + __popc(s.chosen[word] & (bit - 1))] = at; });
    __syncthreads();
    UNROLL for (int i = 0; i < OWN / 4; ++i) if (used) own_words[i] = {};
    if (first + 32 * WINDOW_WORDS < length) __syncthreads();
  }
  for (int i = threadIdx.x; i < k; i += THREADS) out[i] = i < found ? s.bins[i] : -1, s.bins[i] = 0;
}

// A run of four from each 1024th of the row, at a scrambled place so that a periodic row looks typical.
DEVICE void load_samples(float4 (&samples)[SAMPLE_LOADS], const Row& row) {
  UNROLL for (int i = 0; i < SAMPLE_LOADS; ++i) {
    const u32 stratum = i * THREADS + threadIdx.x, scramble = stratum * stratum * 0x9e3779b1u >> 10;
    samples[i] = row.load(4 * __umulhi(stratum << 22 | scramble, row.length / 4), row.length);
  }
}

// A score that about `rank` of the samples reach. Every block of the cluster gets the same one.
DEVICE float estimate(Shared& s, const float4 (&samples)[SAMPLE_LOADS], int rank) {
  auto each = [&](auto visit) {
    UNROLL for (int i = 0; i < SAMPLE_LOADS; ++i) {
      const float scores[4] = {samples[i].x, samples[i].y, samples[i].z, samples[i].w};
      UNROLL for (int j = 0; j < 4; ++j) if (scores[j] >= LOWEST) visit(key_of(scores[j]), 0);
    }
  };
  const Range all = whole_range(s, each, rank);
  return all.inside <= rank ? LOWEST : fmaxf(score_of(narrow(s, each, all, rank / 8).low), LOWEST);
}

DEVICE void load_batch(float4 (&batch)[LOADS], const Row& row, int first, int stop) {
  const int at = first + 4 * threadIdx.x;
  if (row.aligned() && first + BATCH <= stop) {
    UNROLL for (int i = 0; i < LOADS; ++i) batch[i] = __ldcg(reinterpret_cast<const float4*>(row.scores + at) + i * THREADS);
  } else {
    UNROLL for (int i = 0; i < LOADS; ++i) batch[i] = row.load(at + 4 * i * THREADS, stop);
  }
}

// Appends the scores that reach the threshold to the candidates. Past the capacity they are only counted.
DEVICE void keep_batch(Shared& s, const float4 (&batch)[LOADS], int first, float threshold) {
  auto each_kept = [&](auto visit) {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const float scores[4] = {batch[i].x, batch[i].y, batch[i].z, batch[i].w};
      UNROLL for (int j = 0; j < 4; ++j) if (scores[j] >= threshold) visit(scores[j], 4 * i * THREADS + j);
    }
  };
  int own = 0, start = 0;
  each_kept([&](float, int) { ++own; });
  const int running = warp_running_sum(own);
  if (threadIdx.x % 32 == 31) start = atomicAdd(&s.count, running);
  const int stop = __shfl_sync(ALL_LANES, start, 31) + running;
  if (stop > CAPACITY) return;
  uint2* to = s.candidates + stop - own;
  const u32 base = first + 4 * threadIdx.x;
  each_kept([&](float score, int offset) { *to++ = {__float_as_uint(score), base + offset}; });
}

// Gathers the row's candidates in the cluster's first block and returns their count, or -1 if no threshold served.
DEVICE int gather_candidates(Shared& s, const Row& row, int k, int blocks) {
  const int rank = cluster_rank(), share = (row.length + 128 * blocks - 1) / (128 * blocks) * 128;
  const int first = rank * share, stop = min(first + share, row.length);
  const bool sampled = row.length > CAPACITY;
  const float expected = float(k) * SAMPLES / row.length;
  int sample_rank = expected + 5 * sqrtf(expected) + 2;

  for (int attempt = 0; attempt < ATTEMPTS; ++attempt) {
    float4 samples[SAMPLE_LOADS], batch[LOADS], next[LOADS];
    if (sampled) load_samples(samples, row);
    load_batch(batch, row, first, stop);
    if (threadIdx.x == 0) s.count = 0;
    if (!sampled) __syncthreads();
    const float threshold = sampled ? estimate(s, samples, sample_rank) : LOWEST;
    for (int at = first; at < stop; at += 2 * BATCH) {
      if (at + BATCH < stop) load_batch(next, row, at + BATCH, stop);
      keep_batch(s, batch, at, threshold);
      if (at + 2 * BATCH < stop) load_batch(batch, row, at + 2 * BATCH, stop);
      if (at + BATCH < stop) keep_batch(s, next, at + BATCH, threshold);
    }

    int count, before = 0;
    if (blocks > 1) {
      cluster_sync();
      const int lane = threadIdx.x % 32, theirs = lane < blocks ? *in_block(&s.count, lane) : 0;
      count = __reduce_add_sync(ALL_LANES, theirs), before = __reduce_add_sync(ALL_LANES, lane < rank ? theirs : 0);
    } else {
      __syncthreads();
      count = s.count;
    }
    const bool served = count <= CAPACITY && (count >= k || threshold == LOWEST);
    if (blocks > 1) {
      uint2* to = in_block(s.candidates, 0) + before;
      for (int i = threadIdx.x; served && rank > 0 && i < s.count; i += THREADS) to[i] = s.candidates[i];
      cluster_sync();
    }
    if (served) return count;
    sample_rank = max(1.0f, sample_rank * fminf(4.0f, (k + CAPACITY) / 2.0f / (count + 1)));
    __syncthreads();
  }
  return -1;
}

DEVICE void write_all_seen(const Sight& sight, int seen, int k, int* out) {
  for (int i = threadIdx.x; i < k; i += THREADS) {
    int position = i < seen ? i : -1;
    if (TREES && position >= sight.prefix) {
      u64 rest = sight.ancestors;
      for (int skip = i - sight.prefix; skip > 0; --skip) rest &= rest - 1;
      position = sight.prefix + __ffsll(rest) - 1;
    }
    out[i] = position;
  }
}

DEVICE void select_row(const Params& p, Shared& s, int index) {
  const int k = p.k;
  int* out = p.out + index * p.out_stride;
  Row row = {p.scores + index * p.row_stride, 0};
  Sight sight;
  int seen = 0;
  if (index < p.live_rows && p.tokens.slots) {
    const int token = p.first_token + index, position = p.tokens.positions[token];
    if (p.pass >= 0) row.scores = p.scores + i64(p.tokens.score_offsets[token]) * SCORE_TILE;
    sight = Sight(p.tokens, token, p.cache_slots);
    seen = sight.visible ? position + 1 : 0;
    row.length = seen > k ? min(sight.visible, int(p.width)) : 0;
  } else if (index < p.live_rows) {
    row.length = min(p.lengths[index], int(p.width));
  }
  // Sharing a short row costs more than it saves.
  const int blocks = row.length > SHARED_ROW ? cluster_size() : 1;
  if (cluster_rank() >= blocks) return;
  if (row.length <= 0) return write_all_seen(sight, seen, k, out);

  const int count = gather_candidates(s, row, k, blocks);
  if (cluster_rank() > 0) return;
  if (count >= 0) {
    for (int i = threadIdx.x; i < count; i += THREADS) s.candidates[i].x = key_of(__uint_as_float(s.candidates[i].x));
    auto candidates = [&](auto visit) {
      _Pragma("unroll 2") for (int i = threadIdx.x; i < count; i += THREADS) {
        const uint2 candidate = s.candidates[i];
        visit(candidate.x, candidate.y);
      }
    };
    choose(s, candidates, row.length, k, out);
  } else {
    auto whole_row = [&](auto visit) {
      for (int at = 4 * threadIdx.x; at < row.length; at += 4 * THREADS) {
        const float4 four = row.load(at, row.length);
        const float scores[4] = {four.x, four.y, four.z, four.w};
        UNROLL for (int j = 0; j < 4; ++j) if (scores[j] >= LOWEST) visit(key_of(scores[j]), at + j);
      }
    };
    choose(s, whole_row, row.length, k, out);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) topk(const __grid_constant__ Params p) {
  __shared__ __align__(16) Shared s;
  for (int i = threadIdx.x; i < BINS; i += THREADS) s.bins[i] = 0;
  for (int i = threadIdx.x; i < WINDOW_WORDS; i += THREADS) s.chosen[i] = 0;
  await_predecessor();
  admit_successor();
  int first = 0, stop = p.rows;
  if (p.pass > 0) first = p.tokens.pass_tokens[p.pass];
  if (p.pass >= 0) stop = min(stop, p.tokens.pass_tokens[p.pass + 1]);
  for (int index = first + cluster_index(); index < stop; index += cluster_count()) {
    __syncthreads();
    select_row(p, s, index);
  }
}
