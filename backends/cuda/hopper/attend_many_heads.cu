// Sparse attention, softmax(q . k) v over a token's picks, for many heads on 16-bit rows, where the MMAs are the cost.
//
// A task is one token's 64 heads, and its picks in tiles of 64. A block's three warpgroups are specialised. The producer
// fills two stages. The left consumer multiplies the queries by a tile, takes the softmax and sums the left 256 values;
// the right consumer takes its weights and sums the right 256. Each half of a stage is handed over and back by itself,
// so that a refill starts as early as it can.
//
//   producer --full[LEFT], full[RIGHT]--> left consumer --weights_ready--> right consumer
//     ^  ^-----------empty[LEFT]---------------'                                 |
//     '--------------empty[RIGHT]------------------------------------------------'
//
// In a prefill over fp8 rows, these may come from widen.cu's copy, as bf16. many_heads_tasks.cuh has the tasks, and the
// constants.
#include "many_heads_output.cuh"
#include "many_heads_producer.cuh"
#include "wgmma.cuh"

// This lane's address for stmatrix, which writes 16 columns of the warp's 16 rows.
DEVICE u32 matrix_row(const u8* panel, int k) {
  return shared_address(panel) + swizzled(warp_first_row() + threadIdx.x % 16, 2 * k + threadIdx.x % 32 / 16);
}

// Adds the values of the k-th 16 keys. `weights` is registers or a descriptor.
template <class Weights>
DEVICE void add_values(float (&sums)[128], const Weights& weights, const u8* first_panel, int k) {
  const u64 values = wgmma_advance(wgmma_descriptor(shared_address(first_panel), PANEL_BYTES), k * 16 * 128);
  if constexpr (HALF) wgmma_f16_n_major(sums, weights, values, 1);
  else wgmma_bf16_n_major(sums, weights, values, 1);
}

DEVICE void await_half(Shared& s, int tile, int half) {
  s.full[tile % 2][half].wait(tile / 2);
  fence_async_proxy();  // in the producer it would wait for the loads in flight
}

// Index i of the products is of head i / 2 % 2.
DEVICE void multiply_keys(Shared& s, int tile, float (&dots)[32]) {
  UNROLL for (int half = LEFT; half <= RIGHT; ++half) {
    await_half(s, tile, half);
    wgmma_fence();
    const u64 queries = wgmma_descriptor(shared_address(s.queries));
    const u64 keys = wgmma_descriptor(shared_address(s.stages[tile % 2]));
    UNROLL for (int k = 16 * half; k < (half == LEFT ? 16 : 4 * PANELS); ++k) {
      const int offset = k / 4 * PANEL_BYTES + k % 4 * 32;
      const u64 a = wgmma_advance(queries, offset), b = wgmma_advance(keys, offset);
      if (HALF) wgmma_f16(dots, a, b, k > 0);
      else wgmma_bf16(dots, a, b, k > 0);
    }
    wgmma_commit();
  }
  wgmma_wait<0>();
  pin(dots);
  named_sync(LEFT_CONSUMER, 128);  // no warp reads the keys any more, so the weights may overwrite some
}

DEVICE Softmax consume_left(const Params& p, Shared& s, float (&sums)[128], int first_tile, int stop) {
  const int quad_lane = threadIdx.x % 4;
  const float scale = p.scale * LOG2_E;
  Softmax softmax;
  auto &base = softmax.base, &total = softmax.total;

  for (int tile = first_tile; tile < stop; ++tile) {
    TileFacts& facts = s.facts[tile % 4];
    float x[32], top[2] = {NEG_INF, NEG_INF};
    multiply_keys(s, tile, x);
    if (tile + 1 == stop) s.queries_empty.arrive();
    const u32 picked = TOKENS > 1 ? facts.masks[threadIdx.x / 32 * 4 + quad_lane] : ~0u;
    UNROLL for (int column = 0; column < 8; ++column) {
      const float2 bias = reinterpret_cast<const float2*>(facts.biases)[4 * column + quad_lane];
      UNROLL for (int i = 4 * column; i < 4 * column + 4; ++i) {
        x[i] = fmaf(x[i], scale, i % 2 ? bias.y : bias.x);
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
    if (quad_lane == 0) {
      facts.rescales[head_of(0)] = factors[0];
      facts.rescales[head_of(1)] = factors[1];
    }
    pin(sums);
    // Each 16 keys' MMA starts while later keys are still weighed.
    UNROLL for (int k = 0; k < 4; ++k) {
      u32 weights[4];
      UNROLL for (int i = 8 * k; i < 8 * k + 8; i += 2) {
        const int h = i / 2 % 2;
        asm volatile("" : "+f"(x[i]), "+f"(x[i + 1]));  // keeps this behind the MMAs before it
        const float a = exp2_fast(x[i] - base[h]), b = exp2_fast(x[i + 1] - base[h]);
        total[h] = a + (b + total[h]);
        weights[i / 2 % 4] = pack_weights(a, b);
      }
      stmatrix(matrix_row(s.stages[tile % 2][WEIGHTS], k), weights);
      wgmma_fence();
      add_values(sums, weights, s.stages[tile % 2][0], k);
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
    if (!CLUSTERED && tile == max(first_tile, stop - 3)) prefetch_next_task(p, rest, fresh_thread() % 128);
    const TileFacts& facts = s.facts[tile % 4];
    const u64 weights = wgmma_descriptor(shared_address(s.stages[tile % 2][WEIGHTS]));
    s.weights_ready[tile % 2].wait(tile / 2);
    const float factor0 = facts.rescales[head_of(0)], factor1 = facts.rescales[head_of(1)];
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
  for (int tile = 0, released = 0, earlier = 0, done = 0; turns.left; turns = turns.rest()) {
    const int stop = tile + Share(s.counts, turns).tiles();
    if (SIDE == LEFT && stop > tile) s.queries_full.wait(earlier++);
    else if (SIDE == RIGHT && stop > 0 && tile == 0) fill_queries(p, s, turns.task(p), 0);
    if (SIDE == RIGHT && tile > released) release_output(s, tile - 1);
    released = tile;
    float sums[128] = {};
    Softmax softmax;
    if (SIDE == LEFT) softmax = consume_left(p, s, sums, tile, stop);
    else consume_right(p, s, sums, turns.rest(), tile, stop);
    const Task task = Turns{opaque(turns.left)}.task(p);  // found again, so that it holds no register meanwhile
    if (SIDE == LEFT) publish_softmax(p, s, task, softmax);
    s.task_summed.arrive();
    s.task_summed.wait(done++);  // and no warp reads the values any more
    if (CLUSTERED) save_split(s, sums, SIDE), join_splits(p, s.split_sums, s.split_softmax, task);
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
    // Each producer thread arrives twice on the left: for its copies, and for the tile's facts.
    s.full[stage][half].init(half == LEFT ? 256 : 128);
    s.empty[stage][half].init(128);
  }
  if (threadIdx.x < 2) s.weights_ready[threadIdx.x].init(128);
  if (threadIdx.x == 2) s.queries_full.init(128), s.queries_empty.init(128), s.task_summed.init(256);
  const Turns turns = start_block(p, s.counts);
  if (!turns.left) return;
  count_tiles<WARPS>(p, s.counts, turns);
  __syncthreads();
  const int role = warp_uniform(threadIdx.x / 128);
  if (role == 0) {
    raise_registers<232>();
    consume<LEFT>(p, s, turns);
  } else if (role == 1) {
    consume<RIGHT>(p, s, turns);
  } else {
    lower_registers<104>();
    produce(p, s, turns);
  }
}
