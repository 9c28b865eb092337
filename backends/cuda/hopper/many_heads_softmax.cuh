// How the left consumer of attend_many_heads.cu turns a tile's products into weights.
//
// The tensor cores rest from the last product to the first weights, so as little as possible is done in between. The
// masks and bases are put together beforehand, on the guess that the bases will stay, and most weights come afterwards.
#pragma once
#include "many_heads_shared.cuh"

// As in wgmma's accumulators, value i is of this thread's head i / 2 % 2, and of key 8 (i / 4) + 2 (lane % 4) + i % 2.
using Logits = float[32];

// Of this thread's two heads. Each lane of a quad has a term of the totals.
struct Softmax {
  float base[2] = {NO_BASE, NO_BASE}, total[2] = {};
  float factors[2];  // for the sums before this tile
  Logits exponents;
  float first_weights[8];  // of the first 16 keys

  // Starts each exponent at minus its head's base, or at -inf for a pick that is ignored.
  DEVICE void start_exponents(const TileFacts& facts, const float (&bases)[2]) {
    const int quad_lane = threadIdx.x % 4;
    const u32 picked = TOKENS > 1 ? facts.masks[threadIdx.x / 32 * 4 + quad_lane] : ~0u;
    UNROLL for (int column = 0; column < 8; ++column) {
      const float2 bias = reinterpret_cast<const float2*>(facts.biases)[4 * column + quad_lane];
      UNROLL for (int i = 4 * column; i < 4 * column + 4; ++i)
        exponents[i] = picked >> i & 1 ? (i % 2 ? bias.y : bias.x) - bases[i / 2 % 2] : NEG_INF;
    }
  }

  // Before a tile's products.
  DEVICE void prepare(const TileFacts& facts) {
    start_exponents(facts, base);
    pin(exponents);
    scheduling_barrier();
  }

  // A NaN leads here too. That of a padding token's query is masked, and moves no neighbour's base.
  DEVICE void rebase(const TileFacts& facts, const Logits& logits) {
    float top[2] = {NEG_INF, NEG_INF};
    start_exponents(facts, {0, 0});
    UNROLL for (int i = 0; i < 32; ++i) {
      if (exponents[i] == 0) exponents[i] = logits[i];
      top[i / 2 % 2] = fmaxf(top[i / 2 % 2], exponents[i]);
    }
    const bool moves = __any_sync(ALL_LANES, top[0] - base[0] > HEADROOM || top[1] - base[1] > HEADROOM);
    UNROLL for (int h = 0; h < 2 && moves; ++h) {
      const float moved = fmaxf(base[h], lanes_max<1, 2>(top[h]) - LEVEL);
      factors[h] = exp2_fast(base[h] - moved);
      base[h] = moved;
      total[h] *= factors[h];
    }
    UNROLL for (int i = 0; i < 32; ++i) exponents[i] -= base[i / 2 % 2];
    UNROLL for (int i = 0; i < 8; ++i) first_weights[i] = exp2_fast(exponents[i]);
  }

  // Completes the exponents. If the guess was wrong, it starts again from new bases, and brings the sums to those.
  DEVICE void settle(const TileFacts& facts, Logits& products, float scale, float (&sums)[128]) {
    int tops[4];  // as integers, which one instruction compares in threes, and which are in order above zero
    UNROLL for (int i = 0; i < 32; ++i) {
      // An FMA would not round as the base was rounded, and huge logits would then lose their ties or overflow.
      products[i] = __fmul_rn(products[i], scale);
      const int bits = __float_as_int(exponents[i] += products[i]);
      tops[i / 8] = i % 8 ? max(tops[i / 8], bits) : bits;
      // The first weights are spread among the other exponents, since a warp can start one only every 8 cycles.
      if (i >= 8 && i % 3 == 2) first_weights[i / 3 - 2] = exp2_fast(exponents[i / 3 - 2]);
      if (i == 15 || i == 23) scheduling_barrier();
    }
    factors[0] = factors[1] = 1;
    pin(first_weights);
    const int top = max(max(tops[0], tops[1]), max(tops[2], tops[3]));
    if (__builtin_expect(__any_sync(ALL_LANES, top > __float_as_int(HEADROOM)), 0)) {
      rebase(facts, products);
      rescale(sums, factors[0], factors[1]);
    }
    pin(sums);
  }

  // Of the k-th 16 keys, as an MMA takes them.
  DEVICE void weigh(int k, u32 (&weights)[4]) {
    auto weight = [&](int i) {
      asm volatile("" : "+f"(exponents[i]));  // keeps this behind the MMAs before it
      return k ? exp2_fast(exponents[i]) : first_weights[i];
    };
    UNROLL for (int i = 8 * k; i < 8 * k + 8; i += 2) {
      const float a = weight(i), b = weight(i + 1);
      total[i / 2 % 2] = a + (b + total[i / 2 % 2]);
      weights[i / 2 % 4] = pack_weights(a, b);
    }
  }
};
