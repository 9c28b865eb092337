// How the scorer of attend_many_fp8.cu multiplies a tile's keys by the queries. A warp takes 16 keys.
#pragma once
#include "many_fp8_shared.cuh"
#include "wgmma.cuh"

using Logits = float[2 * OWN];

// This thread's offsets, which the compiler would rather work out again for each tile. Its keys are `key` and 8 on.
struct Offsets {
  u32 key, codes, logits;

  DEVICE Offsets() {
    const u32 thread = fresh_thread() % 128, lane = thread % 32, row = thread / 32 * 16 + lane % 16;
    key = opaque(thread / 32 * 16 + lane / 4);
    codes = opaque(row * PITCH + lane / 16 * 16);  // for ldmatrix
    logits = opaque(16 * thread);
  }
};

// Leaves the products in `even`. An MMA takes 16 values, and they go two at a time.
//
// The parts are added to two sums by turns, and each sum moves on to its next part's scale while the other's MMAs run.
// Only work that is shorter than an MMA hides behind it, so all else is spread evenly too, each load a turn early.
DEVICE void multiply_keys(Shared& s, const Offsets& own, Cursor at, Logits& even) {
  constexpr int MMAS = 4 * PANELS, FP8_MMAS = 4 * FP8_PANELS;
  const u32 row = shared_address(s.stages[at.stage]) + own.codes;
  const u64 queries = wgmma_descriptor(shared_address(s.queries));
  Logits odd;
  __align__(16) float steps[2][4];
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
    if (first == 4) s.scaled[at.stage].wait(at.phase);
    UNROLL for (int i = 0; i < 2 && SCALED && first == 4; ++i)
      reinterpret_cast<float4&>(steps[i]) = steps_of(s, at.stage, own.key + 8 * i);
    wgmma_wait<1>();
    UNROLL for (int j = 0; j < OWN / 2 && SCALED && part > 0 && part < 4; ++j) {
      const int i = first % 8 * OWN / 4 + j;
      float& dot = (is_odd ? even : odd)[i];
      asm volatile("mul.f32 %0, %0, %1;" : "+f"(dot) : "f"(steps[i / 2 % 2][part - 1]));
    }
    scheduling_barrier();
  }
  wgmma_wait<0>();
  pin(even);
  if (!SCALED) return;
  pin(odd);
  UNROLL for (int i = 0; i < 2 * OWN; ++i) even[i] = fmaf(odd[i], steps[i / 2 % 2][3], even[i]);
}
