// The producer of attend_many_heads.cu, which fills the stages and the queries' panels.
//
// A warp takes 16 rows, and lane l finds row l % 16. Eight lanes then share a row, and a thread has a chunk of each
// panel for four rows: row_index(0) to row_index(3).
#pragma once
#include "many_heads_shared.cuh"

// The right consumer copies a block's first, and the producer the others, as soon as the task before has its last
// logits. `earlier` counts the block's tasks that had tiles.
DEVICE void fill_queries(const Params& p, Shared& s, Task task, int earlier) {
  s.queries_empty.wait(earlier - 1);
  copy_queries(p, s.queries[0], task);
  s.queries_full.arrive_after_cp_async();
}

DEVICE int row_index(int i) { return warp_first_row() + 4 * i + threadIdx.x % 32 / 8; }
DEVICE int own_row_index() { return warp_first_row() + threadIdx.x % 16; }

DEVICE const u8* chunk_of_row(int i, const u8* own) {
  const u64 row = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(own), row_index(i) % 16);
  return reinterpret_cast<const u8*>(row) + threadIdx.x % 8 * 16;
}

DEVICE void copy_tile(Shared& s, int tile, const u8* own) {
  const int stage = tile % 2, chunk = threadIdx.x % 8;
  const u8* from[4];
  UNROLL for (int i = 0; i < 4; ++i) from[i] = chunk_of_row(i, own);
  UNROLL for (int half = LEFT; half <= RIGHT; ++half) {
    s.empty[stage][half].wait(tile / 2 - 1);
    UNROLL for (int i = 0; i < 4; ++i) {
      UNROLL for (int panel = 4 * half; panel < (half == LEFT ? 4 : PANELS); ++panel) {
        // If all blocks read ZERO_ROW, its few lines in L2 would hold up a short prompt by up to 10%.
        cp_async16_or_zeros(shared_address(s.stages[stage][panel]) + swizzled(row_index(i), chunk),
                            from[i] + panel * 128, from[i] == ZERO_ROW + chunk * 16);
      }
    }
    s.full[stage][half].arrive_after_cp_async();
    if (half == RIGHT) break;
    if (threadIdx.x % 32 < 16) s.facts[tile % 4].biases[own_row_index()] = own == ZERO_ROW ? NEG_INF : 0;
    s.full[stage][half].arrive();
  }
}

DEVICE u32 mask_word(const Listed& rows, int tile) {
  return tile * TILE < rows.length ? rows.list.masks[tile * MASK_WORDS + threadIdx.x % MASK_WORDS] : 0;
}

// Tiles are numbered on from one task to the next. The task's first `skipped` fall to other blocks.
template <class Rows, class Then>
DEVICE void produce_task(Shared& s, const Rows& rows, int skipped, int first_tile, int stop, Then after_first_tile) {
  const int own = skipped * TILE + own_row_index();
  const int first = rows.read(own), second = rows.read(own + TILE);
  int position = rows.read(own + 2 * TILE), index = own + 3 * TILE;
  typename Rows::Found found = rows.look_up(first), next = rows.look_up(second);
  u32 mask = 0;
  if constexpr (TOKENS > 1) mask = mask_word(rows, 0);
  for (int tile = first_tile; tile < stop; ++tile, index += TILE) {
    if constexpr (TOKENS > 1) {  // the left consumer has finished with these facts, since the last tile was handed over
      if (threadIdx.x % 128 < MASK_WORDS) s.facts[tile % 4].masks[threadIdx.x % MASK_WORDS] = mask;
      mask = mask_word(rows, tile - first_tile + 1);
    }
    const u8* row = rows.row(found);
    found = next;
    next = rows.look_up(position);
    position = rows.read(index);
    copy_tile(s, tile, row);
    if (tile == first_tile) after_first_tile();
  }
}

DEVICE void produce(const Params& p, Shared& s, Turns turns) {
  for (int tile = 0, earlier = 0; turns.left; turns = turns.rest()) {
    const Share share(s.counts, turns);
    const int stop = tile + share.tiles();
    // A task's first stage is free before the queries' panels are.
    produce_task(s, rows_of(p, turns.task(p).token), share.first, tile, stop, [&] {
      if (tile > 0) fill_queries(p, s, turns.task(p), ++earlier);
    });
    tile = stop;
  }
  cp_async_wait_all();
}
