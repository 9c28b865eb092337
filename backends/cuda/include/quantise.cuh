// Rotates and quantises a tile of 128 values to the same bits as the reference, unless it holds NaN. Four lanes take a
// quarter each.
#pragma once
#include "ptx.cuh"

constexpr int TILE_LANES = 4, LANE_VALUES = 128 / TILE_LANES;

// Where 16 bytes of an index key lie in its page.
DEVICE u32 chunk_offset(u32 key, u32 chunk) {
  return PRESHUFFLED ? key / 16 * 2048 + chunk * 256 + key % 16 * 16 : key * 128 + chunk * 16;
}

struct Quarter {
  u32 pairs[LANE_VALUES / 2] = {};  // bf16

  DEVICE void load(const u16* tile) {
    UNROLL for (int i = 0; i < LANE_VALUES / 8; ++i) {
      const uint4 v = reinterpret_cast<const uint4*>(tile + threadIdx.x % TILE_LANES * LANE_VALUES)[i];
      pairs[4 * i] = v.x, pairs[4 * i + 1] = v.y, pairs[4 * i + 2] = v.z, pairs[4 * i + 3] = v.w;
    }
  }

  DEVICE void rotate() {
    float x[LANE_VALUES];
    UNROLL for (int i = 0; i < LANE_VALUES; ++i) x[i] = i % 2 ? bf16_high(pairs[i / 2]) : bf16_low(pairs[i / 2]);
    UNROLL for (int stride = 1; stride < LANE_VALUES; stride *= 2) {
      UNROLL for (int i = 0; i < LANE_VALUES; ++i) {
        if (i & stride) continue;
        const float low = x[i], high = x[i + stride];
        x[i] = low + high, x[i + stride] = low - high;
      }
    }
    UNROLL for (int bit = 1; bit < TILE_LANES; bit *= 2) {
      const float sign = threadIdx.x & bit ? -1.0f : 1.0f;
      UNROLL for (int i = 0; i < LANE_VALUES; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(ALL_LANES, x[i], bit));
    }
    constexpr float NORM = 0.08838834764831845f;  // 128 ** -0.5
    UNROLL for (int i = 0; i < LANE_VALUES / 2; ++i) pairs[i] = pack_bf16(x[2 * i] * NORM, x[2 * i + 1] * NORM);
  }

  // Returns the tile's scale.
  DEVICE float quantise(uint4 (&codes)[2]) const {
    u32 largest = 0;
    UNROLL for (u32 pair : pairs) largest = largest_magnitudes(largest, pair);
    const float own = fmaxf(fmaxf(fabsf(bf16_low(largest)), fabsf(bf16_high(largest))), 1e-4f);
    const int exponent = (__float_as_int(lanes_max<1, TILE_LANES / 2>(own)) - __float_as_int(448.0f) + 0x7fffff) >> 23;
    const float inverse = __int_as_float((127 - exponent) << 23);
    auto four = [&](int i) {
      const u32 a = pairs[2 * i], b = pairs[2 * i + 1];
      return pack_e4m3(bf16_low(a) * inverse, bf16_high(a) * inverse, bf16_low(b) * inverse, bf16_high(b) * inverse);
    };
    UNROLL for (int i = 0; i < 2; ++i) codes[i] = {four(4 * i), four(4 * i + 1), four(4 * i + 2), four(4 * i + 3)};
    return __int_as_float((127 + exponent) << 23);
  }
};
