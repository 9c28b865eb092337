// How the summers of attend_many_fp8.cu turn a tile's logits into weights. Warp w takes queries 8 w to 8 w + 7, with
// all their keys, so it needs no other warp to move their bases.
#pragma once
#include "many_fp8_shared.cuh"

// Value i of row v is of key 16 v + lane / 4 + 8 (i / 2), and of the thread's query i % 2.
using Exponents = float[4][4];

DEVICE void read_exponents(const Shared& s, int stage, Exponents& x) {
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const float2 scale = pair_of(s.query_scales, warp, lane % 4);
  UNROLL for (int v = 0; v < 4; ++v) {
    const float4 dots = s.logits[warp][32 * v + lane];
    float2 log = s.key_factors[stage][8 * v + lane / 4].log;
    if (TOKENS > 1) {
      const u8* pickers = s.pickers[stage] + 16 * v + lane / 4;
      const u32 token = 1 << 8 * warp / HEAD_ROWS;
      log = {pickers[0] & token ? log.x : NEG_INF, pickers[8] & token ? log.y : NEG_INF};
    }
    x[v][0] = fmaf(dots.x, scale.x, log.x), x[v][1] = fmaf(dots.y, scale.y, log.x);
    x[v][2] = fmaf(dots.z, scale.x, log.y), x[v][3] = fmaf(dots.w, scale.y, log.y);
  }
}

// Of a thread's two queries. Each of the eight lanes that share them has a term of the totals.
struct Softmax {
  float base[2] = {NO_BASE, NO_BASE}, total[2] = {};

  // Returns whether the bases had to move, and then sets the factors for the sums so far.
  DEVICE bool rebase(const Exponents& x, float (&factors)[2]) {
    float top[2] = {NEG_INF, NEG_INF};
    UNROLL for (int i = 0; i < 16; ++i) top[i % 2] = fmaxf(top[i % 2], x[i / 4][i % 4]);
    const bool moves = __any_sync(ALL_LANES, fmaxf(top[0] - base[0], top[1] - base[1]) > HEADROOM);
    if (__builtin_expect(moves, 0)) {
      UNROLL for (int h = 0; h < 2; ++h) {
        const float moved = fmaxf(base[h], lanes_max<4, 16>(top[h]) - LEVEL);
        factors[h] = exp2_fast(base[h] - moved);
        base[h] = moved;
        total[h] *= factors[h];
      }
    }
    return moves;
  }

  // Leaves the tile's weights and those factors in shared memory, and returns what `rebase` does.
  DEVICE bool weigh(Shared& s, Cursor at) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (QUERIES < 64 && warp_uniform(warp) >= QUERIES / 8) {
      s.logits_empty.arrive();
      return false;
    }
    Exponents x;
    read_exponents(s, at.stage, x);
    if (WEIGHTS_IN_PLACE) __syncwarp();
    else s.logits_empty.arrive();
    float factors[2] = {1, 1};
    const bool moves = rebase(x, factors);
    u32 weights[2][4];
    UNROLL for (int v = 0; v < 4; ++v) {
      const float2 inverse = s.key_factors[at.stage][8 * v + lane / 4].inverse;
      UNROLL for (int key = 0; key < 2; ++key) {
        const float a = exp2_fast(x[v][2 * key] - base[0]), b = exp2_fast(x[v][2 * key + 1] - base[1]);
        total[0] = fmaf(a, key ? inverse.y : inverse.x, total[0]);
        total[1] = fmaf(b, key ? inverse.y : inverse.x, total[1]);
        weights[v / 2][v % 2 * 2 + key] = pack_f16(a, b);
      }
    }
    // Both summers have finished with the last weights once they have handed back that tile's stage.
    s.empty[at.stage ? at.stage - 1 : STAGES - 1].wait(at.phase - !at.stage);
    UNROLL for (int i = 0; i < 2; ++i) stmatrix(s.weights() + warp * COLUMN_BYTES + 16 * (32 * i + lane), weights[i]);
    if (lane < 4) reinterpret_cast<float2*>(s.rescales)[4 * warp + lane] = {factors[0], factors[1]};
    return moves;
  }

  DEVICE void publish(const Params& p, Shared& s, Task task) const {
    const u32 thread = fresh_thread(), h = thread / 4 % 2, query = thread / 32 * 8 + thread % 4 * 2 + h;
    const float totals[2] = {lanes_sum<4, 16>(total[0]), lanes_sum<4, 16>(total[1])};
    const float own_base = h ? base[1] : base[0], own_total = h ? totals[1] : totals[0];
    if (thread % 32 >= 8 || query >= QUERIES) return;
    record_softmax(p, s, task, query, own_base, own_total);
  }
};
