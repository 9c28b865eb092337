// The rows that a group of neighbouring tokens pick between them. unite.cu writes these lists, and unions.py sizes them.
#pragma once
#include "tokens.cuh"

constexpr int DECLINED = -1;
constexpr int START_ROWS = 128;  // what it costs to start on a token alone, counted in rows
constexpr int MASK_WORDS = 16;   // for each tile of 64 rows

struct Union {
  int* length;  // or DECLINED
  int* slots;   // -1 for a row outside the cache
  // Word 4 w + q of a tile is for lane q of each quad in the consumer's warp w. Its bit i is for that lane's logit i.
  u32* masks;

  DEVICE Union(const Params& p, int group) {
    length = p.unions + group * p.union_stride;
    slots = length + 32;
    masks = reinterpret_cast<u32*>(slots + p.union_rows);
  }
};

// Whether an earlier launch has attended to the token along with its group.
DEVICE bool is_served(const Params& p, int token) {
  return p.unions && token < p.limit && *Union(p, token / int(p.union_tokens)).length != DECLINED;
}
