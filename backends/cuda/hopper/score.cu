// Scores fp8 index keys: scale[s] * sum_h weight[t, h] * relu(q[t, h] . k[s]), packed as the plan's schedule says.
//
// A block takes an equal run of the pass's tiles, in steps of 64 keys. The keys are the product's 64 rows and all heads
// of a group's tokens are its columns, so a group reads its keys once. TEAMS warpgroups take steps in turn, and hide
// each other's sums behind their products. Each is fed by a warp of its own through a ring of STAGES, which fills while
// the teams quantise the group's queries. One more warp scouts the groups ahead, to bring their inputs into the caches.
#include "passes.cuh"
#include "quantise.cuh"
#include "tokens.cuh"
#include "wgmma.cuh"

constexpr int TEAMS = 3, TEAM_THREADS = 128 * TEAMS, THREADS = TEAM_THREADS + 128, ALL_TEAMS = 1;  // a named barrier
constexpr int STEP = 64, STEPS_PER_TILE = SCORE_TILE / STEP, HEAD_SLOTS = (HEADS + 15) / 16 * 16;
// One product takes PART_TOKENS tokens. Four lanes share each of its rows, and the columns are ordered so that a
// token's heads fall to TOKEN_LANES of them.
constexpr int PART_TOKENS = GROUP > 2 && HEAD_SLOTS <= 32 ? 4 : GROUP > 1 && HEAD_SLOTS <= 64 ? 2 : 1;
constexpr int TOKEN_LANES = 4 / PART_TOKENS, PART_COLUMNS = PART_TOKENS * HEAD_SLOTS;
constexpr int PARTS = (GROUP + PART_TOKENS - 1) / PART_TOKENS, COLUMNS = PARTS * PART_COLUMNS;
// With BOXES, a step whose keys are neighbours in the cache is one copy. Under a page table all steps are.
constexpr bool ONLY_BOXES = BOXES && TABLE_PAGE > 1;

struct Shared {
  u8 queries[COLUMNS * 128];
  u8 keys[TEAMS][STAGES][STEP * 128];
  float scales[TEAMS][STAGES][STEP];
  float weights[COLUMNS];
  Barrier filled[TEAMS][STAGES], emptied[TEAMS][STAGES];
};

// The part of a group's work that falls to this block.
struct Group {
  int token, members, first_key, stop_key, row_length;
  const Entry* table;
  float* scores;

  DEVICE int first_key_of(int team) const { return first_key + team * STEP; }
};

// Calls `visit(group)` for each of the block's groups. Every warp walks them by itself.
template <class Visit> DEVICE void each_group(const Params& p, int pass, Visit visit) {
  const Tokens& tokens = p.tokens;
  const int lane = threadIdx.x % 32, max_tokens = tokens.max_tokens;
  // The first token from `first` on, of `span`, whose tiles end after `tile`. A round tries 128 of them.
  auto stops_of = [&](int first, int stride, int (&stops)[4]) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int last = first + (32 * i + lane + 1) * stride - 1;
      stops[i] = last < max_tokens ? tokens.tile_stops[last] : 0x7fffffff;
    }
  };
  const int first_stride = (max_tokens + 127) / 128;
  int first_stops[4];
  stops_of(0, first_stride, first_stops);
  const u32 first = warp_uniform(tokens.pass_starts[pass]) * u32(STEPS_PER_TILE);
  const u32 steps = warp_uniform(tokens.pass_starts[pass + 1]) * u32(STEPS_PER_TILE) - first;
  const u32 each = steps / gridDim.x, spare = steps % gridDim.x;
  u32 step = first + each * blockIdx.x + min(spare, blockIdx.x);
  const u32 stop = step + each + (blockIdx.x < spare);

  for (bool fresh = true; step < stop; fresh = false) {
    const int tile = step / STEPS_PER_TILE;
    int token = 0, stops[4] = {first_stops[0], first_stops[1], first_stops[2], first_stops[3]};
    if (!fresh) stops_of(0, first_stride, stops);
    for (int stride = first_stride;; stride = (stride + 127) / 128, stops_of(token, stride, stops)) {
      token += stride * __reduce_add_sync(ALL_LANES, (stops[0] <= tile) + (stops[1] <= tile) + (stops[2] <= tile) +
                                                         (stops[3] <= tile));
      if (stride == 1) break;
    }
    const int size = tokens.group_sizes[token], first_tile = tokens.tile_starts[token],
              stop_tile = tokens.tile_stops[token];
    const int visible = lane < GROUP && token + lane < max_tokens ? tokens.visible[token + lane] : 0;
    const u32 origin = first_tile * u32(STEPS_PER_TILE), end = min(stop, stop_tile * u32(STEPS_PER_TILE));
    visit(Group{token, min(size, int(p.query_tokens) - token), int(step - origin) * STEP,
                min(int(end - origin) * STEP, __reduce_max_sync(ALL_LANES, lane < size ? visible : 0)),
                (stop_tile - first_tile) * SCORE_TILE, table_row(tokens, token),
                p.scores + i64(tokens.score_offsets[token]) * SCORE_TILE});
    step = end;
  }
}

// ---- The feeders and the scout

// A key that is not there keeps stale bytes. Its score is NaN, which is never selected.
struct __align__(16) NoScales {
  u32 bits[STEP];
  constexpr NoScales() : bits() {
    for (u32& each : bits) each = ~0u;
  }
};
__device__ const NoScales NO_SCALES;

// A feeder's own copy of these parameters. Relayed ones would be read again after each of its copies.
struct Cache {
  const u8* pages;
  i64 page_stride;
  int slots;
};

// The table's entries for one step: one for all its keys, or one for each of this lane's two.
struct Pages {
  static constexpr int ENTRIES = ONLY_BOXES ? 1 : 2;
  Entry entries[ENTRIES];

  DEVICE static int position(int key, int i) { return ONLY_BOXES ? key : key + 32 * i + threadIdx.x % 32; }

  DEVICE void look_up(const Group& group, int key) {
    UNROLL for (int i = 0; i < ENTRIES; ++i) {
      entries[i] = position(key, i) < group.stop_key ? group.table[u32(position(key, i)) / TABLE_PAGE] : 0;
    }
  }

  DEVICE void copy(const Params& p, const Cache& cache, const Group& group, int key, u32 keys, u32 scales,
                   Barrier& filled) const {
    const u32 lane = threadIdx.x % 32;
    if constexpr (ONLY_BOXES) {
      if (!elected()) return;
      const bool stored = in_cache(p.tokens, group.table, entries[0], cache.slots);
      copy_box(p, cache, stored, entries[0], u32(key) % PAGE, keys, scales, filled);
    } else if (const u32 slot = u32(entries[0]) - lane; BOXES && is_box(slot, cache)) {
      if (elected()) copy_box(p, cache, true, slot / PAGE, slot % PAGE, keys, scales, filled);
      else filled.arrive();
    } else {
      copy_rows(p, cache, group, key, keys, scales, filled);
    }
  }

  // Whether a slot table's entries count up from `slot`, as they do where an engine hands out whole pages.
  DEVICE bool is_box(u32 slot, const Cache& cache) const {
    const u32 first = __shfl_sync(ALL_LANES, slot, 0);
    const Entry own = first + threadIdx.x % 32;
    return __all_sync(ALL_LANES,
                      first % STEP == 0 && first < cache.slots && entries[0] == own && entries[1] == own + 32);
  }

  DEVICE static void copy_box(const Params& p, const Cache& cache, bool stored, u32 page, u32 first, u32 keys,
                              u32 scales, Barrier& filled) {
    const u64 policy = cache_policy<READ_ONCE>();
    const void* from = cache.pages + page * cache.page_stride + PAGE * 128 + 4 * first;
    filled.arrive_expecting(STEP * (stored ? 128 + 4 : 4));
    if (stored) p.pages.copy_box(keys, 0, first, page, filled, policy);
    copy_bulk(scales, stored ? from : &NO_SCALES, 4 * STEP, filled, policy);
  }

  DEVICE void copy_rows(const Params& p, const Cache& cache, const Group& group, int key, u32 keys, u32 scales,
                        Barrier& filled) const {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (int half = 0; half < ENTRIES; ++half) {
      const u32 at = position(key, half), slot = u32(entries[half]) * TABLE_PAGE + at % TABLE_PAGE;
      const bool stored = at < group.stop_key && in_cache(p.tokens, group.table, entries[half], cache.slots);
      const u8* page = cache.pages + slot / PAGE * cache.page_stride;
      const u64 own = stored ? reinterpret_cast<u64>(page + chunk_offset(slot % PAGE, 0)) : 0;
      UNROLL_BY(4) for (int i = 0; i < 8; ++i) {
        const int row = 4 * i + lane / 8;
        const u8* from = reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, own, row));
        if (from) copy16(keys + half * 4096 + swizzled(row, lane), from + chunk_offset(0, lane % 8));
      }
      const void* from = page + PAGE * 128 + slot % PAGE * 4;
      copy4(scales + 128 * half + 4 * lane, stored ? from : &NO_SCALES);
    }
    filled.arrive_after_copies();
  }
};

DEVICE void feed(const Params& p, Shared& s, int pass, int team) {
  // The table is read AHEAD steps at a time, a batch before its use: as many as fit in the registers.
  constexpr int AHEAD = ONLY_BOXES ? 4 : BOXES ? 2 : RELAYED ? 3 : 4, STRIDE = TEAMS * STEP;
  const Cache cache = {p.index, p.page_stride, int(p.cache_slots)};
  Ring<STAGES> ring;
  each_group(p, pass, [&](const Group& group) {
    Pages pages[AHEAD], next[AHEAD];
    UNROLL for (int i = 0; i < AHEAD; ++i) next[i].look_up(group, group.first_key_of(team) + i * STRIDE);
    for (int key = group.first_key_of(team); key < group.stop_key;) {
      UNROLL for (int i = 0; i < AHEAD; ++i) pages[i] = next[i];
      UNROLL for (int i = 0; i < AHEAD; ++i) next[i].look_up(group, key + (AHEAD + i) * STRIDE);
      UNROLL for (int i = 0; i < AHEAD && key < group.stop_key; ++i, key += STRIDE, ring.advance()) {
        s.emptied[team][ring.stage].wait(ring.lap - 1);
        const u32 keys = shared_address(s.keys[team][ring.stage]), scales = shared_address(s.scales[team][ring.stage]);
        pages[i].copy(p, cache, group, key, keys, scales, s.filled[team][ring.stage]);
        __syncwarp();
      }
    }
  });
  wait_all_copies();
}

DEVICE i64 weight_index(const Params& p, int token, int head) {
  return token * p.weight_token_stride + head * p.weight_head_stride;
}

DEVICE void scout(const Params& p, int pass) {
  each_group(p, pass, [&](const Group& group) {
    const int lane = threadIdx.x % 32, position = group.first_key + lane * STEP;
    if (position < group.stop_key) prefetch(group.table + u32(position) / TABLE_PAGE);
    for (int i = lane; i < group.members * HEADS; i += 32) {
      const int token = group.token + i / HEADS, head = i % HEADS;
      const u16* query = p.queries + token * p.token_stride + head * p.head_stride;
      prefetch(query), prefetch(query + 64);
      prefetch(static_cast<const u8*>(p.weights) + weight_index(p, token, head) * (p.weight_type ? 2 : 4));
    }
  });
}

// ---- The teams

struct Query {
  Quarter values;
  u32 weight = 0;

  DEVICE Query(const Params& p, const Group& group, int column) {
    constexpr int RUN = 2 * TOKEN_LANES;  // neighbouring columns of one token
    const int member = column / PART_COLUMNS * PART_TOKENS + column % 8 / RUN;
    const int token = group.token + member, head = column % PART_COLUMNS / 8 * RUN + column % RUN;
    if (member >= group.members || head >= HEADS) return;
    values.load(p.queries + token * p.token_stride + head * p.head_stride);
    const i64 at = weight_index(p, token, head);
    weight = p.weight_type ? static_cast<const u16*>(p.weights)[at] : static_cast<const u32*>(p.weights)[at];
  }

  DEVICE void store(const Params& p, Shared& s, int column) {
    if (HADAMARD) values.rotate();
    uint4 codes[2];
    const float scale = values.quantise(codes);
    UNROLL for (int i = 0; i < 2; ++i) {
      *reinterpret_cast<uint4*>(s.queries + swizzled(column, threadIdx.x % TILE_LANES * 2 + i)) = codes[i];
    }
    const float value = p.weight_type == 0   ? __uint_as_float(weight)
                        : p.weight_type == 1 ? bf16_low(weight)
                                             : f16_low(weight);
    if (threadIdx.x % TILE_LANES == 0) s.weights[column] = value * scale;
  }
};

DEVICE void quantise_queries(const Params& p, Shared& s, const Group& group) {
  constexpr int ROUND = TEAM_THREADS / TILE_LANES;
  const int warp_column = warp_uniform(threadIdx.x / TILE_LANES), own = threadIdx.x % 32 / TILE_LANES;
  Query next(p, group, warp_column + own);
  named_sync(ALL_TEAMS, TEAM_THREADS);  // the last group's have been used
  UNROLL_BY(1) for (int column = warp_column; column < COLUMNS; column += ROUND) {
    Query query = next;
    next = Query(p, group, column + ROUND + own);
    query.store(p, s, column + own);
  }
  fence_async_proxy();
  named_sync(ALL_TEAMS, TEAM_THREADS);
}

// The sums over this thread's columns, for its two keys.
DEVICE float2 sum_heads(const float (&dots)[PART_COLUMNS / 2], const float (&weights)[PART_COLUMNS / 4]) {
  float sums[2] = {};
  UNROLL for (int i = 0; i < PART_COLUMNS / 2; ++i) {
    sums[i / 2 % 2] = fmaf(relu(dots[i]), weights[i / 4 * 2 + i % 2], sums[i / 2 % 2]);
  }
  return {sums[0], sums[1]};
}

DEVICE void score_keys(Shared& s, const Group& group, int team, Ring<STAGES>& ring) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x % 128 / 32, member = lane % 4 / TOKEN_LANES;
  const int own_key = 16 * warp + lane / 4 + (TOKEN_LANES > 1 ? lane % 2 * 8 : 0);
  float weights[PARTS][PART_COLUMNS / 4];
  UNROLL for (int i = 0; i < COLUMNS / 4; ++i) {
    weights[i / (PART_COLUMNS / 4)][i % (PART_COLUMNS / 4)] = s.weights[i / 2 * 8 + lane % 4 * 2 + i % 2];
  }
  const u64 queries = describe_tile(shared_address(s.queries));
  const int members = TOKEN_LANES == 4 && lane % 4 > 1 ? 0 : group.members - member;
  const int first_key = warp_uniform(group.first_key_of(team)), stop_key = warp_uniform(group.stop_key);
  const int part_stride = warp_uniform(PART_TOKENS * group.row_length);
  float* to = group.scores + member * group.row_length + first_key + own_key;

  for (int key = first_key; key < stop_key; key += TEAMS * STEP, to += TEAMS * STEP, ring.advance()) {
    s.filled[team][ring.stage].wait(ring.lap);
    const u32 keys = shared_address(s.keys[team][ring.stage]);
    const float* scales = s.scales[team][ring.stage] + own_key;
    const float2 scale = {scales[0], TOKEN_LANES == 1 ? scales[8] : 0};
    if (!ONLY_BOXES) fence_async_proxy();
    UNROLL for (int part = 0; part < PARTS; ++part) {
      float dots[PART_COLUMNS / 2];
      wgmma_begin();
      UNROLL for (int k = 0; k < 4; ++k) {
        const u64 b = advance_tile(queries, part * PART_COLUMNS * 128 + 32 * k);
        wgmma_e4m3(dots, advance_tile(describe_tile(keys), 32 * k), b, k > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(dots);
      if (part == PARTS - 1) s.emptied[team][ring.stage].arrive();
      float2 sums = sum_heads(dots, weights[part]);
      if (TOKEN_LANES > 1)
        sums.x = (lane % 2 ? sums.y : sums.x) + __shfl_xor_sync(ALL_LANES, lane % 2 ? sums.x : sums.y, 1);
      if (TOKEN_LANES > 2) sums.x += __shfl_xor_sync(ALL_LANES, sums.x, 2);
      store_if(part * PART_TOKENS < members, to + part * part_stride, sums.x * scale.x);
      if (TOKEN_LANES == 1) store_if(part * PART_TOKENS < members, to + part * part_stride + 8, sums.y * scale.y);
    }
  }
}

DEVICE void hide_other_branches(const Tokens& tokens, const Group& group) {
  named_sync(ALL_TEAMS, TEAM_THREADS);
  for (int member = 0; member < group.members && threadIdx.x < 64; ++member) {
    const int token = group.token + member, position = tokens.prefixes[token] + threadIdx.x;
    if (position < group.first_key || position >= group.stop_key || tokens.ancestors[token] >> threadIdx.x & 1)
      continue;
    group.scores[member * group.row_length + position] = NEG_INF;
  }
}

DYNAMIC_SHARED(Shared);

extern "C" __global__ void __launch_bounds__(THREADS, 1) score(const __grid_constant__ Pass given) {
  Shared& s = dynamic_shared<Shared>();
  const Params& p = params_of(given.params);
  const int pass = given.index;
  // A later pass starts after the first has read the plan, so it can see at once that it has no work.
  if (pass > 0 && p.tokens.pass_starts[pass] == p.tokens.pass_starts[pass + 1]) return leave();
  if (threadIdx.x < TEAMS * STAGES) {
    const int team = threadIdx.x / STAGES, stage = threadIdx.x % STAGES;
    s.filled[team][stage].init(ONLY_BOXES ? 1 : 32), s.emptied[team][stage].init(128);
    Barrier::publish();
  }
  if (BOXES && RELAYED && threadIdx.x == 32) p.pages.acquire();
  if (BOXES && threadIdx.x == 32) p.pages.prefetch();
  prefetch_facts(p.tokens);
  __syncthreads();
  await_predecessor();
  admit_successor();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4 * TEAMS) {
    raise_registers<152>();
    Ring<STAGES> ring;
    each_group(p, pass, [&](const Group& group) {
      quantise_queries(p, s, group);
      score_keys(s, group, warp / 4, ring);
      if (TREES) hide_other_branches(p.tokens, group);
    });
  } else {
    lower_registers<56>();
    if (warp % 4 < TEAMS) feed(p, s, pass, warp % 4);
    else scout(p, pass);
  }
}
