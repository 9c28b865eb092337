// How topk.cu streams a row and lists the scores that pass a threshold, until their count proves one right.
#pragma once
#include "topk_threshold.cuh"

DEVICE void copy_span(Block& block, int warp, const Row& row, int first, int stop) {
  if (first >= stop) return;
  float* span = block.s.spans[warp][block.filling.stage];
  Mbarrier& landed = block.s.landed[warp][block.filling.stage];
  const int count = min(stop - first, SPAN), in_bulk = row.gathered || row.misalignment() ? 0 : count & ~3;
  if (elect_one()) {
    landed.arrive_expecting(4 * in_bulk);
    if (in_bulk) tma_copy(shared_address(span), row.scores + first, 4 * in_bulk, landed);
  }
  if (row.gathered) {
    UNROLL_BY(4) for (int i = threadIdx.x % 32 * 4; i < count; i += 128)
      cp_async16(shared_address(span + i), row.scores + row.position_of(first + i));
  } else {
    UNROLL_BY(1) for (int i = in_bulk + threadIdx.x % 32; i < count; i += 32)
      cp_async4(shared_address(span + i), row.scores + first + i);
  }
  block.filling.advance();
}

// A bit for each of a lane's 32 scores that exceeds the threshold, the first one highest. NaN and -inf never do. Lanes
// start at different scores, which avoids bank conflicts.
DEVICE u32 passing(const float* scores, float threshold) {
  u32 bits = 0;
  UNROLL for (int i = 0; i < 8; ++i) {
    const float4 v = reinterpret_cast<const float4*>(scores)[(threadIdx.x + i) % 8];
    const float four[4] = {v.x, v.y, v.z, v.w};
    // threshold - score is negative for a score that passes, and the funnel shift appends that sign bit.
    UNROLL for (float score : four) bits = __funnelshift_l(__float_as_uint(__fsub_rn(threshold, score)), bits, 1);
  }
  return __funnelshift_r(bits, bits, 4 * threadIdx.x);  // undoes the lane's own start
}

// Lane b gets the `own` of the cluster's block b, or 0 past the last. A barrier parts two calls, since one warp sends.
DEVICE int exchange(Block& block, int own, int blocks) {
  const int lane = threadIdx.x % 32, turn = block.exchanges++;
  int (&counts)[CLUSTER] = block.s.counts[turn % 2];  // another block can be one turn ahead
  Mbarrier& landed = block.s.counts_landed[turn % 2];
  if (threadIdx.x == 0) landed.arrive_expecting(4 * blocks);
  if (threadIdx.x < blocks) DsmemPeer(threadIdx.x, landed).send(counts[cluster_rank()], own);
  landed.receive(turn / 2);
  return lane < blocks ? counts[lane] : 0;
}

DEVICE int sum_before_own_block(int theirs) {
  return __reduce_add_sync(ALL_LANES, threadIdx.x % 32 < cluster_rank() ? theirs : 0);
}

// Of a lane's `ties`, those among the block's first `most`. `seen` counts the block's.
DEVICE u32 first_ties(Block& block, u32 ties, int most, int& seen) {
  const int room = most - block.running_sum(__popc(ties), seen);
  while (room > 0 && __popc(ties) > room) ties &= ties - 1;
  return room > 0 ? ties : 0;
}

struct Listed {
  int count, ties;
};

// Lists the scores from `first` to `stop` that exceed the threshold, and the first `most_ties` that equal it. Past the
// capacity they are only counted.
DEVICE Listed list_candidates(Block& block, const Row& row, int first, int stop, float threshold, int most_ties) {
  const int warp = warp_uniform(threadIdx.x / 32);
  int count = 0, ties = 0;
  for (; first < stop; first += ROUND) {
    const float* own = block.s.spans[warp][block.reading.stage] + threadIdx.x % 32 * 32;
    const int start = first + warp * SPAN, position = first + 32 * threadIdx.x;
    u32 bits = 0, tied = 0;
    if (start < stop) {
      block.s.landed[warp][block.reading.stage].wait(block.reading.phase);
      block.reading.advance();
      if (row.gathered || row.misalignment() || stop - start < SPAN) {
        cp_async_wait_all();
        fence_async_proxy();
        __syncwarp();
      }
      u32 seen = ~__funnelshift_rc(~0u, 0, max(0, stop - position));  // the scores before `stop`
      if (TREES && seen && position + 32 > row.mask.prefix) {
        UNROLL_BY(1) for (int i = 0; i < 32; ++i) seen &= ~(u32(row.hides(position + i)) << (31 - i));
      }
      bits = passing(own, threshold) & seen;
      if (__builtin_expect(ties < most_ties, 0)) tied = passing(own, nextafterf(threshold, NEG_INF)) & seen & ~bits;
    }
    if (__builtin_expect(ties < most_ties, 0)) bits |= first_ties(block, tied, most_ties, ties);
    uint2* front = block.s.candidates + block.running_sum(__popc(bits), count);
    uint2* back = front + __popc(bits) - 1;
    // From both ends at once, which halves the wait.
    for (bits = count <= CAPACITY ? bits : 0; bits; ++front, --back) {
      const int i = __clz(bits), j = __clz(bits & -bits);  // the first and the last that are left
      bits &= (bits - 1) & ~(0x80000000u >> i);
      const uint2 earlier = {__float_as_uint(own[i]), u32(position + i)};
      const uint2 later = {__float_as_uint(own[j]), u32(position + j)};
      *front = earlier;
      *back = later;
    }
    __syncwarp();
    copy_span(block, warp, row, start + STAGES * ROUND, stop);
  }
  return {count, min(ties, most_ties)};
}

// Moves the blocks' lists behind the first one's, if they fit, and returns their length in all.
DEVICE int join_lists(Block& block, int own, int blocks) {
  Shared& s = block.s;
  const int rank = cluster_rank(), join = block.joins++;
  const int theirs = exchange(block, own, blocks), count = __reduce_add_sync(ALL_LANES, theirs);
  if (rank == 0) {
    if (threadIdx.x == 0) s.lists_landed.arrive_expecting(count <= CAPACITY ? 8 * (count - own) : 0);
    s.lists_landed.receive(join);
  } else if (count <= CAPACITY) {
    const DsmemPeer first(0, s.lists_landed);
    const int before = sum_before_own_block(theirs);
    for (int i = threadIdx.x; i < own; i += THREADS) first.send(s.candidates[before + i], s.candidates[i]);
  }
  return count;
}

struct Candidates {
  int count;  // over the capacity if no threshold served
  u32 least_key;  // that a candidate can have
};

DEVICE Candidates find_candidates(Block& block, const Row& row, int k, int blocks) {
  const int slice = blocks == 1 ? row.length : (u32(row.length - 1) / SPAN / blocks + 1) * SPAN;
  const int first = cluster_rank() * slice, stop = min(first + slice, row.length);
  const int warp = warp_uniform(threadIdx.x / 32);
  float aim = __fdividef(AIM, row.length);
  Threshold threshold;
  int most_ties;
  bool proven = false;  // the threshold, by an attempt that listed too many ties
  UNROLL_BY(1) for (int attempt = 0;; ++attempt) {
    const bool sampled = attempt < SAMPLED_ATTEMPTS && !proven;
    // The corrected aim makes up for this draw's error, so the second attempt keeps the draw.
    Sample sample(row, attempt / 2, blocks);
    if (sampled) sample.load(0);
    UNROLL_BY(1) for (int stage = 0; stage < STAGES; ++stage) {
      copy_span(block, warp, row, first + stage * ROUND + warp * SPAN, stop);
    }
    if (!proven) {
      threshold = sampled ? sample.estimate(block, aim) : Threshold{NEG_INF};
      threshold.tied |= attempt > 0;
      most_ties = threshold.tied ? k : 0;
    }
    const Listed own = list_candidates(block, row, first, stop, threshold.value, most_ties);
    __syncthreads();
    int count = blocks > 1 ? join_lists(block, own.count, blocks) : own.count;
    if (!sampled || (count <= CAPACITY && (count >= k || threshold.value == NEG_INF))) {
      return {count, sort_key(threshold.value) + !threshold.tied};
    }
    if (count > CAPACITY && threshold.tied) {  // now each block can tell how many of its ties are wanted
      __syncthreads();
      const int theirs = blocks > 1 ? exchange(block, own.ties, blocks) : threadIdx.x % 32 ? 0 : own.ties;
      count -= __reduce_add_sync(ALL_LANES, theirs);
      most_ties = max(0, k - count - sum_before_own_block(theirs));
      proven = count <= CAPACITY;
    }
    aim *= fminf(3.0f, __powf(__fdividef(AIM, count + 1), 0.75f));  // in full, it would often overshoot
  }
}
