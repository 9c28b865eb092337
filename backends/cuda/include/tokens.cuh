// A plan's per-token facts, and the rules for reading them. The planner defines both. Generated constants:
//   TABLE_PAGE  positions for each entry of the table, 1 in a slot table    TABLE_INT64  whether entries are int64
//   SCORE_TILE  keys in a tile of the score schedule                        SLOT_FAULT   a bad slot's fault index
//   TREES       whether drafts are trees, whose tokens see only their ancestors
#pragma once
#include "params.cuh"

using Entry = Either<TABLE_INT64, i64, int>;

DEVICE const Entry* table_row(const Tokens& tokens, int token) {
  return tokens.table + tokens.rows[token] * tokens.table_stride;
}

// Brings the first tokens' facts into L2. That is safe while the kernel that writes them still runs.
DEVICE void prefetch_facts(const Tokens& t) {
  const int token = 32 * threadIdx.x;
  if (threadIdx.x >= 32 || token >= t.max_tokens) return;
  const int* arrays[] = {t.rows,        t.positions,   t.slots,      t.visible,
                         t.group_sizes, t.tile_starts, t.tile_stops, t.score_offsets};
  UNROLL for (const int* array : arrays) prefetch(array + token);
  if (token != 0) return;
  prefetch(t.pass_starts);
  prefetch(t.pass_tokens);
}

// Names the request in that row of the table to the host, as `faults.word` does.
DEVICE void raise_slot_fault(const Tokens& tokens, int row) { tokens.faults[SLOT_FAULT] = u32(row + 2); }

// Whether an entry of the table's `row` lies in the cache. One that does not is reported.
DEVICE bool in_cache(const Tokens& tokens, const Entry* row, Entry entry, int cache_slots) {
  const bool inside = entry >= 0 && entry < cache_slots / TABLE_PAGE;
  if (!inside) {
    // The producers have no register to keep the row's number in, so it is worked out here, and not hoisted.
    i64 stride = tokens.table_stride;
    asm volatile("" : "+l"(row), "+l"(stride));
    raise_slot_fault(tokens, __float2int_rn(__fdividef(row - tokens.table, stride)));
  }
  return inside;
}

// The positions that one token may see. Padding sees none.
struct Mask {
  int visible = 0, prefix = 0;
  u64 ancestors = 0;

  Mask() = default;
  DEVICE Mask(const Tokens& tokens, int token, int cache_slots) {
    const int slot = tokens.slots[token], count = tokens.visible[token];
    visible = u32(slot) < u32(cache_slots) ? count : 0;
    if (TREES) {
      prefix = tokens.prefixes[token];
      ancestors = tokens.ancestors[token];
    }
  }

  DEVICE bool sees(int position) const {
    return u32(position) < u32(visible) && (!TREES || position < prefix || (ancestors >> (position - prefix) & 1));
  }
};
