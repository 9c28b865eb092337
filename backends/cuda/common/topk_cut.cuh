// How topk.cu finds the exact cut among items in registers.
// `each(visit)` calls visit(items) for batches that follow each other in order of position.
#pragma once
#include "topk_candidates.cuh"

struct Items {
  u32 sort_keys[ITEMS];  // 0 for none
  int positions[ITEMS];
};

// The sort keys low..high hold `inside` items, of which the best `wanted` are still to be chosen.
struct Range {
  u32 low, high;
  int inside, wanted;
};

// Narrows the range until all its items are wanted, or it is a single sort key.
template <class Each> DEVICE Range narrow(Block& block, Each each, Range range) {
  Shared& s = block.s;
  while (range.inside > range.wanted && range.low < range.high) {
    const u32 extent = range.high - range.low;
    const int shift = max(0, __clz(BINS - 1) - __clz(extent));
    each([&](const Items& items) {  // bins count down from the best sort key
      UNROLL for (int i = 0; i < ITEMS; ++i) {
        const u32 depth = range.high - items.sort_keys[i];
        atomicAdd(s.bins + (depth <= extent ? depth >> shift : BINS), 1);  // under a condition it would be a branch
      }
    });
    __syncthreads();
    int4& own = reinterpret_cast<int4*>(s.bins)[threadIdx.x];
    const int counts[4] = {own.x, own.y, own.z, own.w};
    own = {};
    int total = 0, above = block.running_sum(counts[0] + counts[1] + counts[2] + counts[3], total);
    UNROLL for (int i = 0; i < 4; above += counts[i++]) {
      // The bin that holds the last wanted item: above < wanted <= above + counts[i].
      if (u32(range.wanted - 1 - above) < counts[i]) s.cut_bin = {int(4 * threadIdx.x + i), above, counts[i]};
    }
    __syncthreads();
    const int4 cut = s.cut_bin;
    const u32 skipped = u32(cut.x) << shift, high = range.high - skipped;
    range = {high - min(extent - skipped, (1u << shift) - 1), high, cut.z, range.wanted - cut.y};
  }
  return range;
}

// Leaves the positions of the best k items in `Shared::picks`, ascending, and returns how many there are.
template <class Each> DEVICE int choose(Block& block, Each each, Candidates candidates, int k) {
  u32 best = 0;
  each([&](const Items& items) {
    UNROLL for (int i = 0; i < ITEMS; ++i) best = max(best, items.sort_keys[i]);
  });
  best = __reduce_max_sync(ALL_LANES, block.of_warps(__reduce_max_sync(ALL_LANES, best)));
  const Range cut = narrow(block, each, {candidates.least_key, best, candidates.count, k});

  int found = 0, ties = 0;
  each([&](Items& items) {
    int own = 0;
    if (cut.inside > cut.wanted) {
      UNROLL for (int i = 0; i < ITEMS; ++i) own += items.sort_keys[i] == cut.low;
      int tie = block.running_sum(own, ties);
      UNROLL for (int i = 0; i < ITEMS; ++i)
        if (items.sort_keys[i] == cut.low && tie++ >= cut.wanted) items.sort_keys[i] = 0;
      own = 0;
    }
    UNROLL for (int i = 0; i < ITEMS; ++i) own += items.sort_keys[i] >= cut.low;
    int* to = block.s.picks + block.running_sum(own, found);
    UNROLL for (int i = 0; i < ITEMS; ++i)
      if (items.sort_keys[i] >= cut.low) *to++ = items.positions[i];
  });
  __syncthreads();
  return found;
}
