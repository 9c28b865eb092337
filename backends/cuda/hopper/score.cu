// The indexer's logits, scale[s] * sum_h weight[t, h] * relu(q[t, h] . k[s]), packed as the plan says.
//
// A block takes an equal run of the pass's tiles, in subtiles of 64 keys. The keys are an MMA's 64 rows and all heads
// of a group's tokens are its columns, so a group reads its keys once. Warps are specialised. Three consumer warpgroups
// take subtiles in turn, and hide each other's sums behind their MMAs. Each has a producer warp, which fills its ring
// while the consumers quantise the group's queries. One more warp prefetches the inputs of the groups ahead.
//
//   3 x  producer --TMA or cp.async, full--> ring --> consumer --> scores
//            ^-----------------empty---------------------'  (queries: named barrier ALL_CONSUMERS)
//
// Generated constants, beside those of tokens.cuh and quantise.cuh:
//   HEADS    index heads                   GROUP      the most tokens in a group
//   STAGES   subtiles in a ring            READ_ONCE  whether no other group needs a group's keys
//   PAGE     slots in a cache page         TMA        whether the cache's layout lets TMA copy a subtile
//   RELAYED  see passes.cuh                HADAMARD   whether queries are rotated
//   PLAIN_KEYS  whether keys, and so queries, keep the inputs' 16 bits. They then lie in two panels, and have no scales
#include "passes.cuh"
#include "quantise.cuh"
#include "tokens.cuh"
#include "wgmma.cuh"

constexpr int CONSUMERS = 3, CONSUMER_THREADS = 128 * CONSUMERS, THREADS = CONSUMER_THREADS + 128;
constexpr int ALL_CONSUMERS = 1;  // a named barrier
constexpr int SUBTILE = 64, SUBTILES_PER_TILE = SCORE_TILE / SUBTILE, HEAD_SLOTS = (HEADS + 15) / 16 * 16;
// One MMA takes MMA_TOKENS tokens. Four lanes share each of its rows, and the columns are ordered so that a
// token's heads fall to TOKEN_LANES of them.
constexpr int MMA_TOKENS = GROUP > 2 && HEAD_SLOTS <= 32 ? 4 : GROUP > 1 && HEAD_SLOTS <= 64 ? 2 : 1;
constexpr int TOKEN_LANES = 4 / MMA_TOKENS, MMA_COLUMNS = MMA_TOKENS * HEAD_SLOTS;
constexpr int MMAS = (GROUP + MMA_TOKENS - 1) / MMA_TOKENS, COLUMNS = MMAS * MMA_COLUMNS;
// The subtiles that take as long as a group's queries. With few columns, the rings hide that.
constexpr int QUERY_COST = COLUMNS > 64 ? COLUMNS / 16 : 0;
// With TMA, a subtile whose keys are contiguous in the cache is one copy. Under a page table all subtiles are.
constexpr bool ONLY_TMA = TMA && TABLE_PAGE > 1;

constexpr int PANELS = PLAIN_KEYS ? 2 : 1, KEY_PANEL = SUBTILE * 128, QUERY_PANEL = COLUMNS * 128;  // bytes

struct Shared {
  u8 queries[PANELS * QUERY_PANEL];
  u8 keys[CONSUMERS][STAGES][PANELS * KEY_PANEL];
  float scales[CONSUMERS][STAGES][SUBTILE];
  float weights[COLUMNS];
  Mbarrier full[CONSUMERS][STAGES], empty[CONSUMERS][STAGES];
};

// The piece of a group's work that falls to this block.
struct Group {
  int token, members, first_key, stop_key, row_length;
  const Entry* table;
  float* scores;

  DEVICE int first_key_of(int consumer) const { return first_key + consumer * SUBTILE; }
};

// Where the block's share of the pass's subtiles starts and stops. `stops` are the tiles at which 128 runs of tokens end.
// With few groups, a block that spans two would finish last. So each run with work is charged for its queries.
DEVICE uint2 own_share(const int (&stops)[4], u32 first, u32 subtiles, bool few_groups) {
  auto even_share = [](u32 all) {
    const u32 each = all / gridDim.x, spare = all % gridDim.x, start = each * blockIdx.x + min(spare, blockIdx.x);
    return uint2{start, start + each + (blockIdx.x < spare)};
  };
  if (!QUERY_COST || !few_groups) return even_share(subtiles);
  const int lane = threadIdx.x % 32;
  u32 lengths[4], starts[4], charges = 0, last_end = 0;  // the starts include the charges
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32 end = min(max(stops[i] * u32(SUBTILES_PER_TILE), first) - first, subtiles);
    const u32 end_before = __shfl_up_sync(ALL_LANES, end, 1), start = lane ? end_before : last_end;
    const u32 working = __ballot_sync(ALL_LANES, end > start);
    lengths[i] = end - start;
    starts[i] = start + charges + QUERY_COST * __popc(working << (31 - lane));
    charges += QUERY_COST * __popc(working);
    last_end = __shfl_sync(ALL_LANES, end, 31);
  }
  auto subtiles_before = [&](u32 cost) {
    u32 own = 0;
    UNROLL for (int i = 0; i < 4; ++i) own += min(max(cost, starts[i]) - starts[i], lengths[i]);
    return __reduce_add_sync(ALL_LANES, own);
  };
  const uint2 costs = even_share(subtiles + charges);
  return {subtiles_before(costs.x), subtiles_before(costs.y)};
}

// Calls `visit(group)` for each of the block's groups. Every warp walks them by itself.
template <class Visit> DEVICE void each_group(const Params& p, int pass, Visit visit) {
  const Tokens& tokens = p.tokens;
  const int lane = threadIdx.x % 32, max_tokens = tokens.max_tokens;
  // A 128-way search finds the token that owns a tile. This reads where 128 runs of `stride` tokens end, 4 a lane.
  auto stops_of = [&](int first, int stride, int (&stops)[4]) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int last = first + (32 * i + lane + 1) * stride - 1;
      stops[i] = last < max_tokens ? tokens.tile_stops[last] : 0x7fffffff;
    }
  };
  const int first_stride = (max_tokens + 127) / 128;
  int first_stops[4];
  stops_of(0, first_stride, first_stops);
  const u32 first = warp_uniform(tokens.pass_starts[pass]) * u32(SUBTILES_PER_TILE);
  const u32 subtiles = warp_uniform(tokens.pass_starts[pass + 1]) * u32(SUBTILES_PER_TILE) - first;
  const uint2 share = own_share(first_stops, first, subtiles, max_tokens > GROUP && first_stride <= GROUP);
  u32 subtile = first + share.x;
  const u32 stop = first + share.y;

  for (bool fresh = true; subtile < stop; fresh = false) {
    const int tile = subtile / SUBTILES_PER_TILE;
    int token = 0, stops[4] = {first_stops[0], first_stops[1], first_stops[2], first_stops[3]};
    if (!fresh) stops_of(0, first_stride, stops);
    for (int stride = first_stride;;) {
      const int runs_before = (stops[0] <= tile) + (stops[1] <= tile) + (stops[2] <= tile) + (stops[3] <= tile);
      token += stride * __reduce_add_sync(ALL_LANES, runs_before);
      if (stride == 1) break;
      stride = (stride + 127) / 128;
      stops_of(token, stride, stops);
    }
    const int size = tokens.group_sizes[token];
    const int first_tile = tokens.tile_starts[token], stop_tile = tokens.tile_stops[token];
    const int visible = lane < GROUP && token + lane < max_tokens ? tokens.visible[token + lane] : 0;
    const u32 origin = first_tile * u32(SUBTILES_PER_TILE), end = min(stop, stop_tile * u32(SUBTILES_PER_TILE));
    visit(Group{token, min(size, int(p.query_tokens) - token), int(subtile - origin) * SUBTILE,
                min(int(end - origin) * SUBTILE, __reduce_max_sync(ALL_LANES, lane < size ? visible : 0)),
                (stop_tile - first_tile) * SCORE_TILE, table_row(tokens, token),
                p.scores + i64(tokens.score_offsets[token]) * SCORE_TILE});
    subtile = end;
  }
}

// ---- The producers and the prefetcher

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
    if constexpr (ONLY_TMA) {
      if (!elect_one()) return;
      const bool stored = in_cache(p.tokens, group.table, entries[0], cache.slots);
      copy_by_tma(p, cache, stored, entries[0], u32(key) % PAGE, keys, scales, full);
    } else if (const u32 slot = u32(entries[0]) - lane; TMA && is_contiguous(slot, cache)) {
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

DEVICE void produce(const Params& p, Shared& s, int pass, int consumer) {
  // The table is read AHEAD subtiles at a time, a batch before its use: as many as fit in the registers.
  constexpr int AHEAD = ONLY_TMA ? 4 : TMA ? 2 : RELAYED ? 3 : 4, STRIDE = CONSUMERS * SUBTILE;
  const Cache cache = {p.index, p.page_stride, int(p.cache_slots)};
  Ring<STAGES> ring;
  each_group(p, pass, [&](const Group& group) {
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

DEVICE i64 weight_index(const Params& p, int token, int head) {
  return token * p.weight_token_stride + head * p.weight_head_stride;
}

DEVICE void prefetch_groups(const Params& p, int pass) {
  each_group(p, pass, [&](const Group& group) {
    const int lane = threadIdx.x % 32, position = group.first_key + lane * SUBTILE;
    if (position < group.stop_key) prefetch(group.table + u32(position) / TABLE_PAGE);
    for (int i = lane; i < group.members * HEADS; i += 32) {
      const int token = group.token + i / HEADS, head = i % HEADS;
      const u16* query = p.queries + token * p.token_stride + head * p.head_stride;
      prefetch(query);
      prefetch(query + 64);
      prefetch(static_cast<const u8*>(p.weights) + weight_index(p, token, head) * (p.weight_type ? 2 : 4));
    }
  });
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
  UNROLL_BY(1) for (int number = warp_first; number < group.members * HEAD_SLOTS; number += ROUND) {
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
  UNROLL for (int i = 0; i < MMA_COLUMNS / 2; ++i) {
    sums[i / 2 % 2] = fmaf(relu(dots[i]), weights[i / 4 * 2 + i % 2], sums[i / 2 % 2]);
  }
  return {sums[0], sums[1]};
}

DEVICE void consume(Shared& s, const Group& group, int consumer, Ring<STAGES>& ring) {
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

  for (int key = first_key; key < stop_key; key += CONSUMERS * SUBTILE, to += CONSUMERS * SUBTILE, ring.advance()) {
    s.full[consumer][ring.stage].wait(ring.phase);
    const u32 keys = shared_address(s.keys[consumer][ring.stage]);
    const float* scales = s.scales[consumer][ring.stage] + own_key;
    const float2 scale = {scales[0], TOKEN_LANES == 1 ? scales[8] : 0};
    if (!ONLY_TMA) fence_async_proxy();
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
      wgmma_wait<0>();
      pin(dots);
      if (m == MMAS - 1) s.empty[consumer][ring.stage].arrive();
      float2 sums = sum_heads(dots, weights[m]);
      if (TOKEN_LANES > 1)  // each lane trades the sum of its partner's key for that of its own
        sums.x = (lane % 2 ? sums.y : sums.x) + __shfl_xor_sync(ALL_LANES, lane % 2 ? sums.x : sums.y, 1);
      if (TOKEN_LANES > 2) sums.x += __shfl_xor_sync(ALL_LANES, sums.x, 2);
      store_if(m * MMA_TOKENS < members, to + m * mma_stride, sums.x * scale.x);
      if (TOKEN_LANES == 1) store_if(m * MMA_TOKENS < members, to + m * mma_stride + 8, sums.y * scale.y);
    }
  }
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
  if (TMA && RELAYED && threadIdx.x == 32) p.pages.acquire();
  if (TMA && threadIdx.x == 32) p.pages.prefetch();
  prefetch_facts(p.tokens);
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4 * CONSUMERS) {
    raise_registers<152>();
    Ring<STAGES> ring;
    each_group(p, pass, [&](const Group& group) {
      quantise_queries(p, s, group);
      consume(s, group, warp / 4, ring);
      if (TREES) hide_other_branches(p.tokens, group);
    });
  } else {
    lower_registers<56>();
    if (warp % 4 < CONSUMERS) produce(p, s, pass, warp % 4);
    else prefetch_groups(p, pass);
  }
}
