// Rotates and quantises index queries to the same bits as the reference, and folds each head's scale into its weight.
//
// Eight lanes take one head's 128 values, 16 each. Heads are padded with zeros to HEAD_SLOTS.
#include "ptx.cuh"

constexpr int THREADS = 128;

struct Params {
  const u16* queries;
  i64 token_stride, head_stride;
  const void* weights;
  i64 weight_token_stride, weight_head_stride;
  uint4* codes;   // [tokens, HEAD_SLOTS, 128]
  float* folded;  // [tokens, HEAD_SLOTS]
  i64 weight_type;  // 0: fp32, 1: bf16, 2: fp16
};

DEVICE float load_weight(const Params& p, i64 at) {
  if (p.weight_type == 0) return static_cast<const float*>(p.weights)[at];
  const u16 bits = static_cast<const u16*>(p.weights)[at];
  float half;
  asm("cvt.f32.f16 %0, %1;" : "=f"(half) : "h"(bits));
  return p.weight_type == 1 ? bf16_low(bits) : half;
}

DEVICE void rotate(float (&x)[16]) {
  UNROLL for (int stride = 1; stride < 16; stride *= 2) {
    UNROLL for (int i = 0; i < 16; ++i) {
      if (i & stride) continue;
      const float low = x[i], high = x[i + stride];
      x[i] = low + high, x[i + stride] = low - high;
    }
  }
  UNROLL for (int bit = 1; bit < 8; bit *= 2) {
    const float sign = threadIdx.x & bit ? -1.0f : 1.0f;
    UNROLL for (int i = 0; i < 16; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(ALL_LANES, x[i], bit));
  }
  constexpr float NORM = 0.08838834764831845f;  // 128 ** -0.5
  UNROLL for (int i = 0; i < 16; i += 2) {
    const u32 rounded = pack_bf16(x[i] * NORM, x[i + 1] * NORM);
    x[i] = bf16_low(rounded), x[i + 1] = bf16_high(rounded);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) quantise(const __grid_constant__ Params p) {
  // Scoring reads the plan and the cache before it waits for this kernel, so all earlier work must have ended first.
  await_predecessor();
  admit_successor();
  const i64 row = i64(blockIdx.x) * (THREADS / 8) + threadIdx.x / 8, token = row / HEAD_SLOTS;
  const int head = row % HEAD_SLOTS, part = threadIdx.x % 8;

  float x[16] = {}, weight = 0;
  if (head < HEADS) {
    const uint4* from = reinterpret_cast<const uint4*>(p.queries + token * p.token_stride + head * p.head_stride);
    const uint4 a = from[2 * part], b = from[2 * part + 1];
    const u32 pairs[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    weight = load_weight(p, token * p.weight_token_stride + head * p.weight_head_stride);
    UNROLL for (int i = 0; i < 8; ++i) x[2 * i] = bf16_low(pairs[i]), x[2 * i + 1] = bf16_high(pairs[i]);
  }
  if (HADAMARD) rotate(x);

  float amax = 1e-4f;
  UNROLL for (int i = 0; i < 16; ++i) amax = fmaxf(amax, fabsf(x[i]));
  const int exponent = (__float_as_int(lanes_max<1, 4>(amax)) - __float_as_int(448.0f) + 0x7fffff) >> 23;
  const float inverse = __int_as_float((127 - exponent) << 23);
  u32 codes[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    codes[i] = pack_e4m3(x[4 * i] * inverse, x[4 * i + 1] * inverse, x[4 * i + 2] * inverse, x[4 * i + 3] * inverse);
  }
  p.codes[row * 8 + part] = {codes[0], codes[1], codes[2], codes[3]};
  if (part == 0) p.folded[row] = weight * __int_as_float((127 + exponent) << 23);
}
