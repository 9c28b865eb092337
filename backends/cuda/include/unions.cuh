// The rows that a group of neighbouring tokens pick between them. unite.cu writes these lists, and unions.py sizes them.
#pragma once
#include "tokens.cuh"

constexpr int DECLINED = -1;
constexpr int MASK_WORDS = 16;  // for each tile of 64 rows

// What is known of a group. All groups' come first in the scratch, and then their lists.
struct __align__(16) Group {
  int length;  // of its list, or DECLINED
  int alone;   // the listed rows that would take as long as its tokens do one by one
  int served;  // whether they have been attended to together
};

DEVICE Group* groups(const Params& p) { return reinterpret_cast<Group*>(p.unions); }

template <int SIZE> DEVICE int group_count(const Params& p) { return (int(p.limit) + SIZE - 1) / SIZE; }

struct Union {
  int* entries;  // twice a row's slot, plus its position's parity, or -1 for a row outside the cache
  // For fp8 rows, a byte for each, with a bit for each token that picks it. For 16-bit ones, word 4 w + q of a tile is
  // for lane q of each quad in the consumer's warp w, and its bit i for that lane's logit i.
  u32* masks;

  DEVICE Union(const Params& p, int group, int count) {
    entries = reinterpret_cast<int*>(groups(p) + count) + group * (p.union_rows + p.union_rows / 64 * MASK_WORDS);
    masks = reinterpret_cast<u32*>(entries + p.union_rows);
  }
};

DEVICE bool is_served(const Params& p, int token) {
  return p.unions && token < p.limit && groups(p)[token / int(p.union_tokens)].served;
}
