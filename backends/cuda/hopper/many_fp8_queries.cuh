// How the scorer of attend_many_fp8.cu gets a task's queries. Eight threads share one, and take a chunk of each panel.
#pragma once
#include "many_fp8_shared.cuh"

template <class Change> DEVICE uint4 each_pair(uint4 v, Change change) {
  return {change(v.x), change(v.y), change(v.z), change(v.w)};
}

// Turns what `copy_queries` has brought into the keys' types, in place. Each thread reads only its own copies.
DEVICE void convert_queries(const Params& p, Shared& s) {
  const u32 thread = fresh_thread() % 128, chunk = thread % 8;
  UNROLL_BY(1) for (int first = 0; first < QUERIES; first += 16) {
    cp_async_wait<QUERIES / 16 - 1>();
    cp_async_commit();  // an empty group, so that the next turn's wait reaches one further
    const int row = first + thread / 8;
    auto at = [&](int panel, int chunk) { return reinterpret_cast<uint4*>(s.queries[panel] + swizzled(row, chunk)); };
    uint4 q[PANELS];
    QueryScale scale;
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      const uint4 v = q[panel] = *at(panel, chunk);
      scale.include(largest_magnitudes(largest_magnitudes(v.x, v.y), largest_magnitudes(v.z, v.w)));
    }
    if (!HALF) scale.settle<8>();
    __syncwarp();
    // Scaling both of a pair at once saves an instruction on QueryScale::to_f16.
    auto scaled = [&](u32 pair) { return multiply_bf16(pair, pack_bf16(scale.up, scale.up)); };
    auto to_f16 = [&](u32 pair) { return HALF ? pair : pack_f16(bf16_low(scaled(pair)), bf16_high(scaled(pair))); };
    // ldmatrix gives a lane four adjacent fp8 values, so of each 16 values the even pairs go first.
    UNROLL for (int panel = 0; panel < FP8_PANELS; ++panel) {
      const uint4 v = each_pair(q[panel], to_f16);
      reinterpret_cast<uint2*>(at(panel, chunk & 6))[chunk % 2] = {v.x, v.z};
      reinterpret_cast<uint2*>(at(panel, chunk | 1))[chunk % 2] = {v.y, v.w};
    }
    if constexpr (SPLIT_ROPE) {
      *at(PANELS - 1, chunk) = each_pair(q[PANELS - 1], leading_bf16);
      *at(PANELS, chunk) = each_pair(q[PANELS - 1], trailing_bf16);
    } else if (FP8_PANELS < PANELS) {
      *at(PANELS - 1, chunk) = each_pair(q[PANELS - 1], scaled);
    }
    if (chunk == 0) s.query_scales[row] = p.scale * LOG2_E * (HALF ? 1 : scale.down);
  }
  fence_async_proxy();
  named_sync(SCORER, 128);
}
