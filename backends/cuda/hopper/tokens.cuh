// A plan's per-token facts, and the rules for reading them. portable_nsa/tokens.py defines both.
#pragma once
#include "ptx.cuh"

using Entry = Either<TABLE_INT64, i64, int>::type;

struct Tokens {
  const Entry* table;
  i64 table_stride;
  const int *rows, *positions, *slots, *visible, *prefixes;
  const u64* ancestors;
  const int *group_sizes, *tile_starts, *tile_stops, *score_offsets, *pass_tokens, *pass_starts;
  i64* faults;  // in host memory
  i64 max_tokens;

  DEVICE const Entry* table_row(int token) const { return table + rows[token] * table_stride; }

  // Brings the first tokens' facts into L2. That is safe while the kernel that writes them still runs.
  DEVICE void prefetch_facts() const {
    const int token = 32 * threadIdx.x;
    if (threadIdx.x >= 32 || token >= max_tokens) return;
    const int* arrays[] = {rows, positions, slots, visible, group_sizes, tile_starts, tile_stops, score_offsets};
    UNROLL for (const int* array : arrays) prefetch(array + token);
    if (token == 0) prefetch(pass_starts), prefetch(pass_tokens);
  }

  // Whether a table entry that a token uses lies in the cache. One that does not is reported.
  DEVICE bool in_cache(Entry entry, int cache_slots, int token) const {
    const bool inside = entry >= 0 && entry < cache_slots / TABLE_PAGE;
    if (!inside) faults[SLOT_FAULT] = u32(rows[token] + 2);
    return inside;
  }
};

// The positions that one token may see. Padding sees none.
struct Sight {
  int visible = 0, prefix = 0;
  u64 ancestors = 0;

  Sight() = default;
  DEVICE Sight(const Tokens& tokens, int token, int cache_slots) {
    const int slot = tokens.slots[token], count = tokens.visible[token];
    visible = u32(slot) < u32(cache_slots) ? count : 0;
    if (TREES) prefix = tokens.prefixes[token], ancestors = tokens.ancestors[token];
  }

  DEVICE bool sees(int position) const {
    return u32(position) < u32(visible) && (!TREES || position < prefix || (ancestors >> (position - prefix) & 1));
  }
};
