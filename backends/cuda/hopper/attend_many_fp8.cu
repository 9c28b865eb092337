// Sparse attention, softmax(q . k) v over a token's picks, for many heads on fp8 rows.
//
// A task is one token's QUERIES heads, and its picks in tiles of 64. Rows stay fp8 in shared memory, whose bandwidth a
// widened copy would use up. So keys and values are the MMAs' rows, widened to fp16 in registers, and heads their columns.
// Warps are specialised. Two producer warps fill a ring of three stages, and two scaler warps prepare the rows' scales.
// The scorer, a warpgroup, multiplies a tile's keys by the queries. Two more, the summers, share its softmax, 8 heads
// to a warp, and then each add up 256 of its values.
//
//                  .--> scalers --scaled--.
//                  |                      v
//   producers --TMA, full------------> scorer --logits_full--> summers --> output
//       ^                                 ^------logits_empty-----|    (weights: named barrier BOTH_SUMMERS)
//       '----------------------------empty------------------------'
//
// many_heads_tasks.cuh has the tasks, which are those of attend_many_heads.cu, and the constants.
#include "many_fp8_producer.cuh"
#include "many_fp8_scalers.cuh"
#include "many_fp8_scorer.cuh"
#include "many_fp8_summers.cuh"

DYNAMIC_SHARED(Shared);

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend_many_fp8(const __grid_constant__ Params p) {
  Shared& s = dynamic_shared<Shared>();
  if (threadIdx.x < STAGES) {
    s.full[threadIdx.x].init(TILE);
    s.scaled[threadIdx.x].init(TILE);
    s.empty[threadIdx.x].init(SUMMER_THREADS);
  }
  if (threadIdx.x == 32) s.logits_full.init(128), s.logits_empty.init(SUMMER_THREADS);
  if (threadIdx.x == 64) s.counted.init(SUMMER_THREADS), s.task_summed.init(SUMMER_THREADS);
  Mbarrier::publish();
  const Turns turns = start_block(p, s.counts);
  if (!turns.left) return;
  auto own_turns = [&] { return Turns{in_uniform_register(turns.left)}; };  // or all roles would spill the one copy
  const int role = warp_uniform(threadIdx.x / 128);
  if (role < 2) {
    raise_registers<176>();
    sum_tasks(p, s, own_turns());
  } else if (role == 2) {
    score_tasks(p, s, own_turns());
  } else {
    lower_registers<32>();
    if (warp_uniform(threadIdx.x % 128) < TILE) produce(p, s, own_turns());
    else scale_tasks(p, s, own_turns());
  }
}
