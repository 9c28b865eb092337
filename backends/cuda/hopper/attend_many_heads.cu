// Sparse attention, softmax(q . k) v over a token's picks, for many heads, where the MMAs are the cost.
//
// A task is one token's 64 heads, and its picks in tiles of 64. A block's three warpgroups are specialised. The producer
// fills two stages of 16-bit rows, widening fp8 to fp16. The left consumer multiplies the queries by a tile, takes the
// softmax and sums the left 256 values; the right consumer takes its weights and sums the right 256. Each half of a
// stage is handed over and back by itself, so that a refill starts as early as it can.
//
//   producer --full[LEFT], full[RIGHT]--> left consumer --weights_ready--> right consumer
//     ^  ^-----------empty[LEFT]---------------'                                 |
//     '--------------empty[RIGHT]------------------------------------------------'
//
// A block fills a multiprocessor, so nothing else hides a task's start and end. In a prompt it therefore takes several
// tasks in turn, and the producer runs on into the next one's rows and, unless they are fp8, its queries.
//
// With few heads, the 64 are those of TOKENS neighbours, and the tiles are of the rows that unite.cu has listed for them.
// A mask keeps each token to its own picks. In a prefill, the rows may come from widen.cu's copy, as bf16.
//
// A small batch is split (split-K): a cluster's blocks each take a share of the tiles, and join their sums through DSMEM.
// Generated constants: TOKENS, CLUSTERED, and those of attend.cuh and tokens.cuh.
#include "many_heads_output.cuh"
#include "many_heads_producer.cuh"
#include "many_heads_queries.cuh"
#include "wgmma.cuh"

// This lane's address for stmatrix, which writes 16 columns of the warp's 16 rows.
DEVICE u32 matrix_row(const u8* panel, int k) {
  return shared_address(panel) + swizzled(warp_first_row() + threadIdx.x % 16, 2 * k + threadIdx.x % 32 / 16);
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

DEVICE Softmax consume_left(const Params& p, Shared& s, float (&sums)[128], Task task, int first_tile, int stop) {
  const int quad_lane = threadIdx.x % 4;
  const float scale = p.scale * LOG2_E;
  Softmax softmax;
  auto &base = softmax.base, &total = softmax.total;
  float nope_scale[2];
  UNROLL for (int h = 0; h < 2; ++h) nope_scale[h] = FP8 && !HALF ? scale * s.query_scales[head_of(h)] : scale;
  auto pair_of = [&](const float* facts, int column) {
    return reinterpret_cast<const float2*>(facts)[4 * column + quad_lane];
  };

  for (int tile = first_tile; tile < stop; ++tile) {
    TileFacts& facts = s.facts[tile % 4];
    float x[32], rope_dots[32], top[2] = {NEG_INF, NEG_INF};
    const bool has_fractions = multiply_keys(p, s, tile, task, x, rope_dots);
    if (!FP8 && tile + 1 == stop) s.queries_empty.arrive();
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
    auto weigh = [&](int k) {  // the k-th 16 keys
      UNROLL for (int i = 8 * k; i < 8 * k + 8; i += 2) {
        const int h = i / 2 % 2;
        const float2 inverse = FP8 ? pair_of(facts.inverse, i / 4) : float2{1, 1};
        if (!FP8) asm volatile("" : "+f"(x[i]), "+f"(x[i + 1]));  // keeps this behind the MMAs before it
        const float a = exp2_fast(x[i] - base[h]), b = exp2_fast(x[i + 1] - base[h]);
        total[h] = fmaf(a, inverse.x, fmaf(b, inverse.y, total[h]));
        weights[k][i / 2 % 4] = pack_weights(a, b);
      }
    };
    auto publish = [&](int k) { stmatrix(matrix_row(s.stages[tile % 2][WEIGHTS], k), weights[k]); };
    // Starting the MMAs while later keys are still weighed gains 2% on 16-bit rows, and loses 4% on fp8.
    UNROLL for (int k = 0; k < 4 && FP8; ++k) weigh(k);
    UNROLL for (int k = 0; k < 4 && FP8; ++k) publish(k);
    if (quad_lane == 0) {
      facts.rescales[head_of(0)] = factors[0];
      facts.rescales[head_of(1)] = factors[1];
    }
    if (has_fractions) apply_fractions(s, tile, LEFT);
    pin(sums);
    UNROLL for (int k = 0; k < 4; ++k) {
      if (!FP8) weigh(k), publish(k);
      if (!FP8 || k == 0) wgmma_fence();
      add_values(sums, weights[k], s.stages[tile % 2][0], k);
    }
    wgmma_commit();
    fence_async_proxy();
    s.weights_ready[tile % 2].arrive();
    wgmma_wait<0>();
    pin(sums);
    s.empty[tile % 2][LEFT].arrive();
  }
  return softmax;
}

// It keeps its half of the last tile's stage, for the output.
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

template <int SIDE> DEVICE void consume(const Params& p, Shared& s, Turns turns) {
  for (int tile = 0, released = 0, earlier = 0; turns.left; turns = turns.rest()) {
    const int stop = tile + Share(s, turns).tiles();
    if (FP8) convert_queries(p, s, turns.task(p));
    else if (SIDE == LEFT && stop > tile) s.queries_full.wait(earlier++);
    else if (SIDE == RIGHT && stop > 0 && tile == 0) copy_queries(p, s, turns.task(p), 0);
    if (SIDE == RIGHT && tile > released) release_output(s, tile - 1);
    released = tile;
    float sums[128] = {};
    Softmax softmax;
    if (SIDE == LEFT) softmax = consume_left(p, s, sums, turns.task(p), tile, stop);
    else consume_right(p, s, sums, turns.rest(), tile, stop);
    const Task task = Turns{opaque(turns.left)}.task(p);  // found again, so that it holds no register meanwhile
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
  if (!FP8 && threadIdx.x == 2) s.queries_full.init(128), s.queries_empty.init(128);
  if (threadIdx.x < WARPS) s.tiles[threadIdx.x] = 0;
  if (!CLUSTERED && TOKENS == 1 && blockIdx.x < sm_count() && threadIdx.x >= 256)
    prefetch_task(p, Task(p, blockIdx.x), threadIdx.x - 256);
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
