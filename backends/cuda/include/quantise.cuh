// Rotates and quantises a part, 128 values that share a scale, to the same bits as the reference, unless it holds NaN.
// Four lanes take a quarter each. Generated constant: PRESHUFFLED, whether index pages are "fp8_preshuffled".
#pragma once
#include "ptx.cuh"

constexpr int PART_LANES = 4, LANE_VALUES = 128 / PART_LANES;

// Where 16 bytes of an index key lie in its page.
DEVICE u32 chunk_offset(u32 key, u32 chunk) {
  return PRESHUFFLED ? key / 16 * 2048 + chunk * 256 + key % 16 * 16 : key * 128 + chunk * 16;
}

// Two bf16 pairs times `factor`, as e4m3. It saturates.
DEVICE u32 encode_pairs(u32 a, u32 b, float factor) {
  return pack_e4m3(bf16_low(a) * factor, bf16_high(a) * factor, bf16_low(b) * factor, bf16_high(b) * factor);
}

struct Quarter {
  u32 pairs[LANE_VALUES / 2] = {};  // bf16

  DEVICE void load(const u16* part) {
    UNROLL for (int i = 0; i < LANE_VALUES / 8; ++i) {
      const uint4 v = reinterpret_cast<const uint4*>(part + threadIdx.x % PART_LANES * LANE_VALUES)[i];
      const u32 four[4] = {v.x, v.y, v.z, v.w};
      UNROLL for (int j = 0; j < 4; ++j) pairs[4 * i + j] = four[j];
    }
  }

  // A Hadamard transform: butterflies within a lane, then across the four.
  DEVICE void rotate() {
    float x[LANE_VALUES];
    UNROLL for (int i = 0; i < LANE_VALUES; ++i) x[i] = i % 2 ? bf16_high(pairs[i / 2]) : bf16_low(pairs[i / 2]);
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
    constexpr float NORM = 0.08838834764831845f;  // 128 ** -0.5
    UNROLL for (int i = 0; i < LANE_VALUES / 2; ++i) pairs[i] = pack_bf16(x[2 * i] * NORM, x[2 * i + 1] * NORM);
  }

  DEVICE void encode(uint4 (&codes)[2], float factor) const {
    auto four = [&](int i) { return encode_pairs(pairs[2 * i], pairs[2 * i + 1], factor); };
    UNROLL for (int i = 0; i < 2; ++i) codes[i] = {four(4 * i), four(4 * i + 1), four(4 * i + 2), four(4 * i + 3)};
  }

  // Returns the part's scale: the least power of two that brings it within e4m3's 448.
  DEVICE float quantise(uint4 (&codes)[2]) const {
    u32 largest = 0;
    UNROLL for (u32 pair : pairs) largest = largest_magnitudes(largest, pair);
    const float own = fmaxf(fmaxf(fabsf(bf16_low(largest)), fabsf(bf16_high(largest))), 1e-4f);
    const int exponent = (__float_as_int(lanes_max<1, PART_LANES / 2>(own)) - __float_as_int(448.0f) + 0x7fffff) >> 23;
    encode(codes, __int_as_float((127 - exponent) << 23));
    return __int_as_float((127 + exponent) << 23);
  }
};
