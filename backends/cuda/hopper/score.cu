// The indexer's logits, scale[s] * sum_h weight[t, h] * relu(q[t, h] . k[s]), packed as the plan says.
//
// A block takes an equal run of the pass's tiles, in subtiles of 64 keys. The keys are an MMA's 64 rows and all heads
// of a group's tokens are its columns, so a group reads its keys once. Warps are specialised. Three consumer warpgroups
// take subtiles in turn, and hide each other's sums behind their MMAs. Each has a producer warp, which fills its ring
// while the consumers quantise the group's queries. One more warp finds the groups, and prefetches their inputs.
//
//   finder --found--> 3 x  producer --TMA or cp.async, full--> ring --> consumer --> scores, and maxima
//                             ^-----------------empty---------------------'  (queries: named barrier ALL_CONSUMERS)
//
// Generated constants, beside those of tokens.cuh, maxima.cuh and quantise.cuh:
//   HEADS    index heads                   GROUP      the most tokens in a group
//   STAGES   subtiles in a ring            READ_ONCE  whether no other group needs a group's keys
//   PAGE     slots in a cache page         TMA        whether the cache's layout lets TMA copy a subtile
//   RELAYED  see passes.cuh                HADAMARD   whether queries are rotated
//   PLAIN_KEYS  whether keys, and so queries, keep the inputs' 16 bits. They then lie in two panels, and have no scales
#include "maxima.cuh"
#include "passes.cuh"
#include "quantise.cuh"
#include "score_groups.cuh"
#include "wgmma.cuh"

// ---- The producers

// A key that is not there keeps stale bytes. Its score is NaN, which is never selected.
struct __align__(16) EqualScales {
  u32 bits[SUBTILE];
  constexpr EqualScales(u32 of_each) : bits() {
    for (u32& each : bits) each = of_each;
  }
};
__device__ const EqualScales NO_SCALES(~0u), UNIT_SCALES(0x3f800000);

// A producer's own copy of these parameters. Relayed ones would be read again after each of its copies.
struct Cache {
  const u8* pages;
  i64 page_stride;
  int slots;
};

// The table's entries for one subtile: one for all its keys, or one for each of this lane's two.
struct Pages {
  static constexpr int ENTRIES = ONLY_TMA ? 1 : 2;
  Entry entries[ENTRIES];

  DEVICE static int position(int key, int i) { return ONLY_TMA ? key : key + 32 * i + threadIdx.x % 32; }

  DEVICE void look_up(const Group& group, int key) {
    UNROLL for (int i = 0; i < ENTRIES; ++i) {
      entries[i] = position(key, i) < group.stop_key ? group.table[u32(position(key, i)) / TABLE_PAGE] : 0;
    }
  }

  DEVICE void copy(const Params& p, const Cache& cache, const Group& group, int key, u32 keys, u32 scales,
                   Mbarrier& full) const {
    const u32 lane = threadIdx.x % 32;
    // The consumers hand a stage back before they use its scales, so only a fence keeps TMA behind those loads.
    if constexpr (ONLY_TMA) {
      fence_async_proxy();
      if (!elect_one()) return;
      const bool stored = in_cache(p.tokens, group.table, entries[0], cache.slots);
      copy_by_tma(p, cache, stored, entries[0], u32(key) % PAGE, keys, scales, full);
    } else if (const u32 slot = u32(entries[0]) - lane; TMA && is_contiguous(slot, cache)) {
      fence_async_proxy();
      if (elect_one()) copy_by_tma(p, cache, true, slot / PAGE, slot % PAGE, keys, scales, full);
      else full.arrive();
    } else {
      copy_by_cp_async(p, cache, group, key, keys, scales, full);
    }
  }

  // Whether a slot table's entries count up from `slot`, as they do where an engine hands out whole pages.
  DEVICE bool is_contiguous(u32 slot, const Cache& cache) const {
    const u32 first = __shfl_sync(ALL_LANES, slot, 0);
    const Entry own = first + threadIdx.x % 32;
    return __all_sync(ALL_LANES,
                      first % SUBTILE == 0 && first < cache.slots && entries[0] == own && entries[1] == own + 32);
  }

  DEVICE static void copy_by_tma(const Params& p, const Cache& cache, bool stored, u32 page, u32 first, u32 keys,
                                 u32 scales, Mbarrier& full) {
    const u64 policy = cache_policy<READ_ONCE>();
    const void* from = &UNIT_SCALES;
    if (!PLAIN_KEYS) from = cache.pages + page * cache.page_stride + PAGE * 128 + 4 * first;
    full.arrive_expecting(SUBTILE * (stored ? PANELS * 128 + 4 : 4));
    if (stored) p.pages.tma_copy_tile(keys, 0, first, page, full, policy);
    if (stored && PLAIN_KEYS) p.pages.tma_copy_tile(keys + KEY_PANEL, 128, first, page, full, policy);
    tma_copy(scales, stored ? from : &NO_SCALES, 4 * SUBTILE, full, policy);
  }

  DEVICE void copy_by_cp_async(const Params& p, const Cache& cache, const Group& group, int key, u32 keys,
                               u32 scales, Mbarrier& full) const {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (int half = 0; half < ENTRIES; ++half) {
      const u32 at = position(key, half), slot = u32(entries[half]) * TABLE_PAGE + at % TABLE_PAGE;
      const bool stored = at < group.stop_key && in_cache(p.tokens, group.table, entries[half], cache.slots);
      const u8* page = cache.pages + slot / PAGE * cache.page_stride;
      const u8* start = page + (PLAIN_KEYS ? slot % PAGE * p.row_stride : chunk_offset(slot % PAGE, 0));
      const u64 own = stored ? reinterpret_cast<u64>(start) : 0;
      // Eight lanes copy a key, from the address that lane `row` found.
      UNROLL_BY(4) for (int i = 0; i < 8; ++i) {
        const int row = 4 * i + lane / 8;
        const u8* from = reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, own, row));
        UNROLL for (int panel = 0; panel < PANELS; ++panel) {
          const u32 to = keys + panel * KEY_PANEL + half * 4096 + swizzled(row, lane);
          if (from) cp_async16(to, from + chunk_offset(0, 8 * panel + lane % 8));
        }
      }
      const void* from = &UNIT_SCALES;
      if (!PLAIN_KEYS) from = page + PAGE * 128 + slot % PAGE * 4;
      cp_async4(scales + 128 * half + 4 * lane, stored ? from : &NO_SCALES);
    }
    full.arrive_after_cp_async();
  }
};

DEVICE void produce(const Params& p, Shared& s, int consumer) {
  // The table is read AHEAD subtiles at a time, a batch before its use: as many as fit in the registers.
  constexpr int AHEAD = ONLY_TMA ? 4 : TMA ? 2 : RELAYED ? 3 : 4, STRIDE = CONSUMERS * SUBTILE;
  const Cache cache = {p.index, p.page_stride, int(p.cache_slots)};
  Ring<STAGES> ring;
  each_group<false>(s, [&](const Group& group) {
    Pages pages[AHEAD], next[AHEAD];
    UNROLL for (int i = 0; i < AHEAD; ++i) next[i].look_up(group, group.first_key_of(consumer) + i * STRIDE);
    for (int key = group.first_key_of(consumer); key < group.stop_key;) {
      UNROLL for (int i = 0; i < AHEAD; ++i) pages[i] = next[i];
      UNROLL for (int i = 0; i < AHEAD; ++i) next[i].look_up(group, key + (AHEAD + i) * STRIDE);
      UNROLL for (int i = 0; i < AHEAD && key < group.stop_key; ++i, key += STRIDE, ring.advance()) {
        s.empty[consumer][ring.stage].wait(ring.phase - 1);
        const u32 keys = shared_address(s.keys[consumer][ring.stage]);
        const u32 scales = shared_address(s.scales[consumer][ring.stage]);
        pages[i].copy(p, cache, group, key, keys, scales, s.full[consumer][ring.stage]);
        __syncwarp();
      }
    }
  });
  cp_async_wait_all();
}

// ---- The consumers

struct Query {
  Quarter values;
  u32 weight = 0;

  // The group's queries are numbered by member, then by head.
  DEVICE Query(const Params& p, const Group& group, int number) {
    const int member = number / HEAD_SLOTS, token = group.token + member, head = number % HEAD_SLOTS;
    if (member >= group.members || head >= HEADS) return;
    values.load(p.queries + token * p.token_stride + head * p.head_stride);
    const i64 at = weight_index(p, token, head);
    weight = p.weight_type ? static_cast<const u16*>(p.weights)[at] : static_cast<const u32*>(p.weights)[at];
  }

  DEVICE void store(const Params& p, Shared& s, int number) {
    constexpr int RUN = 2 * TOKEN_LANES;  // adjacent columns of one token: each 8 hold a run of every token
    const int lane = threadIdx.x % PART_LANES, member = number / HEAD_SLOTS, head = number % HEAD_SLOTS;
    const int column = member / MMA_TOKENS * MMA_COLUMNS + head / RUN * 8 + member % MMA_TOKENS * RUN + head % RUN;
    auto chunk = [&](int i) {
      return reinterpret_cast<uint4*>(s.queries + i / 8 * QUERY_PANEL + swizzled(column, i % 8));
    };
    float scale = 1;
    if constexpr (PLAIN_KEYS) {
      UNROLL for (int i = 0; i < 4; ++i) *chunk(4 * lane + i) = values.chunk(i);
    } else {
      uint4 codes[2];
      scale = values.quantise<HADAMARD>(codes);
      UNROLL for (int i = 0; i < 2; ++i) *chunk(2 * lane + i) = codes[i];
    }
    const float value = p.weight_type == 0   ? __uint_as_float(weight)
                        : p.weight_type == 1 ? bf16_low(weight)
                                             : f16_low(weight);
    if (lane == 0) s.weights[column] = value * scale;
  }
};

// The columns of tokens that the group lacks keep stale bytes, since their scores are not stored.
DEVICE void quantise_queries(const Params& p, Shared& s, const Group& group) {
  constexpr int ROUND = CONSUMER_THREADS / PART_LANES;
  const int warp_first = warp_uniform(threadIdx.x / PART_LANES), own = threadIdx.x % 32 / PART_LANES;
  Query next(p, group, warp_first + own);
  named_sync(ALL_CONSUMERS, CONSUMER_THREADS);  // the last group's have been used
  const int count = max(1, group.members * HEAD_SLOTS);  // one warp rehearses
  UNROLL_BY(1) for (int number = warp_first; number < count; number += ROUND) {
    Query query = next;
    next = Query(p, group, number + ROUND + own);
    query.store(p, s, number + own);
  }
  fence_async_proxy();
  named_sync(ALL_CONSUMERS, CONSUMER_THREADS);
}

// The sums over this thread's columns, for its two keys.
DEVICE float2 sum_heads(const float (&dots)[MMA_COLUMNS / 2], const float (&weights)[MMA_COLUMNS / 4]) {
  float sums[2] = {};
  UNROLL for (int column = 0; column < MMA_COLUMNS / 4; ++column) {
    UNROLL for (int key = 0; key < 2; ++key)
      sums[key] = fmaf(relu(dots[column / 2 * 4 + 2 * key + column % 2]), weights[column], sums[key]);
  }
  return {sums[0], sums[1]};
}

// Each consumer's loop is one chain. Builds with a store between two MMAs, or that work out the shared memory's address
// again, have taken 5% longer in a prefill. So the stores come last, and that address is made opaque.
template <bool LONG_ROW>
DEVICE void consume(const Params& p, Shared& given, const Group& group, int consumer, Ring<STAGES>& ring) {
  Shared& s = *shared_pointer<Shared>(warp_uniform(shared_address(&given)));
  const int lane = threadIdx.x % 32, warp = threadIdx.x % 128 / 32, member = lane % 4 / TOKEN_LANES;
  // A lane has sums of keys lane / 4 and 8 further on. Where lanes share a token, the odd one finishes the second.
  const int own_key = 16 * warp + lane / 4 + (TOKEN_LANES > 1 ? lane % 2 * 8 : 0);
  float weights[MMAS][MMA_COLUMNS / 4];
  UNROLL for (int i = 0; i < COLUMNS / 4; ++i) {
    weights[i / (MMA_COLUMNS / 4)][i % (MMA_COLUMNS / 4)] = s.weights[i / 2 * 8 + lane % 4 * 2 + i % 2];
  }
  const u64 queries = wgmma_descriptor(shared_address(s.queries));
  // Where all four lanes share a token, two of them store nothing.
  const int members = TOKEN_LANES == 4 && lane % 4 > 1 ? 0 : group.members - member;
  const int first_key = warp_uniform(group.first_key_of(consumer)), stop_key = warp_uniform(group.stop_key);
  const int mma_stride = warp_uniform(MMA_TOKENS * group.row_length);
  float* to = group.scores + member * group.row_length + first_key + own_key;
  float best[MMAS];  // of this lane's last scores
  // A warp's 16 keys are a run. Its maxima are found behind the next MMAs, without which scoring takes 10% longer.
  auto keep_maxima = [&] {
    UNROLL for (float& each : best) each = lanes_max<4, 16>(TOKEN_LANES > 1 ? lanes_max<1, 1>(each) : each);
    float* first = maximum_of(p, to - CONSUMERS * SUBTILE);
    UNROLL for (int m = 0; m < MMAS; ++m)
      store_if(m * MMA_TOKENS < members && own_key % SCORE_RUN == 0, first + m * (mma_stride / SCORE_RUN), best[m]);
  };

  for (int key = first_key; key < stop_key; key += CONSUMERS * SUBTILE, to += CONSUMERS * SUBTILE, ring.advance()) {
    s.full[consumer][ring.stage].wait(ring.phase);
    const u32 keys = shared_address(s.keys[consumer][ring.stage]);
    const float* scales = s.scales[consumer][ring.stage] + own_key;
    const float2 scale = {scales[0], TOKEN_LANES == 1 ? scales[8] : 0};
    if (!ONLY_TMA) fence_async_proxy();
    float2 scores[MMAS];
    UNROLL for (int m = 0; m < MMAS; ++m) {
      float dots[MMA_COLUMNS / 2];
      wgmma_fence();
      UNROLL for (int k = 0; k < 4 * PANELS; ++k) {
        const u64 b = wgmma_advance(queries, k / 4 * QUERY_PANEL + m * MMA_COLUMNS * 128 + k % 4 * 32);
        const u64 a = wgmma_advance(wgmma_descriptor(keys), k / 4 * KEY_PANEL + k % 4 * 32);
        if constexpr (!PLAIN_KEYS) wgmma_e4m3(dots, a, b, k > 0);
        else if constexpr (HALF) wgmma_f16(dots, a, b, k > 0);
        else wgmma_bf16(dots, a, b, k > 0);
      }
      wgmma_commit();
      if (m == 0 && LONG_ROW && key > first_key) keep_maxima();
      wgmma_wait<0>();
      pin(dots);
      if (m == MMAS - 1) s.empty[consumer][ring.stage].arrive();
      float2 sums = sum_heads(dots, weights[m]);
      if (TOKEN_LANES > 1)  // each lane trades the sum of its partner's key for that of its own
        sums.x = (lane % 2 ? sums.y : sums.x) + __shfl_xor_sync(ALL_LANES, lane % 2 ? sums.x : sums.y, 1);
      if (TOKEN_LANES > 2) sums.x += __shfl_xor_sync(ALL_LANES, sums.x, 2);
      scores[m] = {sums.x * scale.x, sums.y * scale.y};
    }
    UNROLL for (int m = 0; m < MMAS; ++m) {
      store_if(m * MMA_TOKENS < members, to + m * mma_stride, scores[m].x);
      if (TOKEN_LANES == 1) store_if(m * MMA_TOKENS < members, to + m * mma_stride + 8, scores[m].y);
      best[m] = TOKEN_LANES == 1 ? fmaxf(scores[m].x, scores[m].y) : scores[m].x;
    }
  }
  if (LONG_ROW && stop_key > first_key) keep_maxima();
}

DEVICE void hide_other_branches(const Tokens& tokens, const Group& group) {
  named_sync(ALL_CONSUMERS, CONSUMER_THREADS);
  for (int member = 0; member < group.members && threadIdx.x < 64; ++member) {
    const int token = group.token + member, position = tokens.prefixes[token] + threadIdx.x;
    if (position < group.first_key || position >= group.stop_key) continue;
    if ((tokens.ancestors[token] >> threadIdx.x) & 1) continue;
    group.scores[member * group.row_length + position] = NEG_INF;
  }
}

DYNAMIC_SHARED(Shared);

extern "C" __global__ void __launch_bounds__(THREADS, 1) score(const __grid_constant__ Pass given) {
  Shared& s = dynamic_shared<Shared>();
  const Params& p = params_of(given.params);
  const int pass = given.index;
  // A later pass starts after the first has read the plan, so it can see at once that it has no work.
  if (pass > 0 && p.tokens.pass_starts[pass] == p.tokens.pass_starts[pass + 1]) return pdl_exit();
  if (threadIdx.x < CONSUMERS * STAGES) {
    const int consumer = threadIdx.x / STAGES, stage = threadIdx.x % STAGES;
    s.full[consumer][stage].init(ONLY_TMA ? 1 : 32);
    s.empty[consumer][stage].init(128);
    Mbarrier::publish();
  }
  if (threadIdx.x >= THREADS - GROUPS_AHEAD) {
    s.found[threadIdx.x % GROUPS_AHEAD].init(1);
    s.taken[threadIdx.x % GROUPS_AHEAD].init(THREADS - 32);
  }
  if (TMA && RELAYED && threadIdx.x == 32) p.pages.acquire();
  if (TMA && threadIdx.x == 32) p.pages.prefetch();
  prefetch_facts(p.tokens);
  __syncthreads();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4 * CONSUMERS) {
    raise_registers<152>();
    Ring<STAGES> ring;
    each_group<true>(s, [&](const Group& group) {
      quantise_queries(p, s, group);
      if (MAXIMA && warp_uniform(group.row_length) >= p.long_row) consume<true>(p, s, group, warp / 4, ring);
      else consume<false>(p, s, group, warp / 4, ring);
      if (TREES) hide_other_branches(p.tokens, group);
    });
  } else {
    lower_registers<56>();
    if (warp % 4 < CONSUMERS) produce(p, s, warp % 4);
    else hand_out_groups(p, s, pass);
  }
}
