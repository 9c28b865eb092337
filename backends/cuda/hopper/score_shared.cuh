// The tiling and the shared memory of score.cu.
#pragma once
#include "tokens.cuh"

constexpr int CONSUMERS = 3, CONSUMER_THREADS = 128 * CONSUMERS, THREADS = CONSUMER_THREADS + 128;
constexpr int ALL_CONSUMERS = 1;  // a named barrier
constexpr int SUBTILE = 64, SUBTILES_PER_TILE = SCORE_TILE / SUBTILE, HEAD_SLOTS = (HEADS + 15) / 16 * 16;
constexpr int MOST_MMA_TOKENS = GROUP > 2 && HEAD_SLOTS <= 32 ? 4 : GROUP > 1 && HEAD_SLOTS <= 64 ? 2 : 1;
// Where the products are the cost, three narrow MMAs beat two wide ones of which one is half empty.
constexpr bool IS_NARROW = GROUP * HEAD_SLOTS > 128 && GROUP > MOST_MMA_TOKENS && 2 * GROUP <= 3 * MOST_MMA_TOKENS;
// One MMA takes MMA_TOKENS tokens. Four lanes share each of its rows, and the columns are ordered so that a
// token's heads fall to TOKEN_LANES of them.
constexpr int MMA_TOKENS = IS_NARROW ? MOST_MMA_TOKENS / 2 : MOST_MMA_TOKENS;
constexpr int TOKEN_LANES = 4 / MMA_TOKENS, MMA_COLUMNS = MMA_TOKENS * HEAD_SLOTS;
constexpr int MMAS = (GROUP + MMA_TOKENS - 1) / MMA_TOKENS, COLUMNS = MMAS * MMA_COLUMNS;
// The subtiles that take as long as a group's queries. With few columns, the rings hide that.
constexpr int QUERY_COST = COLUMNS > 64 ? COLUMNS / 16 : 0;
// With TMA, a subtile whose keys are contiguous in the cache is one copy. Under a page table all subtiles are.
constexpr bool ONLY_TMA = TMA && TABLE_PAGE > 1;

constexpr int PANELS = PLAIN_KEYS ? 2 : 1, KEY_PANEL = SUBTILE * 128, QUERY_PANEL = COLUMNS * 128;  // bytes

// A piece of a group's work that falls to this block.
struct Group {
  int token, members, first_key, stop_key, row_length;  // after the block's last, the token is -1
  const Entry* table;
  float* scores;

  DEVICE int first_key_of(int consumer) const { return first_key + consumer * SUBTILE; }
};

constexpr int GROUPS_AHEAD = 4;  // that the finder may be

struct Shared {
  u8 queries[PANELS * QUERY_PANEL];
  u8 keys[CONSUMERS][STAGES][PANELS * KEY_PANEL];
  float scales[CONSUMERS][STAGES][SUBTILE];
  float weights[COLUMNS];
  Mbarrier full[CONSUMERS][STAGES], empty[CONSUMERS][STAGES];
  Group groups[GROUPS_AHEAD];
  Mbarrier found[GROUPS_AHEAD], taken[GROUPS_AHEAD];
};

DEVICE i64 weight_index(const Params& p, int token, int head) {
  return token * p.weight_token_stride + head * p.weight_head_stride;
}
