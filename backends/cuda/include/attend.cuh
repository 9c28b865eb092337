// What the attention kernels share: the cache's rows, and the way from a pick to its row. Generated constants:
//   FP8   whether latent values are fp8, not bf16    RAW   whether the rotary ones are too, and there are no scales
//   ROPE  rotary values in a row, 64 or 0            PAGE  slots in a cache page
//   HALF  whether queries, outputs and plain rows are fp16, not bf16
//   WIDENED  whether `latent` is widen.cu's copy, where a token's positions start at its entry of `starts`
//   WINDOW   the latest positions in a second cache, which come before the picks, or 0
//   WINDOW_PAGE, WINDOW_TABLE_PAGE  that cache's PAGE and TABLE_PAGE
#pragma once
#include "tokens.cuh"

constexpr int DIM = 512;
constexpr bool SCALED = FP8 && !RAW;
constexpr bool F16_VALUES = FP8 || HALF;  // the type in which latent values and their weights are multiplied
// Scaled rows' rotary values are bf16. An fp16 query meets them as the exact sum of two bf16.
constexpr bool SPLIT_ROPE = SCALED && HALF && ROPE;
constexpr int SCALES_AT = DIM, ROPE_AT = SCALED ? DIM + 16 : RAW ? DIM : 2 * DIM;
constexpr int ROPE_BYTES = RAW ? 1 : 2, ROW_BYTES = ROPE_AT + ROPE_BYTES * ROPE;
// Rows lie an odd count of chunks apart, which avoids bank conflicts, unless that would misalign whole sectors.
constexpr int PITCH = SCALED ? ROW_BYTES : ROW_BYTES + 32;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

// Softmax weights are exp2(logit - base). The base moves only when a weight would pass 2^HEADROOM, and then so that
// the largest is 2^LEVEL. That makes rescaling rare, and keeps the weights well inside fp16's range.
constexpr float LEVEL = 6, HEADROOM = 14, NO_BASE = -1e30f;
// An fp8 row's weight includes its scale. This floor keeps the sum of the bare weights finite.
constexpr float LEAST_SCALE = 0x1p-90f;

// Stands in for a pick that is ignored, since a weight of 0 would not cancel a NaN.
__device__ __align__(128) const u8 ZERO_ROW[ROW_BYTES] = {};

DEVICE const u8* row_of_slot(const Params& p, u32 slot) {
  if (WIDENED) return reinterpret_cast<const u8*>(p.latent) + u64(slot) * ROW_BYTES;
  return reinterpret_cast<const u8*>(p.latent + slot / PAGE * p.page_stride + slot % PAGE * p.row_stride);
}

constexpr int WINDOW_PICKS = (WINDOW + 63) / 64 * 64;  // whole tiles

// Stands among the picks for a window's `index`-th row: -1 if it is ignored, or else -2 less twice its slot and
// its position's parity, which is what `place_of` asks.
DEVICE int window_pick(const Params& p, int token, int index) {
  const Tokens& own = p.window_tokens;
  const int visible = u32(own.slots[token]) < u32(p.window_slots) ? own.visible[token] : 0;
  const int position = max(visible - WINDOW, 0) + index;
  if (position >= visible) return -1;
  const Entry entry = table_row(own, token)[u32(position) / WINDOW_TABLE_PAGE];
  const bool inside = entry >= 0 && entry < int(p.window_slots) / WINDOW_TABLE_PAGE;
  if (!inside) raise_slot_fault(own, own.rows[token]);
  return inside ? -2 - 2 * (int(entry) * WINDOW_TABLE_PAGE + position % WINDOW_TABLE_PAGE) - (position & 1) : -1;
}

// A token that finishes no group stores no compressed row, so nothing else would find its slot outside that cache.
DEVICE void check_step_slot(const Params& p, int token) {
  if (WINDOW && threadIdx.x == 0 && token < p.limit && p.step_tokens.slots[token] >= p.step_slots)
    raise_slot_fault(p.step_tokens, p.step_tokens.rows[token]);
}

// A pick becomes an address in three calls, so that a loop can run each load a tile ahead of its use.
struct Picks {
  struct Found {
    int position;  // -1 if the pick is ignored, and less in a window
    Entry entry;
  };

  const Params& p;
  const int* picks;
  const Entry* table = nullptr;
  Mask mask;
  int token, width = 0, start = 0;

  DEVICE Picks(const Params& p, int token) : p(p), picks(p.picks + token * p.picks_stride - WINDOW_PICKS), token(token) {
    if (token >= p.limit) return;
    mask = Mask(p.tokens, token, p.cache_slots);
    table = table_row(p.tokens, token);
    width = WINDOW_PICKS + p.width;
    if (WIDENED) start = p.starts[token];
  }

  DEVICE int read(int index) const {
    if (index >= width) return -1;
    if (!WINDOW) return picks[index];
    return index < WINDOW_PICKS ? window_pick(p, token, index) : max(picks[index], -1);
  }

  DEVICE Found look_up(int position) const {
    if (!mask.sees(position)) return {WINDOW ? min(position, -1) : -1, 0};
    return {position, table[u32(position) / TABLE_PAGE]};
  }

  DEVICE const u8* row(Found found) const {
    if (WINDOW && found.position < -1) {
      const u32 slot = u32(-2 - found.position) / 2;
      const i64 at = slot / WINDOW_PAGE * p.window_page_stride + slot % WINDOW_PAGE * p.window_row_stride;
      return reinterpret_cast<const u8*>(p.window_latent + at);
    }
    if (found.position < 0 || !in_cache(p.tokens, table, found.entry, p.cache_slots)) return ZERO_ROW;
    if (WIDENED) return row_of_slot(p, start + found.position);
    return row_of_slot(p, u32(found.entry) * TABLE_PAGE + u32(found.position) % TABLE_PAGE);
  }
};

// The place in its tile for this lane's row. A copy that moves a row by half a 32-byte sector takes several times as
// many requests to L2, and scaled rows start in mid-sector by turns, in the cache as in a tile. So odd positions take
// the odd places, as far as those last. The slot itself is not asked, which keeps the bits free of where the pages lie.
DEVICE int place_of(int position) {
  constexpr int TILE = 16;
  const u32 lane = threadIdx.x % 32, odd = position & 1, odds = __ballot_sync(ALL_LANES, odd);
  const u32 alike_below = (odd ? odds : ~odds) & ((1u << lane) - 1);  // lower lanes of the same parity
  const u32 tile_start = lane & TILE;                                 // each half of the warp has a tile
  const int before = __popc(alike_below >> tile_start);
  // After the eighth, rows take the other parity's places, from the end.
  return tile_start + (before < TILE / 2 ? 2 * before + odd : 2 * (TILE - 1 - before) + !odd);
}

// fp8 rows are widened to fp16, so bf16 queries must be too. A power of two for each head makes that exact: it puts
// the head's largest magnitude just under 2^15.
struct QueryScale {
  u32 largest = 0;  // two bf16 magnitudes
  float up, down;

  DEVICE void include(u32 pair) { asm("max.u16x2 %0, %0, %1;" : "+r"(largest) : "r"(pair & 0x7fff7fffu)); }
  // Agrees among the LANES adjacent lanes that hold one head.
  template <int LANES> DEVICE void settle() {
    const int exponent =
        max(__float_as_int(lanes_max<1, LANES / 2>(fmaxf(bf16_low(largest), bf16_high(largest)))) >> 23, 16);
    up = __int_as_float((2 * 127 + 14 - exponent) << 23);  // 127 is the exponent's bias
    down = __int_as_float((exponent - 14) << 23);
  }
  DEVICE u32 to_f16(u32 pair) const { return pack_f16(bf16_low(pair) * up, bf16_high(pair) * up); }
};

// The two bf16 pairs that add up to an fp16 pair.
DEVICE u32 leading_bf16(u32 pair) { return pack_bf16(f16_low(pair), f16_high(pair)); }
DEVICE u32 trailing_bf16(u32 pair) {
  const u32 leading = leading_bf16(pair);
  return pack_bf16(f16_low(pair) - bf16_low(leading), f16_high(pair) - bf16_high(leading));
}

DEVICE u32 pack_weights(float low, float high) { return F16_VALUES ? pack_f16(low, high) : pack_bf16(low, high); }

// Quantising rounds fp16's largest values up to 2^16. An output within 1% of them must not become infinite.
DEVICE u32 pack_output(float low, float high) {
  auto narrowed = [](float x) { return fabsf(x) < 66000 ? fminf(fmaxf(x, -65504), 65504) : x; };
  return HALF ? pack_f16(narrowed(low), narrowed(high)) : pack_bf16(low, high);
}

// What turns a head's weighted sum into its output, given the base and the total of its weights.
DEVICE float normaliser(const Params& p, int head, float base, float total) {
  if (total == 0) return 0;
  return 1 / (p.sink ? total + exp2f(p.sink[head] * LOG2_E - base) : total);
}

DEVICE void write_lse(const Params& p, int token, int head, float base, float total) {
  if (p.lse) p.lse[token * p.heads + head] = (base + log2f(total)) * LN_2;
}
