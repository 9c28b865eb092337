// Rotates and quantises a part, 128 values that share a scale, to the same bits as the reference, unless it holds NaN.
// Four lanes take a quarter each. Generated constants:
//   PRESHUFFLED  whether index pages are "fp8_preshuffled"    HALF  whether inputs are fp16, not bf16
#pragma once
#include "ptx.cuh"

constexpr int PART_LANES = 4, LANE_VALUES = 128 / PART_LANES;

// Where 16 bytes of an index key lie in its page.
DEVICE u32 chunk_offset(u32 key, u32 chunk) {
  return PRESHUFFLED ? key / 16 * 2048 + chunk * 256 + key % 16 * 16 : key * 128 + chunk * 16;
}

DEVICE float input_low(u32 pair) { return HALF ? f16_low(pair) : bf16_low(pair); }
DEVICE float input_high(u32 pair) { return HALF ? f16_high(pair) : bf16_high(pair); }

// Two pairs of inputs as e4m3. It saturates.
DEVICE u32 encode_pairs(u32 a, u32 b) { return pack_e4m3(input_low(a), input_high(a), input_low(b), input_high(b)); }

// A Hadamard transform: butterflies within a lane, then across the four.
DEVICE void rotate(float (&x)[LANE_VALUES]) {
  UNROLL for (int stride = 1; stride < LANE_VALUES; stride *= 2) {
    UNROLL for (int i = 0; i < LANE_VALUES; ++i) {
      if (i & stride) continue;
      const float low = x[i], high = x[i + stride];
      x[i] = low + high;
      x[i + stride] = low - high;
    }
  }
  UNROLL for (int bit = 1; bit < PART_LANES; bit *= 2) {
    const float sign = threadIdx.x & bit ? -1.0f : 1.0f;
    UNROLL for (int i = 0; i < LANE_VALUES; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(ALL_LANES, x[i], bit));
  }
  UNROLL for (float& each : x) each *= 0.08838834764831845f;  // 128 ** -0.5
}

struct Quarter {
  u32 pairs[LANE_VALUES / 2] = {};

  DEVICE void load(const u16* part) {
    UNROLL for (int i = 0; i < LANE_VALUES / 8; ++i) {
      const uint4 v = reinterpret_cast<const uint4*>(part + threadIdx.x % PART_LANES * LANE_VALUES)[i];
      const u32 four[4] = {v.x, v.y, v.z, v.w};
      UNROLL for (int j = 0; j < 4; ++j) pairs[4 * i + j] = four[j];
    }
  }

  DEVICE float at(int i) const { return i % 2 ? input_high(pairs[i / 2]) : input_low(pairs[i / 2]); }
  DEVICE uint4 chunk(int i) const { return {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]}; }

  DEVICE void encode(uint4 (&codes)[2]) const {
    auto four = [&](int i) { return encode_pairs(pairs[2 * i], pairs[2 * i + 1]); };
    UNROLL for (int i = 0; i < 2; ++i) codes[i] = {four(4 * i), four(4 * i + 1), four(4 * i + 2), four(4 * i + 3)};
  }

  // Returns the part's scale: the least power of two that brings it within e4m3's 448.
  // Rotated values are first rounded to the inputs' type, but for those that have left fp16's range.
  template <bool ROTATED> DEVICE float quantise(uint4 (&codes)[2]) {
    float x[LANE_VALUES];
    UNROLL for (int i = 0; i < LANE_VALUES; ++i) x[i] = at(i);
    if (ROTATED) {
      rotate(x);
      UNROLL for (int i = 0; i < LANE_VALUES; i += 2) pairs[i / 2] = (HALF ? pack_f16 : pack_bf16)(x[i], x[i + 1]);
    }
    auto value = [&](int i) { return HALF && isinf(at(i)) ? x[i] : at(i); };
    u32 largest = 0;
    UNROLL for (int i = 0; i < LANE_VALUES / 2 && !HALF; ++i) largest = largest_magnitudes(largest, pairs[i]);
    float own = fmaxf(fmaxf(fabsf(bf16_low(largest)), fabsf(bf16_high(largest))), 1e-4f);
    UNROLL for (int i = 0; i < LANE_VALUES && HALF; ++i) own = fmaxf(own, fabsf(value(i)));
    const int exponent = (__float_as_int(lanes_max<1, PART_LANES / 2>(own)) - __float_as_int(448.0f) + 0x7fffff) >> 23;
    const float by = __int_as_float((127 - exponent) << 23);
    auto four = [&](int i) {
      return pack_e4m3(value(4 * i) * by, value(4 * i + 1) * by, value(4 * i + 2) * by, value(4 * i + 3) * by);
    };
    UNROLL for (int i = 0; i < 2; ++i) codes[i] = {four(4 * i), four(4 * i + 1), four(4 * i + 2), four(4 * i + 3)};
    return __int_as_float((127 + exponent) << 23);
  }
};
