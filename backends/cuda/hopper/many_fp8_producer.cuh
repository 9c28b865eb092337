// The producer of attend_many_fp8.cu. A warp copies 16 rows of each tile, and its lane l finds row l % 16.
#pragma once
#include "many_fp8_shared.cuh"

// ZERO_ROW for each place in a tile. If all blocks read the same one, its few lines in L2 hold up a short prompt.
__device__ __align__(128) const u8 ZERO_TILE[STAGE_BYTES] = {};

DEVICE u32 pickers_of(const Picks&, int) { return 1; }
DEVICE u32 pickers_of(const Listed& rows, int index) { return reinterpret_cast<const u8*>(rows.list.masks)[index]; }

DEVICE void copy_rows(Shared& s, int stage, int warp_first) {
  const u32 to = shared_address(s.stages[stage]) + warp_first * PITCH;
  s.full[stage].arrive_expecting(16 * ROW_BYTES);
  UNROLL for (int first = 0; first < 16; first += 4) {
    const u8* rows[4];
    UNROLL for (int i = 0; i < 4; ++i) rows[i] = s.rows[warp_first + first + i];
    UNROLL for (int i = 0; i < 4; ++i) tma_copy(to + (first + i) * PITCH, rows[i], ROW_BYTES, s.full[stage]);
  }
}

DEVICE void produce(const Params& p, Shared& s, Turns turns) {
  const int warp_first = warp_uniform(threadIdx.x % 128 / 32 * 16);
  for (Cursor at; turns.left; turns = turns.rest()) {
    const auto rows = rows_of(p, turns.task(p).token);
    if (CLUSTERED) s.counted.wait(0);
    int index = warp_first + threadIdx.x % 16 + (CLUSTERED ? Share(s.counts, turns).first * TILE : 0);
    int position = rows.read(index + TILE);
    auto found = rows.look_up(rows.read(index));
    s.counted.wait(0);  // after those loads, so that they overlap the count's
    for (int left = own_tiles(s, turns); left > 0; --left, index += TILE, at.advance()) {
      if (!CLUSTERED && left == 1) prefetch_next_task(p, turns.rest());
      const u8* row = rows.row(found);
      const int place = warp_first + (SCALED ? place_of(found.position) : threadIdx.x) % 16;
      const u32 pickers = row != ZERO_ROW ? pickers_of(rows, index) : 0;
      found = rows.look_up(position);
      position = rows.read(index + 2 * TILE);
      if (threadIdx.x % 32 < 16) s.rows[place] = row == ZERO_ROW ? ZERO_TILE + place * PITCH : row;
      s.empty[at.stage].wait(at.phase - 1);
      if (threadIdx.x % 32 < 16) s.pickers[at.stage][place] = pickers;
      __syncwarp();
      if (elect_one()) copy_rows(s, at.stage, warp_first);
      else s.full[at.stage].arrive();
      __syncwarp();
    }
  }
}
