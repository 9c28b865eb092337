// The scalers of attend_many_fp8.cu: two warps, each of whose lanes works out what follows from one row's four scales.
#pragma once
#include "many_fp8_shared.cuh"

// The scales are applied to a key's logits in fp32, since the softmax would magnify any rounding. A part's values whose
// scale is under 2^-21 of the largest lose bits, and under 2^-31 all of them.
DEVICE void scale_row(Shared& s, int stage, u32 key) {
  float log_factor = 0, inverse = 1;
  if (SCALED) {
    float4& in_place = steps_of(s, stage, key);
    const float scales[4] = {in_place.x, in_place.y, in_place.z, in_place.w};
    const float largest = fmaxf(fmaxf(fmaxf(scales[0], scales[1]), fmaxf(scales[2], scales[3])), LEAST_SCALE);
    auto floored = [&](int i) { return max_or_nan(scales[i], largest * 0x1p-36f); };  // keeps the quotients in range
    in_place = {scales[0] * reciprocal(floored(2)), scales[1] * reciprocal(floored(3)), floored(2), floored(3)};
    const float factor = largest * 0x1p-7f;  // puts the largest of the ratios at 128
    log_factor = log2_fast(factor);
    inverse = reciprocal(factor);
    const u32 place = key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
    UNROLL for (int part = 0; part < 4; ++part) s.ratios[stage][part][place] = pack_f16(scales[part] * inverse, 0);
  }
  KeyFactors& factors = s.key_factors[stage][key / 16 * 8 + key % 8];
  (&factors.log.x)[key / 8 % 2] = s.pickers[stage][key] ? log_factor : NEG_INF;
  (&factors.inverse.x)[key / 8 % 2] = inverse;
}

DEVICE void scale_tasks(const Params& p, Shared& s, Turns turns) {
  s.counted.wait(0);
  for (Cursor at; turns.left; turns = turns.rest()) {
    const int tiles = own_tiles(s, turns);
    for (int left = tiles; left > 0; --left, at.advance()) {
      const bool ends_soon = !CLUSTERED && left == min(tiles, 2);
      UNROLL_BY(1) for (u32 thread = fresh_thread() % TILE; ends_soon && thread < 128; thread += TILE)
        prefetch_next_task(p, turns.rest(), thread);
      s.full[at.stage].wait(at.phase);
      scale_row(s, at.stage, threadIdx.x % TILE);
      s.scaled[at.stage].arrive();
    }
  }
}
