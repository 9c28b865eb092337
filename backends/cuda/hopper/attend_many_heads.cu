// Sparse attention, softmax(q . k) v over a token's picks, for many heads on 16-bit rows, where the MMAs are the cost.
//
// A task is one token's 64 heads, and its picks in tiles of 64. A block's three warpgroups are specialised. The producer
// fills two stages. The left consumer multiplies the queries by a tile, takes the softmax and sums the left 256 values;
// the right consumer takes its weights and sums the right 256. Each half of a stage is handed over and back by itself,
// so that a refill starts as early as it can. The right consumer hands back a task's last stage, which takes the
// output.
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

// Waits for a tile's left half, and says whether the right one has landed too.
DEVICE bool await_left_half(Shared& s, int tile) {
  s.full[tile % 2][LEFT].wait(tile / 2);
  const bool is_whole = __all_sync(ALL_LANES, s.full[tile % 2][RIGHT].has_completed(tile / 2));
  fence_async_proxy();  // in the producer it would wait for the loads in flight
  return is_whole;
}

// The tensor cores run dry during a fence, so a tile that was whole is spared the second.
DEVICE void multiply_keys(Shared& s, int tile, bool is_whole, Logits& products) {
  const u64 queries = wgmma_descriptor(shared_address(s.queries));
  const u64 keys = wgmma_descriptor(shared_address(s.stages[tile % 2]));
  UNROLL for (int half = LEFT; half <= RIGHT; ++half) {
    if (half == RIGHT && !is_whole) s.full[tile % 2][RIGHT].wait(tile / 2), fence_async_proxy();
    wgmma_fence();
    UNROLL for (int k = 16 * half; k < (half == LEFT ? 16 : 4 * PANELS); ++k) {
      const int offset = k / 4 * PANEL_BYTES + k % 4 * 32;
      const u64 a = wgmma_advance(queries, offset), b = wgmma_advance(keys, offset);
      if (HALF) wgmma_f16(products, a, b, k > 0);
      else wgmma_bf16(products, a, b, k > 0);
    }
    wgmma_commit();
  }
  wgmma_wait<0>();
  pin(products);
}

// Starts each 16 keys' MMA while later keys are still weighed. The right consumer is woken before the last.
DEVICE void add_left_values(Shared& s, int tile, bool is_last, Softmax& softmax, float (&sums)[128]) {
  u32 weights[4][4];
  auto add = [&](int k) {
    wgmma_fence();
    add_values(sums, weights[k], s.stages[tile % 2][0], k);
    if (k < 3) scheduling_barrier();  // one after the last would make the commit an MMA of its own
  };
  softmax.weigh(0, weights[0]);
  add(0);
  float* rescales = s.facts[tile % 4].rescales;
  if (threadIdx.x % 4 == 0) rescales[head_of(0)] = softmax.factors[0], rescales[head_of(1)] = softmax.factors[1];
  if (is_last) s.queries_empty.arrive();
  softmax.weigh(1, weights[1]);
  add(1);
  softmax.weigh(2, weights[2]);
  named_sync(LEFT_CONSUMER, 128);  // no warp reads the keys any more, so the weights may overwrite some
  UNROLL for (int k = 0; k < 4; ++k) {
    if (k == 3) softmax.weigh(3, weights[3]);
    stmatrix(matrix_row(s.stages[tile % 2][WEIGHTS], k), weights[k]);
  }
  add(2);
  fence_async_proxy();
  s.weights_ready[tile % 2].arrive();
  add(3);
  wgmma_commit();
}

// Neither consumer hands back the last tile's stage here.
DEVICE void consume_left(const Params& p, Shared& s, Softmax& softmax, float (&sums)[128], int first_tile, int stop) {
  bool is_whole = false;
  auto prepare = [&](int tile) {
    if (tile == stop) return;
    is_whole = await_left_half(s, tile);
    softmax.prepare(s.facts[tile % 4]);
  };
  prepare(first_tile);
  for (int tile = first_tile; tile < stop; ++tile) {
    Logits products;
    multiply_keys(s, tile, is_whole, products);
    softmax.settle(s.facts[tile % 4], products, p.scale * LOG2_E, sums);
    add_left_values(s, tile, tile + 1 == stop, softmax, sums);
    prepare(tile + 1);  // behind those MMAs
    wgmma_wait<0>();
    pin(sums);
    if (tile + 1 < stop) s.empty[tile % 2][LEFT].arrive();
  }
}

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
    if (SIDE == LEFT) consume_left(p, s, softmax, sums, tile, stop);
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
