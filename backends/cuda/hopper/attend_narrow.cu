// Sparse attention for few heads, where gathering the rows is the whole cost.
//
// Keys are the 16 rows of each product and 8 heads its columns, so no head is padding. A team of TEAM_WARPS warps, one
// for each 8 heads, streams tiles of 16 picks through its own ring of STAGES and keeps its own softmax; teams never
// wait for each other. fp8 rows are widened to fp16 in registers, exactly, and their scales go on the logits and the
// weights. A cluster takes one token and one team's worth of heads; its teams' sums merge through shared memory.
#include "attend.cuh"

constexpr int WARPS = TEAMS * TEAM_WARPS, THREADS = 32 * WARPS, BLOCK_HEADS = 8 * TEAM_WARPS, TILE = 16;
constexpr int PITCH = ROW_BYTES % 32 ? ROW_BYTES : ROW_BYTES + 16;  // an odd count of chunks avoids bank conflicts
constexpr int SUM_PITCH = DIM + 4, MAX_CLUSTER = 16;

struct Softmax {
  float base, total;
};

struct Shared {
  union {
    u8 rings[TEAMS][STAGES][TILE * PITCH];
    float sums[TEAMS][BLOCK_HEADS][SUM_PITCH];
  };
  Softmax of_team[TEAMS][BLOCK_HEADS], of_block[BLOCK_HEADS];
  Barrier landed[TEAMS][STAGES];
};

// One warp's 8 heads. As in mma's fragments, lane l holds the queries of head l / 4, and the logits and sums of heads
// 2 * (l % 4) and the next.
struct Heads {
  u32 nope[DIM / 16][2], rope[ROPE / 16 + 1][2];
  float nope_scale[2], rope_scale;
  float sums[DIM / 16][4] = {}, base[2] = {NO_BASE, NO_BASE}, total[2] = {};

  DEVICE void load(const Params& p, int token, int first_head) {
    const int lane = threadIdx.x % 32, head = min(first_head + lane / 4, int(p.heads) - 1);
    const u32* from = reinterpret_cast<const u32*>(p.q_nope + token * p.nope_token_stride + head * p.nope_head_stride);
    UNROLL for (int k = 0; k < DIM / 16; ++k) {
      if constexpr (FP8) {  // ldmatrix gives a lane four neighbouring fp8 values, so it takes the same four of q
        const uint2 four = reinterpret_cast<const uint2*>(from)[4 * k + lane % 4];
        nope[k][0] = four.x, nope[k][1] = four.y;
      } else {
        nope[k][0] = from[8 * k + lane % 4], nope[k][1] = from[8 * k + 4 + lane % 4];
      }
    }
    from = reinterpret_cast<const u32*>(p.q_rope + token * p.rope_token_stride + head * p.rope_head_stride);
    UNROLL for (int k = 0; k < ROPE / 16; ++k) rope[k][0] = from[8 * k + lane % 4], rope[k][1] = from[8 * k + 4 + lane % 4];
    rope_scale = p.scale * LOG2_E;
  }

  DEVICE void convert_to_f16() {
    QueryScale scale;
    UNROLL for (int k = 0; k < DIM / 16; ++k) scale.include(nope[k][0]), scale.include(nope[k][1]);
    scale.settle<4>();
    UNROLL for (int k = 0; k < DIM / 16; ++k) nope[k][0] = scale.to_f16(nope[k][0]), nope[k][1] = scale.to_f16(nope[k][1]);
    UNROLL for (int h = 0; h < 2; ++h) {
      nope_scale[h] = rope_scale * __shfl_sync(ALL_LANES, scale.down, threadIdx.x % 4 * 8 + 4 * h);
    }
  }

  // `stored` has a bit for each row of the tile that counts.
  DEVICE void attend(const u8* tile, u32 stored) {
    const int lane = threadIdx.x % 32;
    const u32 row = shared_address(tile) + lane % 16 * PITCH + lane / 16 * 16;
    float dots[4][4] = {}, rope_dots[4] = {};
    multiply_keys(row, dots, rope_dots);

    // Index i is key lane / 4 + 8 * (i / 2) and head i % 2.
    float logits[4], levels[4], scales[2][4];
    UNROLL for (int key = 0; key < 2; ++key) {
      float scale_level = 0;
      if constexpr (FP8) {
        const float4 s = *reinterpret_cast<const float4*>(tile + (lane / 4 + 8 * key) * PITCH + SCALES_AT);
        scales[key][0] = s.x, scales[key][1] = s.y, scales[key][2] = s.z, scales[key][3] = s.w;
        scale_level = __log2f(fmaxf(fmaxf(fmaxf(s.x, s.y), fmaxf(s.z, s.w)), LEAST_SCALE));
      }
      UNROLL for (int i = 2 * key; i < 2 * key + 2; ++i) {
        float dot = 0;
        UNROLL for (int part = 0; part < 4; ++part) dot += FP8 ? dots[part][i] * scales[key][part] : dots[part][i];
        const float logit = fmaf(dot, FP8 ? nope_scale[i % 2] : rope_scale, rope_dots[i] * rope_scale);
        logits[i] = stored >> (lane / 4 + 8 * key) & 1 ? logit : NEG_INF;
        levels[i] = logits[i] + scale_level;
      }
    }
    rebase(fmaxf(levels[0], levels[2]), fmaxf(levels[1], levels[3]));
    float weights[4];
    UNROLL for (int i = 0; i < 4; ++i) total[i % 2] += weights[i] = exp2_fast(logits[i] - base[i % 2]);
    add_values(row, weights, scales);
  }

  // The dots of each 128 latent values, which share a scale, are kept apart.
  DEVICE void multiply_keys(u32 row, float (&dots)[4][4], float (&rope_dots)[4]) const {
    u32 m[4], a[4];
    UNROLL for (int step = 0; step < (FP8 ? 4 : 8); ++step) {
      UNROLL for (int part = 0; part < 4; ++part) {
        const int span = part * (FP8 ? 4 : 8) + step;
        load_matrices(m, row + 32 * span);
        if constexpr (FP8) {
          UNROLL for (int half = 0; half < 2; ++half) {
            widen_e4m3(m[2 * half], a[0], a[2]), widen_e4m3(m[2 * half + 1], a[1], a[3]);
            mma_f16(dots[part], a[0], a[1], a[2], a[3], nope[2 * span + half][0], nope[2 * span + half][1]);
          }
        } else {
          mma_bf16(dots[part], m[0], m[1], m[2], m[3], nope[span][0], nope[span][1]);
        }
      }
      if (step < ROPE / 16) {
        load_matrices(m, row + ROPE_AT + 32 * step);
        mma_bf16(rope_dots, m[0], m[1], m[2], m[3], rope[step][0], rope[step][1]);
      }
    }
  }

  DEVICE void rebase(float level0, float level1) {
    if (!__any_sync(ALL_LANES, level0 - base[0] > HEADROOM || level1 - base[1] > HEADROOM)) return;
    UNROLL for (int h = 0; h < 2; ++h) {
      const float moved = fmaxf(base[h], lanes_max<4, 16>(h ? level1 : level0) - LEVEL), factor = exp2_fast(base[h] - moved);
      base[h] = moved, total[h] *= factor;
      UNROLL for (int k = 0; k < DIM / 16; ++k) sums[k][h] *= factor, sums[k][2 + h] *= factor;
    }
  }

  DEVICE void add_values(u32 row, const float (&w)[4], const float (&scales)[2][4]) {
    u32 m[4], a[4];
    if constexpr (FP8) {
      u32 b[4][2];
      UNROLL for (int part = 0; part < 4; ++part) {
        UNROLL for (int key = 0; key < 2; ++key) {
          b[part][key] = transpose_matrix(pack_f16(w[2 * key] * scales[key][part], w[2 * key + 1] * scales[key][part]));
        }
      }
      UNROLL for (int span = 0; span < DIM / 32; ++span) {
        load_matrices_transposed(m, row + 32 * span);
        UNROLL for (int half = 0; half < 2; ++half) {
          // The transpose moves byte pairs. Regrouped, the product's rows r and r + 8 are values 2r and 2r + 1.
          widen_e4m3(__byte_perm(m[2 * half], 0, 0x3120), a[0], a[1]);
          widen_e4m3(__byte_perm(m[2 * half + 1], 0, 0x3120), a[2], a[3]);
          mma_f16(sums[2 * span + half], a[0], a[1], a[2], a[3], b[span / 4][0], b[span / 4][1]);
        }
      }
    } else {
      const u32 b0 = transpose_matrix(pack_bf16(w[0], w[1])), b1 = transpose_matrix(pack_bf16(w[2], w[3]));
      UNROLL for (int span = 0; span < DIM / 16; ++span) {
        load_matrices_transposed(m, row + 32 * span);
        mma_bf16(sums[span], m[0], m[2], m[1], m[3], b0, b1);
      }
    }
  }

  DEVICE void save(float (*to)[SUM_PITCH], Softmax* softmax) const {
    const int lane = threadIdx.x % 32;
    UNROLL for (int h = 0; h < 2; ++h) {
      const int head = lane % 4 * 2 + h;
      const float all = lanes_sum<4, 16>(total[h]);
      if (lane < 4) softmax[head] = {base[h], all};
      UNROLL for (int k = 0; k < DIM / 16; ++k) {
        if constexpr (FP8) {
          *reinterpret_cast<float2*>(&to[head][16 * k + lane / 4 * 2]) = {sums[k][h], sums[k][2 + h]};
        } else {
          to[head][16 * k + lane / 4] = sums[k][h], to[head][16 * k + 8 + lane / 4] = sums[k][2 + h];
        }
      }
    }
  }
};

// Starts the copies of a tile, whose row lane % 16 is `row`, and returns a bit for each row that counts.
DEVICE u32 fetch(u8* tile, Barrier& landed, const u8* row, int member) {
  const int lane = threadIdx.x % 32;
  const u32 stored = __ballot_sync(ALL_LANES, row != ZERO_ROW) & 0xffff;
  if constexpr (BULK) {
    constexpr int OWN = TILE / TEAM_WARPS;
    if (lane == 0) landed.arrive_expecting(stored ? OWN * ROW_BYTES : 0);
    if (stored && lane / OWN == member) copy_bulk(shared_address(tile) + lane * PITCH, row, ROW_BYTES, landed);
  } else {
    if (stored) {
      UNROLL for (int i = 0; i < 4 / TEAM_WARPS; ++i) {
        const int at = 4 * (i * TEAM_WARPS + member) + lane / 8;
        const u8* from = reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(row), at)) + lane % 8 * 16;
        UNROLL for (int byte = 0; byte < ROW_BYTES; byte += 128) {
          if (byte + 128 <= ROW_BYTES || lane % 8 == 0) copy16(shared_address(tile) + at * PITCH + lane % 8 * 16 + byte, from + byte);
        }
      }
    }
    landed.arrive_after_copies();
  }
  return stored;
}

// Combines softmaxes that each covered some of the picks, and gives the factor for each one's sums.
template <int N> DEVICE Softmax combine(const Softmax (&parts)[N], float (&factors)[N]) {
  Softmax all = {NO_BASE, 0};
  UNROLL for (int i = 0; i < N; ++i) all.base = fmaxf(all.base, parts[i].base);
  UNROLL for (int i = 0; i < N; ++i) all.total += parts[i].total * (factors[i] = exp2_fast(parts[i].base - all.base));
  return all;
}

DEVICE void add_scaled(float4& sum, float4 part, float factor) {
  sum = {fmaf(part.x, factor, sum.x), fmaf(part.y, factor, sum.y), fmaf(part.z, factor, sum.z), fmaf(part.w, factor, sum.w)};
}

DEVICE void write_output(const Params& p, int token, int head, int dim, float4 sum, float factor) {
  u16* to = p.out + token * p.out_token_stride + head * p.out_head_stride + dim;
  *reinterpret_cast<uint2*>(to) = {pack_bf16(sum.x * factor, sum.y * factor), pack_bf16(sum.z * factor, sum.w * factor)};
}

// A warp takes a head at a time. A lone block writes the output; in a cluster the result replaces the first team's.
DEVICE void merge_teams(const Params& p, Shared& s, int token, int first_head, int heads, bool alone) {
  const int lane = threadIdx.x % 32;
  for (int h = threadIdx.x / 32; h < heads; h += WARPS) {
    Softmax parts[TEAMS];
    float factors[TEAMS];
    UNROLL for (int team = 0; team < TEAMS; ++team) parts[team] = s.of_team[team][h];
    const Softmax all = combine(parts, factors);
    const float factor = alone ? normaliser(p, first_head + h, all.base, all.total) : 0;
    UNROLL for (int dim = 0; dim < DIM; dim += 128) {
      float4 sum = {};
      UNROLL for (int team = 0; team < TEAMS; ++team) {
        add_scaled(sum, reinterpret_cast<float4*>(s.sums[team][h] + dim)[lane], factors[team]);
      }
      if (alone) write_output(p, token, first_head + h, dim + 4 * lane, sum, factor);
      else reinterpret_cast<float4*>(s.sums[0][h] + dim)[lane] = sum;
    }
    if (lane == 0 && alone) write_lse(p, token, first_head + h, all.base, all.total);
    if (lane == 0) s.of_block[h] = all;
  }
}

// Each block of the cluster finishes an equal share of the output.
template <int BLOCKS> DEVICE void merge_blocks(const Params& p, Shared& s, int token, int first_head, int heads) {
  constexpr int ITEMS = BLOCK_HEADS * DIM / 4 / BLOCKS;
  UNROLL for (int i = 0; i < ITEMS; i += THREADS) {
    const int item = cluster_rank() * ITEMS + i + threadIdx.x, h = item / (DIM / 4), dim = item % (DIM / 4) * 4;
    if (i + threadIdx.x >= ITEMS || h >= heads) continue;
    Softmax parts[BLOCKS];
    float4 sums[BLOCKS], sum = {};
    float factors[BLOCKS];
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      const Shared* theirs = in_block(&s, block);
      parts[block] = theirs->of_block[h], sums[block] = *reinterpret_cast<const float4*>(&theirs->sums[0][h][dim]);
    }
    const Softmax all = combine(parts, factors);
    UNROLL for (int block = 0; block < BLOCKS; ++block) add_scaled(sum, sums[block], factors[block]);
    write_output(p, token, first_head + h, dim, sum, normaliser(p, first_head + h, all.base, all.total));
    if (dim == 0) write_lse(p, token, first_head + h, all.base, all.total);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend_narrow(const __grid_constant__ Params p) {
  __shared__ __align__(128) Shared s;
  const int warp = warp_uniform(threadIdx.x / 32), team = warp / TEAM_WARPS, member = warp % TEAM_WARPS;
  const int head_blocks = (int(p.heads) + BLOCK_HEADS - 1) / BLOCK_HEADS, blocks = cluster_size();
  const int token = cluster_index() / head_blocks, first_head = cluster_index() % head_blocks * BLOCK_HEADS;
  if (threadIdx.x < TEAMS * STAGES) s.landed[threadIdx.x / STAGES][threadIdx.x % STAGES].init(TEAM_WARPS * (BULK ? 1 : 32));
  fence_async_proxy();
  __syncthreads();
  await_predecessor();
  admit_successor();

  // Teams take tiles in turn, which also shares out a short list of picks evenly.
  const Picks picks(p, token);
  const int stride = blocks * TEAMS * TILE, first = (cluster_rank() * TEAMS + team) * TILE, own = first + threadIdx.x % TILE;
  int positions[STAGES + 2];
  Picks::Found found[STAGES + 1];
  UNROLL for (int i = 0; i < STAGES + 2; ++i) positions[i] = picks.read(own + i * stride);
  UNROLL for (int i = 0; i < STAGES + 1; ++i) found[i] = picks.look_up(positions[i]);
  Heads heads;
  heads.load(p, token, first_head + 8 * member);
  u64 stored = 0;  // 16 bits for each stage, the next one lowest
  UNROLL for (int i = 0; i < STAGES; ++i) {
    stored |= u64(fetch(s.rings[team][i], s.landed[team][i], picks.row(found[i]), member)) << 16 * i;
  }
  if constexpr (FP8) heads.convert_to_f16();

  Picks::Found next = found[STAGES];
  int position = positions[STAGES + 1];
  for (int step = 0; first + step * stride < picks.width; ++step) {
    const int stage = u32(step) % STAGES;
    s.landed[team][stage].wait(u32(step) / STAGES);
    if (stored & 0xffff) heads.attend(s.rings[team][stage], stored & 0xffff);
    if constexpr (TEAM_WARPS > 1) named_sync(1 + team, 32 * TEAM_WARPS); else __syncwarp();
    const u64 fetched = fetch(s.rings[team][stage], s.landed[team][stage], picks.row(next), member);
    stored = stored >> 16 | fetched << 16 * (STAGES - 1);
    next = picks.look_up(position);
    position = picks.read(own + (step + STAGES + 2) * stride);
  }

  __syncthreads();  // the sums replace the rings
  heads.save(s.sums[team] + 8 * member, s.of_team[team] + 8 * member);
  __syncthreads();
  const int own_heads = min(BLOCK_HEADS, int(p.heads) - first_head);
  merge_teams(p, s, token, first_head, own_heads, blocks == 1);
  if (blocks == 1) return;
  cluster_sync();
  if (blocks == 2) merge_blocks<2>(p, s, token, first_head, own_heads);
  if (blocks == 4) merge_blocks<4>(p, s, token, first_head, own_heads);
  if (blocks == 8) merge_blocks<8>(p, s, token, first_head, own_heads);
  if (blocks == MAX_CLUSTER) merge_blocks<MAX_CLUSTER>(p, s, token, first_head, own_heads);
  cluster_sync();  // a block's memory must outlive the others' reads
}
