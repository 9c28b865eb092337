// The producer of attend_many_heads.cu, which fills the stages with 16-bit rows.
//
// A warp takes 16 rows, and lane l finds row l % 16. Eight lanes then share a row, and a thread has a chunk of each
// panel for four rows: row_index(0) to row_index(3).
#pragma once
#include "many_heads_queries.cuh"

// A group's list, read as a token's Picks are.
struct Listed {
  using Found = int;
  const Params& p;
  Union list;
  int length;

  DEVICE int read(int index) const { return index < length ? list.slots[index] : -1; }
  DEVICE int look_up(int slot) const { return slot; }
  DEVICE const u8* row(int slot) const { return slot < 0 ? ZERO_ROW : row_of_slot(p, slot); }
  DEVICE u32 mask_word(int tile) const {
    return tile * TILE < length ? list.masks[tile * MASK_WORDS + threadIdx.x % MASK_WORDS] : 0;
  }
};

DEVICE int row_index(int i) { return warp_first_row() + 4 * i + threadIdx.x % 32 / 8; }
DEVICE int own_row_index() { return warp_first_row() + threadIdx.x % 16; }

// The value of the lane that found row_index(i).
template <class T> DEVICE T of_row(int i, T own) { return __shfl_sync(ALL_LANES, own, row_index(i) % 16); }
DEVICE const u8* chunk_of_row(int i, const u8* own) {
  return reinterpret_cast<const u8*>(of_row(i, reinterpret_cast<u64>(own))) + threadIdx.x % 8 * 16;
}

DEVICE void copy_tile(Shared& s, int tile, const u8* own) {
  const int stage = tile % 2, chunk = threadIdx.x % 8;
  const u8* from[4];
  UNROLL for (int i = 0; i < 4; ++i) from[i] = chunk_of_row(i, own);
  UNROLL for (int half = LEFT; half <= RIGHT; ++half) {
    s.empty[stage][half].wait(tile / 2 - 1);
    UNROLL for (int i = 0; i < 4; ++i) {
      UNROLL for (int panel = 4 * half; panel < (half == LEFT ? 4 : PANELS); ++panel) {
        cp_async16(shared_address(s.stages[stage][panel]) + swizzled(row_index(i), chunk), from[i] + panel * 128);
      }
    }
    s.full[stage][half].arrive_after_cp_async();
    if (half == RIGHT) break;
    if (threadIdx.x % 32 < 16) s.facts[tile % 4].log_factor[own_row_index()] = own == ZERO_ROW ? NEG_INF : 0;
    s.full[stage][half].arrive();
  }
}

// A tile of fp8 rows on its way through registers. Each half is loaded again as soon as it has been widened, so the
// next tile's loads are in flight while the other half is.
struct Widener {
  uint4 codes[4][4], rope[4];
  float4 scales;  // these three are of the lane's own row
  u32 powers[2];
  bool stored;

  DEVICE void load(const u8* own, int half) {
    if (half == LEFT) {
      stored = own != ZERO_ROW;
      scales = RAW ? float4{1, 1, 1, 1} : __ldca(reinterpret_cast<const float4*>(own + SCALES_AT));
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint4* from = reinterpret_cast<const uint4*>(chunk_of_row(i, own));
      UNROLL for (int part = 2 * half; part < 2 * half + 2; ++part) codes[i][part] = __ldca(from + 8 * part);
      if (half == RIGHT && ROPE && !RAW) rope[i] = __ldca(from + ROPE_AT / 16);
      if (half == RIGHT && ROPE && RAW) {
        const uint2 eight = __ldca(reinterpret_cast<const uint2*>(from + ROPE_AT / 16) - threadIdx.x % 8);
        rope[i] = {eight.x, eight.y};
      }
    }
  }

  DEVICE void publish_scales(TileFacts& facts) {
    const float largest = fmaxf(fmaxf(scales.x, scales.y), fmaxf(scales.z, scales.w));
    const float factor = fmaxf(largest, LEAST_SCALE) * 0x1p-7f, inverse = reciprocal(factor);
    auto bits_of = [&](float scale) { return __float_as_uint(scale * inverse); };
    auto power_of = [](u32 ratio) { return __uint_as_float(ratio & ~MANTISSA); };
    const uint4 ratios = {bits_of(scales.x), bits_of(scales.y), bits_of(scales.z), bits_of(scales.w)};
    powers[LEFT] = pack_f16(power_of(ratios.x), power_of(ratios.y));
    powers[RIGHT] = pack_f16(power_of(ratios.z), power_of(ratios.w));
    if (threadIdx.x % 32 >= 16) return;
    const int row = own_row_index();
    const u32 four[4] = {ratios.x, ratios.y, ratios.z, ratios.w};
    UNROLL for (int part = 0; part < 4; ++part) facts.ratios[part][row] = four[part];
    facts.any_fraction[row] = (ratios.x | ratios.y | ratios.z | ratios.w) & MANTISSA;
    facts.log_factor[row] = stored ? log2_fast(factor) : NEG_INF;
    facts.factor[row] = factor;
    facts.inverse[row] = inverse;
  }

  DEVICE void widen(Shared& s, int tile, int half) {
    const int stage = tile % 2, chunk = threadIdx.x % 8;
    s.empty[stage][half].wait(tile / 2 - 1);
    if (half == LEFT) publish_scales(s.facts[tile % 4]);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = row_index(i);
      const u32 both = of_row(i, powers[half]);
      UNROLL for (int part = 2 * half; part < 2 * half + 2; ++part) {
        const u32 power = __byte_perm(both, 0, part % 2 ? 0x3232 : 0x1010);  // this part's fp16, twice
        chunk_at(s.stages[stage][2 * part], row, chunk) = widen_eight(codes[i][part].x, codes[i][part].y, power);
        chunk_at(s.stages[stage][2 * part + 1], row, chunk) = widen_eight(codes[i][part].z, codes[i][part].w, power);
      }
      if (half == RIGHT && ROPE)
        chunk_at(s.stages[stage][ROTARY], row, chunk) = RAW ? widen_rope(rope[i].x, rope[i].y) : rope[i];
    }
    s.full[stage][half].arrive();
  }

  DEVICE static uint4 widen_rope(u32 low, u32 high) {
    return HALF ? widen_eight(low, high, pack_f16(1, 1)) : e4m3_to_bf16(low, high, 1);
  }

  DEVICE static uint4 widen_eight(u32 low, u32 high, u32 power) {
    uint4 v;
    widen_e4m3(low, v.x, v.y);
    widen_e4m3(high, v.z, v.w);
    return multiply_eight(v, power);
  }
};

// Registers hold one tile, which is too few loads in flight for memory's latency. A row's two lanes take lines in turn.
DEVICE void prefetch_row(const u8* own) {
  const int line = int(threadIdx.x & 16) * 8;  // 0 or 128 bytes
  UNROLL for (int at = 0; at < ROW_BYTES; at += 256) prefetch(own + min(ROW_BYTES - 1, at + line));
}

// Tiles are numbered on from one task to the next.
template <class Rows, class Then>
DEVICE void produce_task(Shared& s, const Rows& picks, int first_tile, int stop, Then after_first_tile) {
  const int own = own_row_index();
  const int first = picks.read(own), second = picks.read(own + TILE);
  int position = picks.read(own + 2 * TILE), index = own + 3 * TILE;
  typename Rows::Found found = picks.look_up(first), next = picks.look_up(second);
  auto next_row = [&] {
    const u8* row = picks.row(found);
    found = next;
    next = picks.look_up(position);
    position = picks.read(index);
    index += TILE;
    if (FP8) prefetch_row(picks.row(found));
    return row;
  };
  u32 mask_word = 0;
  if constexpr (TOKENS > 1) mask_word = picks.mask_word(0);
  // The left consumer has finished with these facts, since the last tile has been handed over.
  auto publish_masks = [&](int tile) {
    if constexpr (TOKENS > 1) {
      if (threadIdx.x % 128 < MASK_WORDS) s.facts[tile % 4].masks[threadIdx.x % MASK_WORDS] = mask_word;
      mask_word = picks.mask_word(tile - first_tile + 1);
    }
  };
  if constexpr (FP8) {
    Widener widener;
    const u8* row = next_row();
    widener.load(row, LEFT);
    widener.load(row, RIGHT);
    for (int tile = first_tile; tile < stop; ++tile) {
      publish_masks(tile);
      widener.widen(s, tile, LEFT);
      row = next_row();
      widener.load(row, LEFT);
      widener.widen(s, tile, RIGHT);
      widener.load(row, RIGHT);
    }
  } else {
    for (int tile = first_tile; tile < stop; ++tile) {
      publish_masks(tile);
      copy_tile(s, tile, next_row());
      if (tile == first_tile) after_first_tile();
    }
  }
}

DEVICE void produce(const Params& p, Shared& s, Turns turns) {
  for (int tile = 0, earlier = 0; turns.left; turns = turns.rest()) {
    const int token = turns.task(p).token;
    const Share share(s, turns);
    const int stop = tile + share.tiles();
    // A task's first stage is free before the queries' panels are.
    auto after_first_tile = [&] {
      if (tile > 0) copy_queries(p, s, turns.task(p), ++earlier);
    };
    if constexpr (TOKENS > 1) {
      const int group = token / TOKENS;
      produce_task(s, Listed{p, {p, group, Task::count(p)}, groups(p)[group].length}, tile, stop, after_first_tile);
    } else {
      Picks picks(p, token);
      // The same address, in uniform registers. Without those two to spare, fp8 rows take up to 3% longer.
      const int table_index = __reduce_max_sync(ALL_LANES, token < p.limit ? p.tokens.rows[token] : 0);
      picks.table = p.tokens.table + table_index * p.tokens.table_stride;
      if (CLUSTERED) picks.narrow(share.first * TILE, share.stop * TILE);
      produce_task(s, picks, tile, stop, after_first_tile);
    }
    tile = stop;
  }
  cp_async_wait_all();
}
