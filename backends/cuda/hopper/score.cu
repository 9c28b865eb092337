// Scores fp8 index keys: scale[s] * sum_h weight[t, h] * relu(q[t, h] . k[s]), packed as the plan's schedule says.
//
// A block is one warpgroup, and takes an equal run of the pass's tiles in steps of 64 keys. The keys are the product's
// 64 rows and all heads of a group's tokens are its columns, so a group reads its keys once. Each warp streams its own
// 16 keys through a ring of STAGES copies and hands them to wgmma in registers, so a step needs no barrier. The blocks
// that share a multiprocessor hide each other's sums behind their products.
#include "tokens.cuh"
#include "wgmma.cuh"

constexpr int THREADS = 128, STEP = 64, STEPS_PER_TILE = SCORE_TILE / STEP;
// Over 128 columns make two products, so that the first is summed while the second runs.
constexpr int PARTS = GROUP * HEAD_SLOTS > 128 ? 2 : 1;
constexpr int PART_TOKENS = (GROUP + PARTS - 1) / PARTS, PART_COLUMNS = PART_TOKENS * HEAD_SLOTS;
constexpr int COLUMNS = PARTS * PART_COLUMNS, PAIRS = (PART_TOKENS + 1) / 2;
constexpr bool WARP_IN_ONE_PAGE = TABLE_PAGE % 16 == 0;

struct Params {
  Tokens tokens;
  const u8* cache;
  i64 page_stride, cache_slots;
  const u8* codes;
  const float* weights;
  i64 query_tokens;
  float* scores;
  i64 pass;
};

struct Stage {
  u8 keys[16 * 128];
  float scales[16];
  u8 to_next_row[64];
};

struct Shared {
  u8 queries[COLUMNS * 128];
  Stage rings[4][STAGES];
};

// One warp's copies of a group's keys. The table is read a step ahead of the copies that need it.
struct KeyStream {
  const Params& p;
  const Entry* table;
  Stage* ring;
  int position, stop;  // this lane's next key, and the end of the keys that this block needs
  Entry entry;

  DEVICE KeyStream(const Params& p, const Entry* table, Stage* ring, int first_key, int stop)
      : p(p), table(table), ring(ring), stop(stop) {
    position = first_key + threadIdx.x / 32 * 16 + (WARP_IN_ONE_PAGE ? 0 : threadIdx.x % 16);
  }

  DEVICE Entry look_up(int at) const { return at < stop ? table[u32(at) / TABLE_PAGE] : 0; }

  DEVICE void start() {
    Entry entries[STAGES + 1];
    UNROLL for (int i = 0; i <= STAGES; ++i) entries[i] = look_up(position + i * STEP);
    UNROLL for (int i = 0; i < STAGES; ++i) copy(ring[i], entries[i]);
    entry = entries[STAGES];
  }

  DEVICE void refill(Stage& stage) {
    copy(stage, entry);
    entry = look_up(position);
  }

  DEVICE static u32 chunk_offset(u32 key, u32 chunk) {
    return PRESHUFFLED ? key / 16 * 2048 + chunk * 256 + key % 16 * 16 : key * 128 + chunk * 16;
  }

  DEVICE void copy(Stage& stage, Entry page) {
    const u32 lane = threadIdx.x % 32, keys = shared_address(stage.keys);
    const bool stored = position < stop && p.tokens.in_cache(page, p.cache_slots);
    if constexpr (WARP_IN_ONE_PAGE) {
      const u8* base = p.cache + u32(page) * p.page_stride;
      const u32 first = u32(position) % TABLE_PAGE / 16 * 16;
      if (stored) {
        const u8* from = base + chunk_offset(first, 0) + chunk_offset(lane / 8, lane % 8);
        UNROLL for (int i = 0; i < 4; ++i) copy16(keys + swizzled(4 * i + lane / 8, lane), from + chunk_offset(4 * i, 0));
        if (lane < 4) copy16(shared_address(stage.scales + 4 * lane), base + PAGE * 128 + 4 * first + 16 * lane);
      }
    } else {
      const int slot = stored ? int(u32(page) * TABLE_PAGE + u32(position) % TABLE_PAGE) : -1;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int row = 4 * i + lane / 8, at = __shfl_sync(ALL_LANES, slot, row);
        const u8* from = p.cache + u32(at) / PAGE * p.page_stride + chunk_offset(u32(at) % PAGE, lane % 8);
        if (at >= 0) copy16(keys + swizzled(row, lane), from);
      }
      const u8* scale = p.cache + u32(slot) / PAGE * p.page_stride + PAGE * 128 + u32(slot) % PAGE * 4;
      if (stored && lane < 16) copy4(shared_address(stage.scales + lane), scale);
    }
    // A key that is not there keeps stale bytes. Its score is NaN, which is never selected.
    if (!stored && lane < 16) stage.scales[lane] = QUIET_NAN;
    commit_copies();
    position += STEP;
  }
};

// The first token of the group that owns `tile`, by a search that tries one candidate per thread.
DEVICE int find_group(const Tokens& tokens, int tile) {
  int first = 0, span = tokens.max_tokens;
  while (span > 1) {
    span = (span + THREADS - 1) / THREADS;
    const int last = first + (threadIdx.x + 1) * span - 1;
    first += span * __syncthreads_count(last < tokens.max_tokens && tokens.tile_stops[last] <= tile);
  }
  return first;
}

// Sums one token's heads for this thread's two keys, over the columns that this thread holds.
DEVICE float2 sum_heads(const float (&dots)[PART_COLUMNS / 2], const float2 (&weights)[PART_COLUMNS / 8], int token) {
  float2 sums = {};
  if (token >= PART_TOKENS) return sums;
  UNROLL for (int i = token * HEAD_SLOTS / 8; i < (token + 1) * HEAD_SLOTS / 8; ++i) {
    sums.x = fmaf(fmaxf(dots[4 * i + 1], 0), weights[i].y, fmaf(fmaxf(dots[4 * i], 0), weights[i].x, sums.x));
    sums.y = fmaf(fmaxf(dots[4 * i + 3], 0), weights[i].y, fmaf(fmaxf(dots[4 * i + 2], 0), weights[i].x, sums.y));
  }
  return sums;
}

// Adds across two lanes: the one without `bit` gets both lanes' `low`, the other both lanes' `high`.
DEVICE float exchange(float low, float high, int bit) {
  const bool upper = threadIdx.x & bit;
  return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, bit);
}

// Scores the steps from `step` on of the group that starts at `token`, and returns the step at which it stopped.
DEVICE int score_group(const Params& p, Shared& shared, int token, int step, int stop) {
  const Tokens& tokens = p.tokens;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int size = tokens.group_sizes[token], first_tile = tokens.tile_starts[token];
  const int tiles = tokens.tile_stops[token] - first_tile;
  const int visible = lane < GROUP && token + lane < tokens.max_tokens ? tokens.visible[token + lane] : 0;
  float* scores = p.scores + i64(tokens.score_offsets[token]) * SCORE_TILE;
  const Entry* table = tokens.table_row(token);
  stop = min(stop, (first_tile + tiles) * STEPS_PER_TILE);
  const int first_key = (step - first_tile * STEPS_PER_TILE) * STEP;
  const int stop_key = min(first_key + (stop - step) * STEP, __reduce_max_sync(ALL_LANES, lane < size ? visible : 0));

  __syncthreads();  // the last group's queries and keys have been read
  KeyStream stream(p, table, shared.rings[warp], first_key, stop_key);
  stream.start();

  await_predecessor();
  const int members = min(size, int(p.query_tokens) - token), columns = members * HEAD_SLOTS;
  const u8* codes = p.codes + i64(token) * HEAD_SLOTS * 128;
  for (int i = threadIdx.x; i < columns * 8; i += THREADS) {
    copy16(shared_address(shared.queries) + swizzled(i / 8, i), codes + 16 * i);
  }
  commit_copies();
  float2 weights[PARTS][PART_COLUMNS / 8];
  UNROLL for (int i = 0; i < COLUMNS / 8; ++i) {
    const float2* from = reinterpret_cast<const float2*>(p.weights + i64(token) * HEAD_SLOTS) + 4 * i + lane % 4;
    weights[i / (PART_COLUMNS / 8)][i % (PART_COLUMNS / 8)] = 8 * i < columns ? *from : float2{};
  }
  wait_copies<0>();
  fence_async_proxy();
  __syncthreads();

  // After the exchanges a lane holds one key's score for one token of a pair.
  const int own_key = lane / 4 + lane % 2 * 8, own_token = lane / 2 % 2;
  const int prefix = TREES ? __reduce_max_sync(ALL_LANES, lane < size ? tokens.prefixes[token + lane] : 0) : 0;
  const u64 queries = describe_tile(shared_address(shared.queries));
  float* to = scores + own_token * tiles * SCORE_TILE + warp * 16 + own_key;
  float dots[PARTS][PART_COLUMNS / 2];

  for (int key = first_key, slot = 0; key < stop_key; key += STEP, slot = slot + 1 == STAGES ? 0 : slot + 1) {
    Stage& stage = shared.rings[warp][slot];
    wait_copies<STAGES - 1>();
    __syncwarp();
    u32 keys[4][4];
    UNROLL for (int k = 0; k < 4; ++k) {
      load_matrices(keys[k], shared_address(stage.keys) + swizzled(lane % 16, 2 * k + lane / 16));
    }
    const float scale = stage.scales[own_key];
    wgmma_begin();
    UNROLL for (int part = 0; part < PARTS; ++part) {
      UNROLL for (int k = 0; k < 4; ++k) {
        wgmma_e4m3(dots[part], keys[k], advance_tile(queries, part * PART_COLUMNS * 128 + 32 * k), k > 0);
      }
      wgmma_commit();
    }
    __syncwarp();
    stream.refill(stage);

    UNROLL for (int part = 0; part < PARTS; ++part) {
      if (part + 1 < PARTS) wgmma_wait<1>(); else wgmma_wait<0>();
      pin(dots[part]);
      UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
        const float2 a = sum_heads(dots[part], weights[part], 2 * pair);
        const float2 b = sum_heads(dots[part], weights[part], 2 * pair + 1);
        const float score = exchange(exchange(a.x, a.y, 1), exchange(b.x, b.y, 1), 2) * scale;
        const int first = part * PART_TOKENS + 2 * pair;
        if (2 * pair + own_token < PART_TOKENS && first + own_token < members) to[first * tiles * SCORE_TILE + key] = score;
      }
    }
  }

  if (TREES) {
    __syncthreads();
    const int position = prefix + threadIdx.x;
    for (int member = 0; member < members && threadIdx.x < 64 && position >= first_key && position < stop_key; ++member) {
      if (!(tokens.ancestors[token + member] >> threadIdx.x & 1)) scores[member * tiles * SCORE_TILE + position] = NEG_INF;
    }
  }
  return stop;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) score(const __grid_constant__ Params p) {
  __shared__ __align__(1024) Shared shared;
  admit_successor();
  const i64 first = p.tokens.pass_starts[p.pass] * i64(STEPS_PER_TILE);
  const i64 steps = p.tokens.pass_starts[p.pass + 1] * i64(STEPS_PER_TILE) - first;
  const int stop = first + steps * (blockIdx.x + 1) / gridDim.x;
  for (int step = first + steps * blockIdx.x / gridDim.x; step < stop;) {
    step = score_group(p, shared, find_group(p.tokens, step / STEPS_PER_TILE), step, stop);
  }
  // This kernel's end must imply its predecessor's, also where it had no work.
  await_predecessor();
}
