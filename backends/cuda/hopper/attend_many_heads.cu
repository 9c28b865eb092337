// Sparse attention, softmax(q . k) v over a token's picks, for many heads, where the MMAs are the cost.
//
// A block takes one token's 64 heads, and its picks in tiles of 64. Its three warpgroups are specialised. The producer
// fills two stages of 16-bit rows, widening fp8 to fp16. The left consumer multiplies the queries by a tile, takes the
// softmax and sums the left 256 values; the right consumer takes its weights and sums the right 256. Each half of a
// stage is handed over and back by itself, so that a refill starts as early as it can.
//
//   producer --full[LEFT], full[RIGHT]--> left consumer --weights_ready, normalisers_ready--> right consumer
//     ^  ^-----------empty[LEFT]---------------'                                                    |
//     '--------------empty[RIGHT]-------------------------------------------------------------------'
//
// Queries and rows lie in `swizzled` panels of 64 x 64 values: eight of latent values, then one of rotary ones. A
// tile's weights take the place of its rotary values. A part is two panels, whose values in fp8 share a scale.
//
// With few heads, the 64 are those of TOKENS neighbours, and the tiles are of the rows that unite.cu has listed for them.
// A mask keeps each token to its own picks. In a prefill, the rows may come from widen.cu's copy, as bf16.
//
// A small batch is split (split-K): a cluster's blocks each take a share of the tiles, and join their sums through DSMEM.
// Generated constants: TOKENS, CLUSTERED, and those of attend.cuh and tokens.cuh.
#include "attend.cuh"
#include "unions.cuh"
#include "wgmma.cuh"

static_assert(TOKENS == 1 || !CLUSTERED, "neighbours share rows only in large batches");

constexpr int THREADS = 384, WARPS = THREADS / 32, TILE = 64, PANEL_BYTES = 64 * 128, PANELS = DIM / 64 + ROPE / 64;
constexpr int ROTARY = DIM / 64, WEIGHTS = ROTARY;  // panels
constexpr int LEFT = 0, RIGHT = 1;                  // the halves of a stage
constexpr int BOTH_CONSUMERS = 1, LEFT_CONSUMER = 2, RIGHT_CONSUMER = 3;  // named barriers
constexpr int OUTPUT_PITCH = 2 * DIM + 16;  // the padding avoids bank conflicts
constexpr u32 MANTISSA = 0x7fffff;

// An fp8 row has one factor, which puts the largest of its four ratios `scale / factor` at 128. A part whose ratio is
// under 2^-15 loses bits, and under 2^-24 all of them. Codes are widened by the ratio's power of two alone, since the
// softmax would magnify any rounding. Scales from another library leave fractions, which the logits get in fp32 and
// the values afterwards.
struct __align__(16) TileFacts {
  float log_factor[TILE];  // log2 of the factor, or -inf for a pick that is ignored
  float factor[TILE], inverse[TILE];
  float rescales[64];  // of each head's sums, before this tile is added
  u32 ratios[4][TILE], any_fraction[TILE];
  u32 masks[MASK_WORDS];

  // The ratio over its power of two, from 1 up to 2.
  DEVICE float fraction(int key, int part) const { return __uint_as_float(ratios[part][key] & MANTISSA | 0x3f800000); }
  DEVICE bool has_fractions() const {
    const uint2 pair = reinterpret_cast<const uint2*>(any_fraction)[threadIdx.x % 32];
    return FP8 && __any_sync(ALL_LANES, pair.x | pair.y);
  }
};

struct Shared {
  u8 queries[PANELS][PANEL_BYTES];
  union {
    u8 stages[2][WEIGHTS + 1][PANEL_BYTES];  // and, after a task's last tile, its output
    float split_sums[64][DIM + 8];  // at the end. The padding avoids bank conflicts
  };
  TileFacts facts[4];  // the right consumer can be two tiles behind the producer
  float query_scales[64], normalisers[64];
  float2 split_softmax[64];  // each head's base and total
  Mbarrier full[2][2], empty[2][2], weights_ready[2];
  int tiles[WARPS];  // of each turn's task
  int3 of_groups[WARPS];
};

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

// A bit for each turn in which the block still has a task. Tasks are dealt to and fro, which evens out a prompt's.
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

// For work that is done once a task. The compiler would keep all that follows from threadIdx in registers throughout.
DEVICE u32 fresh_thread() { return opaque(threadIdx.x); }

// A group's list, read as a token's Picks are.
struct Listed {
  using Found = int;
  const Params& p;
  Union list;
  int length;

  DEVICE int read(int index) const { return index < length ? list.slots[index] : -1; }
  DEVICE int look_up(int slot) const { return slot; }
  DEVICE const u8* row(int slot) const { return slot < 0 ? ZERO_ROW : row_of_slot(p, slot); }
  DEVICE u32 mask_word(int tile) const {
    return tile * TILE < length ? list.masks[tile * MASK_WORDS + threadIdx.x % MASK_WORDS] : 0;
  }
};

// The first value in a panel's chunk. 16 fp8 values go to the same chunk of two panels, which avoids bank conflicts.
DEVICE int dim_of(int panel, int chunk) {
  return FP8 ? panel / 2 * 128 + chunk * 16 + panel % 2 * 8 : panel * 64 + chunk * 8;
}

DEVICE uint4& chunk_at(u8* panel, int row, int chunk) {
  return *reinterpret_cast<uint4*>(panel + swizzled(row, chunk));
}

DEVICE uint4 multiply_eight(uint4 v, u32 pair) {
  return {multiply_f16(v.x, pair), multiply_f16(v.y, pair), multiply_f16(v.z, pair), multiply_f16(v.w, pair)};
}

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
    UNROLL for (int i = 0; i < BATCH; ++i) batch[i] = first + i * stride < picks.width ? picks.picks[first + i * stride] : -1;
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

// ---- The producer. A warp takes 16 rows, and lane l finds row l % 16. Eight lanes then share a row, and a thread has
// a chunk of each panel for four rows: row_index(0) to row_index(3).

DEVICE u32 warp_first_row(u32 thread = threadIdx.x) { return thread % 128 / 32 * 16; }
DEVICE int row_index(int i) { return warp_first_row() + 4 * i + threadIdx.x % 32 / 8; }
DEVICE int own_row_index() { return warp_first_row() + threadIdx.x % 16; }

// The value of the lane that found row_index(i).
template <class T> DEVICE T of_row(int i, T own) { return __shfl_sync(ALL_LANES, own, row_index(i) % 16); }
DEVICE const u8* chunk_of_row(int i, const u8* own) {
  return reinterpret_cast<const u8*>(of_row(i, reinterpret_cast<u64>(own))) + threadIdx.x % 8 * 16;
}

DEVICE void copy_tile(Shared& s, int tile, const u8* own) {
  const int stage = tile % 2, chunk = threadIdx.x % 8;
  const u8* from[4];
  UNROLL for (int i = 0; i < 4; ++i) from[i] = chunk_of_row(i, own);
  UNROLL for (int half = LEFT; half <= RIGHT; ++half) {
    s.empty[stage][half].wait(tile / 2 - 1);
    UNROLL for (int i = 0; i < 4; ++i) {
      UNROLL for (int panel = 4 * half; panel < (half == LEFT ? 4 : PANELS); ++panel) {
        cp_async16(shared_address(s.stages[stage][panel]) + swizzled(row_index(i), chunk), from[i] + panel * 128);
      }
    }
    s.full[stage][half].arrive_after_cp_async();
    if (half == RIGHT) break;
    if (threadIdx.x % 32 < 16) s.facts[tile % 4].log_factor[own_row_index()] = own == ZERO_ROW ? NEG_INF : 0;
    s.full[stage][half].arrive();
  }
}

// A tile of fp8 rows on its way through registers. Each half is loaded again as soon as it has been widened, so the
// next tile's loads are in flight while the other half is.
struct Widener {
  uint4 codes[4][4], rope[4];
  float4 scales;  // these three are of the lane's own row
  u32 powers[2];
  bool stored;

  DEVICE void load(const u8* own, int half) {
    if (half == LEFT) {
      stored = own != ZERO_ROW;
      scales = RAW ? float4{1, 1, 1, 1} : __ldca(reinterpret_cast<const float4*>(own + SCALES_AT));
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint4* from = reinterpret_cast<const uint4*>(chunk_of_row(i, own));
      UNROLL for (int part = 2 * half; part < 2 * half + 2; ++part) codes[i][part] = __ldca(from + 8 * part);
      if (half == RIGHT && ROPE && !RAW) rope[i] = __ldca(from + ROPE_AT / 16);
      if (half == RIGHT && ROPE && RAW) {
        const uint2 eight = __ldca(reinterpret_cast<const uint2*>(from + ROPE_AT / 16) - threadIdx.x % 8);
        rope[i] = {eight.x, eight.y};
      }
    }
  }

  DEVICE void publish_scales(TileFacts& facts) {
    const float largest = fmaxf(fmaxf(scales.x, scales.y), fmaxf(scales.z, scales.w));
    const float factor = fmaxf(largest, LEAST_SCALE) * 0x1p-7f, inverse = reciprocal(factor);
    auto bits_of = [&](float scale) { return __float_as_uint(scale * inverse); };
    auto power_of = [](u32 ratio) { return __uint_as_float(ratio & ~MANTISSA); };
    const uint4 ratios = {bits_of(scales.x), bits_of(scales.y), bits_of(scales.z), bits_of(scales.w)};
    powers[LEFT] = pack_f16(power_of(ratios.x), power_of(ratios.y));
    powers[RIGHT] = pack_f16(power_of(ratios.z), power_of(ratios.w));
    if (threadIdx.x % 32 >= 16) return;
    const int row = own_row_index();
    const u32 four[4] = {ratios.x, ratios.y, ratios.z, ratios.w};
    UNROLL for (int part = 0; part < 4; ++part) facts.ratios[part][row] = four[part];
    facts.any_fraction[row] = (ratios.x | ratios.y | ratios.z | ratios.w) & MANTISSA;
    facts.log_factor[row] = stored ? log2_fast(factor) : NEG_INF;
    facts.factor[row] = factor;
    facts.inverse[row] = inverse;
  }

  DEVICE void widen(Shared& s, int tile, int half) {
    const int stage = tile % 2, chunk = threadIdx.x % 8;
    s.empty[stage][half].wait(tile / 2 - 1);
    if (half == LEFT) publish_scales(s.facts[tile % 4]);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = row_index(i);
      const u32 both = of_row(i, powers[half]);
      UNROLL for (int part = 2 * half; part < 2 * half + 2; ++part) {
        const u32 power = __byte_perm(both, 0, part % 2 ? 0x3232 : 0x1010);  // this part's fp16, twice
        chunk_at(s.stages[stage][2 * part], row, chunk) = widen_eight(codes[i][part].x, codes[i][part].y, power);
        chunk_at(s.stages[stage][2 * part + 1], row, chunk) = widen_eight(codes[i][part].z, codes[i][part].w, power);
      }
      if (half == RIGHT && ROPE)
        chunk_at(s.stages[stage][ROTARY], row, chunk) = RAW ? widen_rope(rope[i].x, rope[i].y) : rope[i];
    }
    s.full[stage][half].arrive();
  }

  DEVICE static uint4 widen_rope(u32 low, u32 high) {
    return HALF ? widen_eight(low, high, pack_f16(1, 1)) : e4m3_to_bf16(low, high, 1);
  }

  DEVICE static uint4 widen_eight(u32 low, u32 high, u32 power) {
    uint4 v;
    widen_e4m3(low, v.x, v.y);
    widen_e4m3(high, v.z, v.w);
    return multiply_eight(v, power);
  }
};

// Registers hold one tile, which is too few loads in flight for memory's latency. A row's two lanes take lines in turn.
DEVICE void prefetch_row(const u8* own) {
  const int line = int(threadIdx.x & 16) * 8;  // 0 or 128 bytes
  UNROLL for (int at = 0; at < ROW_BYTES; at += 256) prefetch(own + min(ROW_BYTES - 1, at + line));
}

// Tiles are numbered on from one task to the next.
template <class Rows> DEVICE void produce_task(Shared& s, const Rows& picks, int first_tile, int stop) {
  const int own = own_row_index();
  const int first = picks.read(own), second = picks.read(own + TILE);
  int position = picks.read(own + 2 * TILE), index = own + 3 * TILE;
  typename Rows::Found found = picks.look_up(first), next = picks.look_up(second);
  auto next_row = [&] {
    const u8* row = picks.row(found);
    found = next;
    next = picks.look_up(position);
    position = picks.read(index);
    index += TILE;
    if (FP8) prefetch_row(picks.row(found));
    return row;
  };
  u32 mask_word = 0;
  if constexpr (TOKENS > 1) mask_word = picks.mask_word(0);
  // The left consumer has finished with these facts, since the last tile has been handed over.
  auto publish_masks = [&](int tile) {
    if constexpr (TOKENS > 1) {
      if (threadIdx.x % 128 < MASK_WORDS) s.facts[tile % 4].masks[threadIdx.x % MASK_WORDS] = mask_word;
      mask_word = picks.mask_word(tile - first_tile + 1);
    }
  };
  if constexpr (FP8) {
    Widener widener;
    const u8* row = next_row();
    widener.load(row, LEFT);
    widener.load(row, RIGHT);
    for (int tile = first_tile; tile < stop; ++tile) {
      publish_masks(tile);
      widener.widen(s, tile, LEFT);
      row = next_row();
      widener.load(row, LEFT);
      widener.widen(s, tile, RIGHT);
      widener.load(row, RIGHT);
    }
  } else {
    for (int tile = first_tile; tile < stop; ++tile) {
      publish_masks(tile);
      copy_tile(s, tile, next_row());
    }
  }
}

DEVICE void produce(const Params& p, Shared& s, Turns turns) {
  for (int tile = 0; turns.left; turns = turns.rest()) {
    const int token = turns.task(p).token;
    const Share share(s, turns);
    const int stop = tile + share.tiles();
    if constexpr (TOKENS > 1) {
      const int group = token / TOKENS;
      produce_task(s, Listed{p, {p, group, Task::count(p)}, groups(p)[group].length}, tile, stop);
    } else {
      Picks picks(p, token);
      // The same address, in uniform registers. With two registers fewer to spare, widening takes up to 3% longer.
      const int table_index = __reduce_max_sync(ALL_LANES, token < p.limit ? p.tokens.rows[token] : 0);
      picks.table = p.tokens.table + table_index * p.tokens.table_stride;
      if (CLUSTERED) picks.narrow(share.first * TILE, share.stop * TILE);
      produce_task(s, picks, tile, stop);
    }
    tile = stop;
  }
  cp_async_wait_all();
}

// ---- The consumers. As in wgmma's accumulators, a thread holds sums of the heads head_of(0) and head_of(1).

DEVICE int head_of(int h) { return warp_first_row() + threadIdx.x % 32 / 4 + 8 * h; }

// This lane's address for stmatrix, which writes 16 columns of the warp's 16 rows.
DEVICE u32 matrix_row(const u8* panel, int k, u32 thread = threadIdx.x) {
  return shared_address(panel) + swizzled(warp_first_row(thread) + thread % 16, 2 * k + thread % 32 / 16);
}

// A consumer's thread copies a chunk of each panel for two rows.
DEVICE void request_queries(const Params& p, Shared& s, Task task) {
  const u32 thread = fresh_thread(), chunk = thread % 8;
  UNROLL_BY(1) for (int row = thread / 8; row < 64; row += 32) {
    const int head = min(task.head_at(row), int(p.heads) - 1);
    const int token = TOKENS > 1 ? min(task.token_at(row), int(p.limit) - 1) : task.token;
    const u16* nope = p.q_nope + token * p.nope_token_stride + head * p.nope_head_stride;
    const u16* rope = p.q_rope + token * p.rope_token_stride + head * p.rope_head_stride;
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      const u16* from = panel < ROTARY ? nope + dim_of(panel, chunk) : rope + 8 * chunk;
      cp_async16(shared_address(s.queries[panel]) + swizzled(row, chunk), from);
    }
  }
}

// With fp8 rows, the queries change type on their way, so they pass through registers when their task starts.
DEVICE void convert_queries(const Params& p, Shared& s, Task task) {
  const int chunk = threadIdx.x % 8;
  uint4 q[2][PANELS];
  UNROLL for (int i = 0; i < 2; ++i) {
    const int row = 32 * i + threadIdx.x / 8, head = min(task.head_at(row), int(p.heads) - 1);
    const int own = TOKENS > 1 ? min(task.token_at(row), int(p.limit) - 1) : task.token;
    const u16* nope = p.q_nope + own * p.nope_token_stride + head * p.nope_head_stride;
    const u16* rope = p.q_rope + own * p.rope_token_stride + head * p.rope_head_stride;
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      q[i][panel] = *reinterpret_cast<const uint4*>(panel < 8 ? nope + dim_of(panel, chunk) : rope + 8 * chunk);
    }
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    const int row = 32 * i + threadIdx.x / 8;
    if constexpr (FP8 && !HALF) {
      QueryScale scale;
      UNROLL for (int panel = 0; panel < 8; ++panel) {
        const uint4 v = q[i][panel];
        const u32 pairs[4] = {v.x, v.y, v.z, v.w};
        UNROLL for (u32 pair : pairs) scale.include(pair);
      }
      scale.settle<8>();
      UNROLL for (int panel = 0; panel < 8; ++panel) {
        const uint4 v = q[i][panel];
        q[i][panel] = {scale.to_f16(v.x), scale.to_f16(v.y), scale.to_f16(v.z), scale.to_f16(v.w)};
      }
      if (chunk == 0) s.query_scales[row] = scale.down;
    }
    if constexpr (SPLIT_ROPE) {
      const uint4 v = q[i][PANELS - 1];
      q[i][PANELS - 1] = {leading_bf16(v.x), leading_bf16(v.y), leading_bf16(v.z), leading_bf16(v.w)};
    }
    UNROLL for (int panel = 0; panel < PANELS; ++panel) chunk_at(s.queries[panel], row, chunk) = q[i][panel];
  }
}

DEVICE void await_queries(const Params& p, Shared& s, Task task) {
  if (FP8) convert_queries(p, s, task);
  else cp_async_wait_all();
  fence_async_proxy();
  named_sync_across_branches(BOTH_CONSUMERS, 256);
}

DEVICE void rescale(float (&sums)[128], float factor0, float factor1) {
  UNROLL for (int i = 0; i < 128; ++i) sums[i] *= i % 4 < 2 ? factor0 : factor1;
}

// Adds the values of the k-th 16 keys. `weights` is registers or a descriptor.
template <class Weights>
DEVICE void add_values(float (&sums)[128], const Weights& weights, const u8* first_panel, int k) {
  const u64 values = wgmma_advance(wgmma_descriptor(shared_address(first_panel), PANEL_BYTES), k * 16 * 128);
  if constexpr (F16_VALUES) wgmma_f16_n_major(sums, weights, values, 1);
  else wgmma_bf16_n_major(sums, weights, values, 1);
}

DEVICE void await_half(Shared& s, int tile, int half) {
  s.full[tile % 2][half].wait(tile / 2);
  fence_async_proxy();  // in the producer it would wait for the loads in flight
}

// Starts the MMAs of the queries and the keys over some panels. Index i is head i / 2 % 2 and key key_of(i).
DEVICE void multiply_panels(Shared& s, int tile, int first, int stop, float (&dots)[32], bool add) {
  const u64 queries = wgmma_descriptor(shared_address(s.queries));
  const u64 keys = wgmma_descriptor(shared_address(s.stages[tile % 2]));
  UNROLL for (int k = 4 * first; k < 4 * stop; ++k) {
    const int offset = k / 4 * PANEL_BYTES + k % 4 * 32;
    const u64 a = wgmma_advance(queries, offset), b = wgmma_advance(keys, offset);
    if (k / 4 == ROTARY ? HALF && !SCALED : F16_VALUES) wgmma_f16(dots, a, b, add || k > 4 * first);
    else wgmma_bf16(dots, a, b, add || k > 4 * first);
  }
}

DEVICE int key_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// All but the first part, whose MMAs are under way in `dots`.
DEVICE void multiply_rest(Shared& s, int tile, float (&dots)[32], float (&rope_dots)[32]) {
  wgmma_fence();
  multiply_panels(s, tile, 2, 4, dots, true);
  wgmma_commit();
  await_half(s, tile, RIGHT);
  wgmma_fence();
  multiply_panels(s, tile, 4, FP8 ? ROTARY : PANELS, dots, true);
  if (FP8) multiply_panels(s, tile, ROTARY, PANELS, rope_dots, false);
  wgmma_commit();
  wgmma_wait<0>();
  pin(dots);
  if (FP8 && ROPE) pin(rope_dots);
}

// The same for a tile with fractions. Each part is multiplied by itself, into `spare`, and the rotary values last.
DEVICE void multiply_rest_in_parts(Shared& s, int tile, float (&dots)[32], float (&spare)[32]) {
  wgmma_wait<0>();
  pin(dots);
  UNROLL for (int i = 0; i < 32; ++i) dots[i] *= s.facts[tile % 4].fraction(key_of(i), 0);
  UNROLL for (int part = 1; part < 4 + (ROPE > 0); ++part) {
    if (part == 2) await_half(s, tile, RIGHT);
    wgmma_fence();
    multiply_panels(s, tile, 2 * part, min(2 * part + 2, PANELS), spare, false);
    wgmma_commit();
    wgmma_wait<0>();
    pin(spare);
    if (part == 4) break;
    UNROLL for (int i = 0; i < 32; ++i)
      dots[i] = fmaf(spare[i], s.facts[tile % 4].fraction(key_of(i), part), dots[i]);
    pin(dots);
  }
}

// Adds what the queries' rotary panel lacks under SPLIT_ROPE. No memory is left for it, so it is read for each tile.
DEVICE void add_trailing_rope(const Params& p, Shared& s, int tile, Task task, float (&rope_dots)[32]) {
  const u64 keys = wgmma_descriptor(shared_address(s.stages[tile % 2][ROTARY]));
  UNROLL_BY(1) for (int k = 0; k < 4; ++k) {
    u32 queries[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = opaque(head_of(i % 2)), head = min(task.head_at(row), int(p.heads) - 1);
      const int token = min(task.token_at(row), int(p.limit) - 1);
      const u16* rope = p.q_rope + token * p.rope_token_stride + head * p.rope_head_stride;
      queries[i] = trailing_bf16(reinterpret_cast<const u32*>(rope)[8 * k + i / 2 * 4 + threadIdx.x % 4]);
    }
    pin(rope_dots);
    wgmma_fence();
    wgmma_bf16(rope_dots, queries, wgmma_advance(keys, 32 * k), true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(rope_dots);
  }
}

// Returns whether the tile has fractions. That is looked up while the first MMAs run.
DEVICE bool multiply_keys(const Params& p, Shared& s, int tile, Task task, float (&dots)[32], float (&rope_dots)[32]) {
  await_half(s, tile, LEFT);
  wgmma_fence();
  multiply_panels(s, tile, 0, 2, dots, false);
  wgmma_commit();
  const bool has_fractions = s.facts[tile % 4].has_fractions();
  if (has_fractions) multiply_rest_in_parts(s, tile, dots, rope_dots);
  else multiply_rest(s, tile, dots, rope_dots);
  if (SPLIT_ROPE) add_trailing_rope(p, s, tile, task, rope_dots);
  named_sync(LEFT_CONSUMER, 128);  // no warp reads the keys any more, so they may be overwritten
  return has_fractions;
}

// Turns a half of the keys into values, in place.
DEVICE void apply_fractions(Shared& s, int tile, int half) {
  UNROLL_BY(1) for (int row = threadIdx.x % 128 / 8; row < TILE; row += 16) {
    UNROLL for (int part = 2 * half; part < 2 * half + 2; ++part) {
      const float fraction = s.facts[tile % 4].fraction(row, part);
      UNROLL for (int panel = 2 * part; panel < 2 * part + 2; ++panel) {
        uint4& values = chunk_at(s.stages[tile % 2][panel], row, threadIdx.x % 8);
        values = multiply_eight(values, pack_f16(fraction, fraction));
      }
    }
  }
  fence_async_proxy();
  named_sync(half == LEFT ? LEFT_CONSUMER : RIGHT_CONSUMER, 128);
}

// Of this thread's two heads. Each lane of a quad has a term of the totals.
struct Softmax {
  float base[2] = {NO_BASE, NO_BASE}, total[2] = {};
};

// Both consumers keep the last tile's stage, for the output.
DEVICE Softmax consume_left(const Params& p, Shared& s, float (&sums)[128], Task task, int first_tile, int stop) {
  const int quad_lane = threadIdx.x % 4;
  const float scale = p.scale * LOG2_E;
  Softmax softmax;
  auto& [base, total] = softmax;
  float nope_scale[2];
  UNROLL for (int h = 0; h < 2; ++h) nope_scale[h] = FP8 && !HALF ? scale * s.query_scales[head_of(h)] : scale;
  auto pair_of = [&](const float* facts, int column) {
    return reinterpret_cast<const float2*>(facts)[4 * column + quad_lane];
  };

  for (int tile = first_tile; tile < stop; ++tile) {
    TileFacts& facts = s.facts[tile % 4];
    float x[32], rope_dots[32], top[2] = {NEG_INF, NEG_INF};
    const bool has_fractions = multiply_keys(p, s, tile, task, x, rope_dots);
    const u32 picked = TOKENS > 1 ? facts.masks[threadIdx.x / 32 * 4 + quad_lane] : ~0u;
    UNROLL for (int column = 0; column < 8; ++column) {
      const float2 log_factor = pair_of(facts.log_factor, column);
      const float2 factor = FP8 ? pair_of(facts.factor, column) : float2{1, 1};
      UNROLL for (int i = 4 * column; i < 4 * column + 4; ++i) {
        float rest = i % 2 ? log_factor.y : log_factor.x;
        if (FP8 && ROPE) rest = fmaf(rope_dots[i], scale, rest);
        x[i] = fmaf(x[i] * (i % 2 ? factor.y : factor.x), nope_scale[i / 2 % 2], rest);
        if (!(picked >> i & 1)) x[i] = NEG_INF;
        top[i / 2 % 2] = fmaxf(top[i / 2 % 2], x[i]);
      }
    }
    float factors[2] = {1, 1};
    if (__any_sync(ALL_LANES, top[0] - base[0] > HEADROOM || top[1] - base[1] > HEADROOM)) {
      UNROLL for (int h = 0; h < 2; ++h) {
        const float moved = fmaxf(base[h], lanes_max<1, 2>(top[h]) - LEVEL);
        factors[h] = exp2_fast(base[h] - moved);
        base[h] = moved;
        total[h] *= factors[h];
      }
      rescale(sums, factors[0], factors[1]);
    }
    u32 weights[4][4];
    if constexpr (!FP8) {
    if (quad_lane == 0) {
      facts.rescales[head_of(0)] = factors[0];
      facts.rescales[head_of(1)] = factors[1];
    }
    if (has_fractions) apply_fractions(s, tile, LEFT);
    pin(sums);
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int i = 8 * k; i < 8 * k + 8; i += 2) {
        const int h = i / 2 % 2;
        const float2 inverse = FP8 ? pair_of(facts.inverse, i / 4) : float2{1, 1};
        asm volatile("" : "+f"(x[i]), "+f"(x[i + 1]));
        const float a = exp2_fast(x[i] - base[h]), b = exp2_fast(x[i + 1] - base[h]);
        total[h] = fmaf(a, inverse.x, fmaf(b, inverse.y, total[h]));
        weights[k][i / 2 % 4] = pack_weights(a, b);
      }
      stmatrix(matrix_row(s.stages[tile % 2][WEIGHTS], k), weights[k]);
      wgmma_fence();
      add_values(sums, weights[k], s.stages[tile % 2][0], k);
    }
    } else {
    UNROLL for (int i = 0; i < 32; i += 2) {
      const int h = i / 2 % 2;
      const float2 inverse = FP8 ? pair_of(facts.inverse, i / 4) : float2{1, 1};
      const float a = exp2_fast(x[i] - base[h]), b = exp2_fast(x[i + 1] - base[h]);
      total[h] = fmaf(a, inverse.x, fmaf(b, inverse.y, total[h]));
      weights[i / 8][i / 2 % 4] = pack_weights(a, b);
    }

    UNROLL for (int k = 0; k < 4; ++k) stmatrix(matrix_row(s.stages[tile % 2][WEIGHTS], k), weights[k]);
    if (quad_lane == 0) {
      facts.rescales[head_of(0)] = factors[0];
      facts.rescales[head_of(1)] = factors[1];
    }
    if (has_fractions) apply_fractions(s, tile, LEFT);
    pin(sums);
    wgmma_fence();
    UNROLL for (int k = 0; k < 4; ++k) add_values(sums, weights[k], s.stages[tile % 2][0], k);
    }
    wgmma_commit();
    fence_async_proxy();
    s.weights_ready[tile % 2].arrive();
    wgmma_wait<0>();
    pin(sums);
    if (tile + 1 < stop) s.empty[tile % 2][LEFT].arrive();
  }
  return softmax;
}

DEVICE void publish_softmax(const Params& p, Shared& s, Task task, const Softmax& softmax) {
  UNROLL for (int h = 0; h < 2; ++h) {
    const int row = head_of(h);
    const float base = softmax.base[h], total = lanes_sum<1, 2>(softmax.total[h]);
    if (threadIdx.x % 4 > 0) continue;
    if (CLUSTERED) {
      s.split_softmax[row] = {base, total};
      continue;
    }
    s.normalisers[row] = task.has(p, row) ? normaliser(p, task.head_at(row), base, total) : 0;
    if (task.has(p, row)) write_lse(p, task.token_at(row), task.head_at(row), base, total);
  }
}

DEVICE void prefetch_task(const Params& p, Task task, u32 thread) {
  const int row = thread / 2, head = min(task.head_at(row), int(p.heads) - 1);
  const int token = min(task.token_at(row), int(p.rows) - 1);
  const u16* nope = p.q_nope + token * p.nope_token_stride + head * p.nope_head_stride + thread % 2 * DIM / 2;
  UNROLL for (int at = 0; at < DIM / 2; at += 64) prefetch(nope + at);
  if (ROPE) prefetch(p.q_rope + token * p.rope_token_stride + head * p.rope_head_stride);
  if (TOKENS == 1 && token < p.limit && 32 * thread < p.width) prefetch(p.picks + token * p.picks_stride + 32 * thread);
}

// Brings into L2 the queries and picks of this block's next task, or else of a block that starts about when it ends.
DEVICE void prefetch_next_task(const Params& p, Turns rest) {
  const u32 thread = fresh_thread() % 128, successor = blockIdx.x + sm_count();
  if (!rest.left && successor >= gridDim.x) return;
  prefetch_task(p, rest.left ? rest.task(p) : Task(p, successor), thread);
}

DEVICE void consume_right(const Params& p, Shared& s, float (&sums)[128], Turns rest, int first_tile, int stop) {
  for (int tile = first_tile; tile < stop; ++tile) {
    if (!CLUSTERED && tile == max(first_tile, stop - 3)) prefetch_next_task(p, rest);
    const TileFacts& facts = s.facts[tile % 4];
    const u64 weights = wgmma_descriptor(shared_address(s.stages[tile % 2][WEIGHTS]));
    s.weights_ready[tile % 2].wait(tile / 2);
    const float factor0 = facts.rescales[head_of(0)], factor1 = facts.rescales[head_of(1)];
    if (facts.has_fractions()) apply_fractions(s, tile, RIGHT);
    if (__any_sync(ALL_LANES, factor0 != 1 || factor1 != 1)) rescale(sums, factor0, factor1);
    pin(sums);
    wgmma_fence();
    UNROLL for (int k = 0; k < 4; ++k) add_values(sums, wgmma_advance(weights, 32 * k), s.stages[tile % 2][4], k);
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
    if (tile + 1 < stop) s.empty[tile % 2][RIGHT].arrive();
  }
}

// Each warp passes its 16 heads through the last tile's stage, so that its writes to the output are whole lines.
DEVICE void write_output(const Params& p, Shared& s, float (&sums)[128], Task task, int last_tile, int half) {
  rescale(sums, s.normalisers[head_of(0)], s.normalisers[head_of(1)]);
  if (TOKENS > 1) {  // a weight of 0 does not cancel a NaN in a neighbour's row, so the tokens are then taken alone
    float probe = 0;
    UNROLL for (float sum : sums) probe = fmaf(sum, 0, probe);
    if (probe != 0) groups(p)[task.token / TOKENS].served = 0;
  }
  auto& panels = s.stages[last_tile % 2];
  const u32 thread = fresh_thread();
  const u32 stage = shared_address(panels), own = stage + (warp_first_row(thread) + thread % 16) * OUTPUT_PITCH;
  const u32 first = own + 2 * dim_of(4 * half, thread % 32 / 16);
  UNROLL for (int k = 0; k < 16; ++k) {
    u32 packed[4];
    UNROLL for (int i = 0; i < 4; ++i) packed[i] = pack_output(sums[8 * k + 2 * i], sums[8 * k + 2 * i + 1]);
    stmatrix(first + 2 * dim_of(k / 4, 2 * (k % 4)), packed);
  }
  fence_async_proxy();
  named_sync_across_branches(BOTH_CONSUMERS, 256);
  const int row = warp_first_row(thread) + thread % 16;
  if (half == RIGHT && thread % 32 < 16 && task.has(p, row)) tma_store(task.output(p, row), own, 2 * DIM);
}

// In its place, for a task that has had no stage.
DEVICE void write_zeros(const Params& p, Task task) {
  const u32 thread = fresh_thread();
  UNROLL_BY(1) for (int first = 0; first < 64; first += 4) {
    const int row = first + thread / 64;
    if (task.has(p, row)) reinterpret_cast<uint4*>(task.output(p, row))[thread % 64] = {};
  }
}

DEVICE void release_output(Shared& s, int last_tile) {
  tma_wait_until_read();
  UNROLL for (Mbarrier& empty : s.empty[last_tile % 2]) empty.arrive();
}

// In place of write_output. The cluster's consumer warps take the heads in turn, and sum each over the blocks.
DEVICE void join_splits(const Params& p, Shared& s, float (&sums)[128], Task task, int half) {
  const auto [token, first_head] = task;
  UNROLL for (int i = 0; i < 128; i += 2) {
    float* chunk = s.split_sums[head_of(i / 2 % 2)] + dim_of(4 * half + i / 32, i / 4 % 8);
    reinterpret_cast<float2*>(chunk)[threadIdx.x % 4] = {sums[i], sums[i + 1]};
  }
  cluster_sync();
  const int lane = threadIdx.x % 32, splits = cluster_size(), heads = min(64, int(p.heads) - first_head);
  for (int row = threadIdx.x / 32 * splits + cluster_rank(); row < heads; row += 8 * splits) {
    const float2 softmax = lane < splits ? in_block(s.split_softmax[row], lane) : float2{NO_BASE, 0};
    const float base = lanes_max<1, 16>(softmax.x), weight = exp2_fast(softmax.x - base);
    const float total = lanes_sum<1, 16>(weight * softmax.y);
    float4 joined[4] = {};
    UNROLL_BY(2) for (int split = 0; split < splits; ++split) {
      const float4* theirs = reinterpret_cast<const float4*>(in_block(s.split_sums[row], split));
      const float w = __shfl_sync(ALL_LANES, weight, split);
      UNROLL for (int i = 0; i < 4; ++i) {
        const float4 v = theirs[32 * i + lane], j = joined[i];
        joined[i] = {fmaf(v.x, w, j.x), fmaf(v.y, w, j.y), fmaf(v.z, w, j.z), fmaf(v.w, w, j.w)};
      }
    }
    const int head = first_head + row;
    const float share = normaliser(p, head, base, total);
    uint2* to = reinterpret_cast<uint2*>(p.out + token * p.out_token_stride + head * p.out_head_stride);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float4 j = joined[i];
      to[32 * i + lane] = {pack_output(j.x * share, j.y * share), pack_output(j.z * share, j.w * share)};
    }
    if (lane == 0) write_lse(p, token, head, base, total);
  }
  cluster_sync();  // a block's memory ends with it
}

template <int SIDE> DEVICE void consume(const Params& p, Shared& s, Turns turns) {
  if (!FP8) request_queries(p, s, turns.task(p));
  for (int tile = 0, released = 0; turns.left; turns = turns.rest()) {
    const int stop = tile + Share(s, turns).tiles();
    await_queries(p, s, turns.task(p));
    if (SIDE == RIGHT && tile > released) release_output(s, tile - 1);
    released = tile;
    float sums[128] = {};
    Softmax softmax;
    if (SIDE == LEFT) softmax = consume_left(p, s, sums, turns.task(p), tile, stop);
    else consume_right(p, s, sums, turns.rest(), tile, stop);
    if (!FP8 && turns.rest().left) request_queries(p, s, turns.rest().task(p));
    const Task task = Turns{opaque(turns.left)}.task(p);
    if (SIDE == LEFT) publish_softmax(p, s, task, softmax);
    named_sync_across_branches(BOTH_CONSUMERS, 256);  // and no warp reads the values any more
    if (CLUSTERED) join_splits(p, s, sums, task, SIDE);
    else if (stop > tile) write_output(p, s, sums, task, stop - 1, SIDE);
    else write_zeros(p, task);
    check_step_slot(p, task.token);
    tile = stop;
  }
  if (SIDE == RIGHT && !CLUSTERED) tma_wait_until_read();
}

DYNAMIC_SHARED(Shared);

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend_many_heads(const __grid_constant__ Params p) {
  Shared& s = dynamic_shared<Shared>();
  if (threadIdx.x < 4) {
    const int stage = threadIdx.x / 2, half = threadIdx.x % 2;
    // For bf16, each producer thread arrives twice on the left: for its copies, and for the tile's facts.
    s.full[stage][half].init(!FP8 && half == LEFT ? 256 : 128);
    s.empty[stage][half].init(128);
  }
  if (threadIdx.x < 2) s.weights_ready[threadIdx.x].init(128);
  if (threadIdx.x < WARPS) s.tiles[threadIdx.x] = 0;
  if (!CLUSTERED && TOKENS == 1 && blockIdx.x < sm_count() && threadIdx.x >= 256) prefetch_task(p, Task(p, blockIdx.x), threadIdx.x - 256);
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  const Turns turns = Turns::find(p);
  if (!turns.left || (TOKENS > 1 && !serve_together(p, s, turns))) return;
  const int role = warp_uniform(threadIdx.x / 128);
  count_tiles(p, s, turns);
  __syncthreads();

  if (role == 0) {
    raise_registers<FP8 ? 224 : 232>();
    consume<LEFT>(p, s, turns);
  } else if (role == 1) {
    if (FP8) lower_registers<160>();
    consume<RIGHT>(p, s, turns);
  } else {
    lower_registers<FP8 ? 120 : 104>();
    produce(p, s, turns);
  }
}
