// The scorer of attend_many_fp8.cu, which turns a tile's keys into logits and hands them to the summers.
#pragma once
#include "many_fp8_keys.cuh"
#include "many_fp8_queries.cuh"

DEVICE void score_tiles(Shared& s, Cursor& at, int tiles) {
  const Offsets own;
  for (; tiles > 0; --tiles, at.advance()) {
    Logits logits;
    s.full[at.stage].wait(at.phase);
    multiply_keys(s, own, at, logits);
    s.logits_empty.wait(at.tile() - 1);
    UNROLL for (int i = 0; i < 2 * OWN; i += 4) {
      float4* to = shared_pointer<float4>(shared_address(s.logits[i / 4]) + own.logits);
      *to = {logits[i], logits[i + 1], logits[i + 2], logits[i + 3]};
    }
    s.logits_full.arrive();
  }
}

DEVICE void score_tasks(const Params& p, Shared& s, Turns turns) {
  for (Cursor at; turns.left; turns = turns.rest()) {
    copy_queries(p, s.queries[0], Turns{opaque(turns.left)}.task(p));  // opaque, so that it holds no register meanwhile
    s.logits_empty.wait(at.tile() - 1);  // the summers have read the last queries' scales
    convert_queries(p, s);
    s.counted.wait(0);
    score_tiles(s, at, own_tiles(s, turns));
    named_sync(SCORER, 128);  // no warp reads the queries any more
  }
}
