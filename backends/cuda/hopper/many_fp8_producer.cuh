// The producers of attend_many_fp8.cu: two warps, each of whose lanes finds one row of a tile.
#pragma once
#include "many_fp8_shared.cuh"

// ZERO_ROW for each place in a tile. If all blocks read the same one, its few lines in L2 hold up a short prompt.
__device__ __align__(128) const u8 ZERO_TILE[STAGE_BYTES] = {};

DEVICE u32 pickers_of(const Picks&, int) { return 1; }
DEVICE u32 pickers_of(const Listed& rows, int index) { return reinterpret_cast<const u8*>(rows.list.masks)[index]; }

DEVICE void copy_rows(Shared& s, int stage, int warp_first) {
  const u32 to = shared_address(s.stages[stage]) + warp_first * PITCH;
  s.full[stage].arrive_expecting(32 * ROW_BYTES);
  UNROLL for (int first = 0; first < 32; first += 4) {
    const u8* rows[4];
    UNROLL for (int i = 0; i < 4; ++i) rows[i] = s.rows[warp_first + first + i];
    UNROLL for (int i = 0; i < 4; ++i) tma_copy(to + (first + i) * PITCH, rows[i], ROW_BYTES, s.full[stage]);
  }
}

// Brings the first tile of the block's successor into L2.
DEVICE void prefetch_successor_rows(const Params& p) {
  if (CLUSTERED || TOKENS > 1 || !has_successor()) return;
  const Picks picks(p, successors_task(p).token);
  const u8* row = picks.row(picks.look_up(picks.read(fresh_thread() % TILE)));
  if (row != ZERO_ROW) prefetch_bytes(row, ROW_BYTES);
}

DEVICE void produce(const Params& p, Shared& s, Turns turns) {
  const int warp_first = warp_uniform(threadIdx.x % TILE / 32 * 32);
  for (Cursor at; turns.left; turns = turns.rest()) {
    const auto rows = rows_of(p, turns.task(p).token);
    if (CLUSTERED) s.counted.wait(0);
    int index = warp_first + threadIdx.x % 32 + (CLUSTERED ? Share(s.counts, turns).first * TILE : 0);
    int position = rows.read(index + TILE);
    for (auto found = rows.look_up(rows.read(index));; index += TILE, at.advance()) {
      const u8* row = rows.row(found);
      // A row that counts proves that its tile does, so a task's first copies need not wait for the count.
      if (CLUSTERED || __all_sync(ALL_LANES, row == ZERO_ROW)) {
        s.counted.wait(0);
        if (__all_sync(ALL_LANES, index >= Share(s.counts, turns).stop * TILE)) break;
      }
      const int place = warp_first + (SCALED ? place_of(found.position) : threadIdx.x % 32);
      const u32 pickers = row != ZERO_ROW ? pickers_of(rows, index) : 0;
      found = rows.look_up(position);
      position = rows.read(index + 2 * TILE);
      s.rows[place] = row == ZERO_ROW ? ZERO_TILE + place * PITCH : row;
      s.empty[at.stage].wait(at.phase - 1);
      s.pickers[at.stage][place] = pickers;
      __syncwarp();
      if (elect_one()) copy_rows(s, at.stage, warp_first);
      else s.full[at.stage].arrive();
      __syncwarp();
    }
  }
  prefetch_successor_rows(p);
}
