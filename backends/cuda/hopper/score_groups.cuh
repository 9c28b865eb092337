// Which groups fall to a block of score.cu. One warp, the finder, works that out and hands them to the others.
#pragma once
#include "score_shared.cuh"

// Where the block's share of the pass's subtiles starts and stops. `stops` are the tiles at which 128 runs of tokens end.
// With few groups, a block that spans two would finish last. So each run with work is charged for its queries.
DEVICE uint2 own_share(const int (&stops)[4], u32 first, u32 subtiles, bool few_groups, bool by_token) {
  const u32 block = by_token ? blockIdx.x / GROUP : blockIdx.x, blocks = by_token ? gridDim.x / GROUP : gridDim.x;
  auto even_share = [&](u32 all) {
    const u32 each = all / blocks, spare = all % blocks, start = each * block + min(spare, block);
    return uint2{start, min(all, start + each + (block < spare))};
  };
  if (!QUERY_COST || !few_groups || by_token) return even_share(subtiles);
  const int lane = threadIdx.x % 32;
  u32 lengths[4], starts[4], charges = 0, last_end = 0;  // the starts include the charges
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32 end = min(max(stops[i] * u32(SUBTILES_PER_TILE), first) - first, subtiles);
    const u32 end_before = __shfl_up_sync(ALL_LANES, end, 1), start = lane ? end_before : last_end;
    const u32 working = __ballot_sync(ALL_LANES, end > start);
    lengths[i] = end - start;
    starts[i] = start + charges + QUERY_COST * __popc(working << (31 - lane));
    charges += QUERY_COST * __popc(working);
    last_end = __shfl_sync(ALL_LANES, end, 31);
  }
  auto subtiles_before = [&](u32 cost) {
    u32 own = 0;
    UNROLL for (int i = 0; i < 4; ++i) own += min(max(cost, starts[i]) - starts[i], lengths[i]);
    return __reduce_add_sync(ALL_LANES, own);
  };
  const uint2 costs = even_share(subtiles + charges);
  return {subtiles_before(costs.x), subtiles_before(costs.y)};
}

// A longer row's keys would leave L2 between two groups' reads, and reading them again from memory takes power that the
// clock then lacks. So a block starts where all read the same keys at about the same time, and comes back for the rest.
constexpr int CACHED_KEYS = 128 << 10;
constexpr int LONG_SHARE = 128;  // subtiles, which repay quantising the queries twice

// Calls `visit(group)` for each piece of a group that falls to the block.
template <class Visit> DEVICE void find_groups(const Params& p, int pass, Visit visit) {
  const Tokens& tokens = p.tokens;
  const int lane = threadIdx.x % 32, max_tokens = tokens.max_tokens;
  // A 128-way search finds the token that owns a tile. This reads where 128 runs of `stride` tokens end, 4 a lane.
  auto stops_of = [&](int first, int stride, int (&stops)[4]) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int last = first + (32 * i + lane + 1) * stride - 1;
      stops[i] = last < max_tokens ? tokens.tile_stops[last] : 0x7fffffff;
    }
  };
  const int first_stride = (max_tokens + 127) / 128;
  int first_stops[4];
  stops_of(0, first_stride, first_stops);
  const u32 first = warp_uniform(tokens.pass_starts[pass]) * u32(SUBTILES_PER_TILE);
  const u32 subtiles = warp_uniform(tokens.pass_starts[pass + 1]) * u32(SUBTILES_PER_TILE) - first;
  // With so few keys, the queries are most of the work. A group's tokens then go to different blocks.
  const bool by_token = GROUP > 1 && COLUMNS > 128 && subtiles <= CONSUMERS * (gridDim.x / GROUP);
  const uint2 share = own_share(first_stops, first, subtiles, max_tokens > GROUP && first_stride <= GROUP, by_token);
  const u32 start = first + share.x, each = subtiles / gridDim.x;
  u32 subtile = start, stop = first + share.y, put_off = 0;

  for (bool fresh = true; subtile < stop; fresh = false) {
    const int tile = subtile / SUBTILES_PER_TILE;
    int token = 0, stops[4] = {first_stops[0], first_stops[1], first_stops[2], first_stops[3]};
    if (!fresh) stops_of(0, first_stride, stops);
    for (int stride = first_stride;;) {
      const int runs_before = (stops[0] <= tile) + (stops[1] <= tile) + (stops[2] <= tile) + (stops[3] <= tile);
      token += stride * __reduce_add_sync(ALL_LANES, runs_before);
      if (stride == 1) break;
      stride = (stride + 127) / 128;
      stops_of(token, stride, stops);
    }
    const int size = tokens.group_sizes[token];
    const int first_tile = tokens.tile_starts[token], stop_tile = tokens.tile_stops[token];
    const int visible = lane < GROUP && token + lane < max_tokens ? tokens.visible[token + lane] : 0;
    const u32 origin = first_tile * u32(SUBTILES_PER_TILE), end = min(stop, stop_tile * u32(SUBTILES_PER_TILE));
    const int members = min(size, int(p.query_tokens) - token), skipped = by_token ? blockIdx.x % GROUP : 0;
    const int row_length = (stop_tile - first_tile) * SCORE_TILE;
    const int stop_key = min(int(end - origin) * SUBTILE, __reduce_max_sync(ALL_LANES, lane < size ? visible : 0));
    float* scores = p.scores + i64(tokens.score_offsets[token]) * SCORE_TILE + skipped * row_length;
    const Entry* table = table_row(tokens, token);
    if (!READ_ONCE && fresh && row_length > CACHED_KEYS && each >= LONG_SHARE) {
      subtile = end < stop ? end : min(end, origin + (subtile - origin + each - 1) / each * each);
      put_off = subtile - start;
    }
    const int first_key = int(subtile - origin) * SUBTILE;
    if ((READ_ONCE || subtile < end) && (!by_token || skipped < members))
      visit(Group{token + skipped, by_token ? 1 : members, first_key, stop_key, row_length, table, scores});
    subtile = end;
    if (subtile == stop && put_off) subtile = start, stop = start + put_off, put_off = 0;
  }
}

DEVICE void prefetch_inputs(const Params& p, const Group& group) {
  const int lane = threadIdx.x % 32, position = group.first_key + lane * SUBTILE;
  if (position < group.stop_key) prefetch(group.table + u32(position) / TABLE_PAGE);
  for (int i = lane; i < group.members * HEADS; i += 32) {
    const int token = group.token + i / HEADS, head = i % HEADS;
    const u16* query = p.queries + token * p.token_stride + head * p.head_stride;
    prefetch(query);
    prefetch(query + 64);
    prefetch(static_cast<const u8*>(p.weights) + weight_index(p, token, head) * (p.weight_type ? 2 : 4));
  }
}

DEVICE void hand_out_groups(const Params& p, Shared& s, int pass) {
  Ring<GROUPS_AHEAD> ring;
  auto publish = [&](const Group& group) {
    s.taken[ring.stage].wait(ring.phase - 1);
    __syncwarp();  // or a late lane could miss that phase
    if (threadIdx.x % 32 == 0) {
      s.groups[ring.stage] = group;
      s.found[ring.stage].arrive();
    }
    ring.advance();
  };
  pdl_wait();
  pdl_launch_dependents();
  find_groups(p, pass, [&](const Group& group) {
    publish(group);
    prefetch_inputs(p, group);
  });
  publish({-1});
}

// For the other warps. With REHEARSED, they first visit an empty group, which brings their code in from memory while
// they would be waiting. That visit must read no input, since the kernel before may still be writing.
template <bool REHEARSED, class Visit> DEVICE void each_group(Shared& s, Visit visit) {
  Ring<GROUPS_AHEAD> ring;
  UNROLL_BY(1) for (int rehearsing = REHEARSED ? warp_uniform(1) : 0;; rehearsing = 0) {
    Group group = {};
    if (!rehearsing) {
      s.found[ring.stage].wait(ring.phase);
      group = s.groups[ring.stage];
      s.taken[ring.stage].arrive();
      ring.advance();
      pdl_wait();
    }
    if (warp_uniform(group.token) < 0) return;
    visit(group);
  }
}
