// Stores a step's rows, rotated and quantised on the way.
//
// A block takes 8 tokens. Four warps write their latent rows, 16 lanes to a token, and the fifth their index keys.
// `nope` or `keys` is null where that kind of row is not stored. There are no barriers.
// Generated constants, beside those of tokens.cuh and quantise.cuh:
//   FP8   whether latent values are fp8, not bf16    RAW       whether the rotary ones are too, and there are no scales
//   ROPE  rotary values in a row, 64 or 0            HADAMARD  whether index keys are rotated
//   PAGE  slots in a cache page                   PLAIN_KEYS  whether they are stored as they come
#include "quantise.cuh"
#include "tokens.cuh"

constexpr int TOKENS = 8, DIM = 512, LATENT_LANES = DIM / LANE_VALUES, THREADS = TOKENS * (LATENT_LANES + PART_LANES);

DEVICE void store_latent(const Params& p, int token, u32 slot, bool live) {
  const int lane = threadIdx.x % LATENT_LANES;
  Quarter values;
  uint4 rope = {};
  if (live) values.load(p.nope + token * p.nope_stride + lane / PART_LANES * 128);
  if (live && lane < ROPE / 8) rope = reinterpret_cast<const uint4*>(p.rope + token * p.rope_stride)[lane];
  auto* row = p.latent + slot / PAGE * p.page_stride + slot % PAGE * p.row_stride;
  uint4* chunks = reinterpret_cast<uint4*>(row);
  if constexpr (RAW) {
    uint4 codes[2];
    values.encode(codes);
    UNROLL for (int i = 0; i < 2 && live; ++i) chunks[2 * lane + i] = codes[i];
    const uint2 rotary = {encode_pairs(rope.x, rope.y), encode_pairs(rope.z, rope.w)};
    if (live && lane < ROPE / 8) reinterpret_cast<uint2*>(row + DIM)[lane] = rotary;
  } else if constexpr (FP8) {
    uint4 codes[2];
    const float scale = values.quantise<false>(codes);
    auto as_bf16 = [](u32 pair) { return pack_bf16(f16_low(pair), f16_high(pair)); };
    if (HALF) rope = {as_bf16(rope.x), as_bf16(rope.y), as_bf16(rope.z), as_bf16(rope.w)};
    UNROLL for (int i = 0; i < 2 && live; ++i) chunks[2 * lane + i] = codes[i];
    if (live && lane % PART_LANES == 0) reinterpret_cast<float*>(row + DIM)[lane / PART_LANES] = scale;
  } else {
    UNROLL for (int i = 0; i < 4 && live; ++i) chunks[4 * lane + i] = values.chunk(i);
  }
  if (!RAW && live && lane < ROPE / 8) chunks[(FP8 ? DIM + 16 : 2 * DIM) / 16 + lane] = rope;
}

DEVICE void store_key(const Params& p, int token, u32 slot, bool live) {
  const int lane = threadIdx.x % PART_LANES;
  Quarter values;
  if (live) values.load(p.keys + token * p.key_stride);
  if constexpr (PLAIN_KEYS) {
    u16* key = reinterpret_cast<u16*>(p.index) + slot / PAGE * p.index_page_stride + slot % PAGE * p.index_row_stride;
    UNROLL for (int i = 0; i < 4 && live; ++i) reinterpret_cast<uint4*>(key)[4 * lane + i] = values.chunk(i);
    return;
  }
  uint4 codes[2];
  const float scale = values.quantise<HADAMARD>(codes);
  if (!live) return;
  u8* page = p.index + slot / PAGE * p.index_page_stride;
  UNROLL for (int i = 0; i < 2; ++i)
    *reinterpret_cast<uint4*>(page + chunk_offset(slot % PAGE, 2 * lane + i)) = codes[i];
  if (lane == 0) reinterpret_cast<float*>(page + PAGE * 128)[slot % PAGE] = scale;
}

extern "C" __global__ void __launch_bounds__(THREADS) store(const __grid_constant__ Params p) {
  pdl_wait();
  pdl_launch_dependents();
  const bool latent = warp_uniform(threadIdx.x) < TOKENS * LATENT_LANES;
  const int token = blockIdx.x * TOKENS + (latent ? threadIdx.x / LATENT_LANES : threadIdx.x % 32 / PART_LANES);
  const int slot = token < p.limit ? p.tokens.slots[token] : -1;
  const bool live = u32(slot) < u32(p.cache_slots);
  if (slot >= p.cache_slots) raise_slot_fault(p.tokens, p.tokens.rows[token]);
  if (latent && p.nope) store_latent(p, token, slot, live);
  if (!latent && p.keys) store_key(p, token, slot, live);
}
