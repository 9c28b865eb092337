// Lists the rows that a group of TOKENS neighbours pick, each row once, so that attention can read them once.
//
// A block takes a group, and in it each run of one request's tokens in turn. It marks each token's picks with the
// token's bit, in a byte for each position, and then lists the marked positions' slots. If the list is too long to be
// worth it, or a token picks a position twice, the group is declined and its tokens are attended to one by one.
// unions.cuh has the output's layout. There are no roles; block-wide barriers part the phases. Generated constants:
//   TOKENS  of a group    SPAN  the most positions that a token may see    MOST_ROWS  of a list
//   WIDENED  whether the list is of rows in widen.cu's copy    FP8  whether the listed rows are fp8
#include "unions.cuh"

constexpr int THREADS = 512, EACH = 4;  // picks of one token that a thread holds at once

struct Shared {
  uint4 marks[SPAN / 16];
  u16 positions[MOST_ROWS];
  u8 pickers[MOST_ROWS + 64];  // for each listed row, a bit for each token that picks it
  int totals[2][THREADS / 32];
};

// The sum of `own` over the threads before this one, and over all. Calls in a row take turns at `totals`.
DEVICE int2 scan(int (&totals)[THREADS / 32], int own) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int running = own;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, running, step);
    if (lane >= step) running += earlier;
  }
  if (lane == 31) totals[warp] = running;
  __syncthreads();
  const int of_warp = lane < THREADS / 32 ? totals[lane] : 0;
  return {running - own + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0),
          __reduce_add_sync(ALL_LANES, of_warp)};
}

// Marks the picks of the group's `members`, and returns how many of them this thread has marked.
DEVICE int mark(const Params& p, Shared& s, const Mask (&masks)[TOKENS], int first_token, u32 members) {
  u32* marks = reinterpret_cast<u32*>(s.marks);
  int marked = 0;
  for (int first = 0; first < p.width; first += EACH * THREADS) {
    int picks[TOKENS][EACH];
    UNROLL for (int i = 0; i < TOKENS * EACH; ++i) {
      const int member = i / EACH, index = first + i % EACH * THREADS + threadIdx.x;
      const bool given = members >> member & 1 && index < p.width;
      picks[member][i % EACH] = given ? p.picks[(first_token + member) * p.picks_stride + index] : -1;
    }
    __syncthreads();  // the marks have been cleared
    UNROLL for (int member = 0; member < TOKENS; ++member) {
      UNROLL for (int position : picks[member]) {
        if (!masks[member].sees(position)) continue;
        atomicOr(marks + u32(position) / 4, 1u << (u32(position) % 4 * 8 + member));
        ++marked;
      }
    }
  }
  __syncthreads();
  return marked;
}

// Lists the marked positions after the first `listed`, as far as they fit. Takes their bits off `marked`.
DEVICE int list(Shared& s, int span, int listed, int& marked) {
  for (int first = 0, turn = 0; first < span; first += 16 * THREADS, turn ^= 1) {
    const int position = first + 16 * threadIdx.x;
    const uint4 sixteen = position < span ? s.marks[position / 16] : uint4{};
    const u32 words[4] = {sixteen.x, sixteen.y, sixteen.z, sixteen.w};
    int own = 0;
    UNROLL for (u32 word : words) {
      own += __popc(__vsetne4(word, 0));
      marked -= __popc(word);
    }
    const auto [before, total] = scan(s.totals[turn], own);
    int at = listed + before;
    listed += total;
    if (listed > MOST_ROWS) break;
    UNROLL for (int i = 0; i < 16; ++i) {
      const u8 pickers = words[i / 4] >> i % 4 * 8;
      if (!pickers) continue;
      s.positions[at] = position + i;
      s.pickers[at++] = pickers;
    }
  }
  __syncthreads();
  return listed;
}

DEVICE void write_entries(const Params& p, const Shared& s, int token, int* entries, int first, int stop) {
  const Entry* table = table_row(p.tokens, token);
  UNROLL_BY(4) for (int at = first + threadIdx.x; at < stop; at += THREADS) {
    const u32 position = s.positions[at];
    const Entry entry = table[position / TABLE_PAGE];
    const int slot = WIDENED ? p.starts[token] + position : u32(entry) * TABLE_PAGE + position % TABLE_PAGE;
    entries[at] = in_cache(p.tokens, table, entry, p.cache_slots) ? 2 * slot + int(position % 2) : -1;
  }
}

DEVICE void write_pickers(const Shared& s, u32* masks, int listed) {
  for (int word = threadIdx.x; 4 * word < listed; word += THREADS)
    masks[word] = reinterpret_cast<const u32*>(s.pickers)[word];
}

DEVICE void write_masks(const Shared& s, u32* masks, int listed) {
  for (int word = threadIdx.x; word < (listed + 63) / 64 * MASK_WORDS; word += THREADS) {
    const int first_key = word / MASK_WORDS * 64 + word % 4 * 2, first_row = word / 4 % 4 * 16;
    const int upper = first_row / (64 / TOKENS), lower = (first_row + 8) / (64 / TOKENS);  // the lane's two members
    u32 bits = 0;
    UNROLL for (int column = 0; column < 8; ++column) {
      const int key = first_key + 8 * column;  // and the next, whose byte is the pair's second
      const u32 listed_bytes = key + 1 < listed ? 0xffff : key < listed ? 0xff : 0;
      const u32 pair = *reinterpret_cast<const u16*>(s.pickers + key) & listed_bytes;
      const u32 both = (pair >> upper & 0x101) + 4 * (pair >> lower & 0x101);
      bits |= ((both | both >> 7) & 15) << 4 * column;
    }
    masks[word] = bits;
  }
}

DEVICE Group list_group(const Params& p, Shared& s, int first_token, const Union& out) {
  Mask masks[TOKENS];
  int rows[TOKENS];
  u32 waiting = 0;
  UNROLL for (int member = 0; member < TOKENS; ++member) {
    const int token = min(first_token + member, int(p.limit) - 1);
    masks[member] = Mask(p.tokens, token, p.cache_slots);
    rows[member] = WIDENED ? p.starts[token] : p.tokens.rows[token];
  }
  int picks = 0;
  UNROLL for (int member = 0; member < TOKENS; ++member) {
    if (first_token + member >= p.limit || !masks[member].visible) continue;
    if (masks[member].visible > SPAN) return {DECLINED};
    waiting |= 1 << member;
    picks += (min(masks[member].visible, int(p.width)) + p.width) / 2;  // alone, a pick of -1 costs half as much
  }
  const int alone = picks * p.union_worth, most = min(int(p.union_rows), alone);
  int listed = 0, unlisted = 0;  // picks that were marked less bits that were listed: a repeated pick leaves one over
  while (waiting) {
    int row = 0, span = 0;
    u32 members = 0;
    UNROLL for (int member = TOKENS - 1; member >= 0; --member) row = waiting >> member & 1 ? rows[member] : row;
    UNROLL for (int member = 0; member < TOKENS; ++member) {
      if (!(waiting >> member & 1) || rows[member] != row) continue;
      members |= 1 << member;
      span = max(span, masks[member].visible);
    }
    waiting ^= members;
    for (int i = threadIdx.x; 16 * i < span; i += THREADS) s.marks[i] = {};
    unlisted += mark(p, s, masks, first_token, members);
    const int first = listed;
    listed = list(s, span, listed, unlisted);
    if (listed > most) return {DECLINED};
    write_entries(p, s, first_token + __ffs(members) - 1, out.entries, first, listed);
  }
  if (FP8) write_pickers(s, out.masks, listed);
  else write_masks(s, out.masks, listed);
  return {scan(s.totals[0], unlisted).y ? DECLINED : listed, alone};
}

DYNAMIC_SHARED(Shared);

extern "C" __global__ void __launch_bounds__(THREADS, 2) unite(const __grid_constant__ Params p) {
  // This needs nothing of widen.cu's, which starts it only once the picks are there. So the two run side by side.
  if (!WIDENED) pdl_wait();
  pdl_launch_dependents();
  const Union out(p, blockIdx.x, gridDim.x);
  const Group group = list_group(p, dynamic_shared<Shared>(), blockIdx.x * TOKENS, out);
  if (threadIdx.x == 0) groups(p)[blockIdx.x] = group;
  if (WIDENED) pdl_exit();
}
