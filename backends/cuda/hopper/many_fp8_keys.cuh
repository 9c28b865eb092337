// How the scorer of attend_many_fp8.cu multiplies a tile's keys by the queries. A warp takes 16 keys.
#pragma once
#include "many_fp8_shared.cuh"
#include "wgmma.cuh"

using Logits = float[2 * OWN];

// This thread's offsets, which the compiler would rather work out again for each tile. Its keys are `key` and 8 on.
struct Offsets {
  u32 key, codes, logits, ratio, quad_lane;

  DEVICE Offsets() {
    const u32 thread = fresh_thread() % 128, lane = thread % 32, row = thread / 32 * 16 + lane % 16;
    key = opaque(thread / 32 * 16 + lane / 4);
    codes = opaque(row * PITCH + lane / 16 * 16);  // for ldmatrix
    logits = opaque(16 * thread);
    ratio = opaque(2 * (lane % 4 * TILE + thread / 32 * 16 + lane / 8 * 4 + lane / 4 % 2));  // of part lane % 4
    quad_lane = opaque(lane % 4);
  }
};

// What follows from a key's four scales. They are applied to its logits in fp32, since the softmax would magnify any
// rounding. A part's values whose scale is under 2^-21 of the largest lose bits, and under 2^-31 all of them.
struct Key {
  float steps[4];  // step i takes a sum from the scale of part i to that of part i + 2, or to none
  float largest, log_factor = 0, inverse = 1;  // the factor puts the largest of the ratios at 128

  DEVICE void find_steps(float4 v) {
    const float scales[4] = {v.x, v.y, v.z, v.w};
    largest = fmaxf(fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)), LEAST_SCALE);
    // The floor keeps the quotients in range.
    UNROLL for (int i = 0; i < 4; ++i) steps[i] = i < 2 ? scales[i] : max_or_nan(scales[i], largest * 0x1p-36f);
    UNROLL for (int i = 0; i < 2; ++i) steps[i] *= reciprocal(steps[i + 2]);
  }

  DEVICE void find_factor() {
    log_factor = log2_fast(largest * 0x1p-7f);
    inverse = reciprocal(largest * 0x1p-7f);
  }
};

// Leaves the products in `even`, and the keys' ratios and factors in shared memory. An MMA takes 16 values, and they go
// two at a time.
//
// The parts are added to two sums by turns, and each sum moves on to its next part's scale while the other's MMAs run.
// Only work that is shorter than an MMA hides behind it, so all else is spread evenly too, each load a turn early.
DEVICE void multiply_keys(Shared& s, const Offsets& own, int stage, Logits& even) {
  constexpr int MMAS = 4 * PANELS, FP8_MMAS = 4 * FP8_PANELS;
  const u32 row = shared_address(s.stages[stage]) + own.codes, ratios = shared_address(s.ratios[stage]) + own.ratio;
  const u64 queries = wgmma_descriptor(shared_address(s.queries));
  Logits odd;
  Key keys[2];
  u32 pickers[2];
  float4 scales[2];
  u32 codes[MMAS / 2][4], operands[MMAS + 2][4];
  UNROLL for (int i = 0; i < 2; ++i) ldmatrix(codes[i], row + 32 * i);
  UNROLL for (int first = 0; first < MMAS; first += 2) {
    const int part = first / 8;
    const bool is_odd = SCALED && part % 2;
    UNROLL for (int i = 0; i < 4 && first < FP8_MMAS; ++i)
      widen_e4m3(codes[first / 2][i], operands[first + i / 2][i % 2], operands[first + i / 2][i % 2 + 2]);
    if (first + 4 < FP8_MMAS) ldmatrix(codes[first / 2 + 2], row + 16 * (first + 4));
    UNROLL for (int k = first + 2; k < first + 4 && k >= FP8_MMAS && k < MMAS; ++k)
      ldmatrix(operands[k], row + ROPE_AT + 32 * (k - FP8_MMAS));
    wgmma_fence();
    UNROLL for (int k = first; k < first + 2; ++k) {
      const u64 b = wgmma_advance(queries, k / 4 * PANEL_BYTES + k % 4 * 32);
      if (k < FP8_MMAS) wgmma_f16(is_odd ? odd : even, operands[k], b, k != 8 * is_odd);
      if (k >= FP8_MMAS) wgmma_bf16(even, operands[k], b, true);
      if (k >= FP8_MMAS && SPLIT_ROPE) wgmma_bf16(even, operands[k], wgmma_advance(b, PANEL_BYTES), true);
    }
    wgmma_commit();
    UNROLL for (int i = 0; i < 2 && SCALED; ++i) {
      const float* given = reinterpret_cast<const float*>(s.stages[stage] + (own.key + 8 * i) * PITCH + SCALES_AT);
      if (first == 2 * i) scales[i] = *reinterpret_cast<const float4*>(given);
      if (first == 2 * i + 2) keys[i].find_steps(scales[i]);
      if (first == 28) scales[i].x = given[own.quad_lane];
      if (first == 30) keys[i].find_factor();
      if (first == 30) *shared_pointer<u16>(ratios + 4 * i) = pack_f16(scales[i].x * keys[i].inverse, 0);
    }
    UNROLL for (int i = 0; i < 2 && first == 26; ++i) pickers[i] = s.pickers[stage][own.key + 8 * i];
    if (first + 2 == MMAS && own.quad_lane == 0) {
      const float2 log = {pickers[0] ? keys[0].log_factor : NEG_INF, pickers[1] ? keys[1].log_factor : NEG_INF};
      s.key_factors[stage][own.logits / 64] = {log, {keys[0].inverse, keys[1].inverse}};  // one for each quad
    }
    wgmma_wait<1>();
    UNROLL for (int j = 0; j < OWN / 2 && SCALED && part > 0 && part < 4; ++j) {
      const int i = first % 8 * OWN / 4 + j;
      float& dot = (is_odd ? even : odd)[i];
      asm volatile("mul.f32 %0, %0, %1;" : "+f"(dot) : "f"(keys[i / 2 % 2].steps[part - 1]));
    }
    scheduling_barrier();
  }
  wgmma_wait<0>();
  pin(even);
  if (!SCALED) return;
  pin(odd);
  UNROLL for (int i = 0; i < 2 * OWN; ++i) even[i] = fmaf(odd[i], keys[i / 2 % 2].steps[3], even[i]);
}
