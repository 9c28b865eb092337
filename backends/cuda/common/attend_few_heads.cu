// Sparse attention, softmax(q . k) v over a token's picks, for few heads, where gathering the rows is the whole cost.
//
// A cluster takes a task: one token's BLOCK_HEADS heads. Split-K: its teams take tiles of 16 picks in turn, and their
// sums merge in strips, each one part of one head. Warps are specialised: a team is one producer and four consumers. Each
// consumer takes one part of the rows: 128 latent values, which in fp8 share a scale, and 16 rotary ones. The four add
// up their logits, then each keeps its own softmax and sums. Keys are an MMA's 16 rows and 8 heads its columns, so no
// head is padding. fp8 is widened to fp16 in registers, exactly, and any scales go on the logits and the weights.
//
// After unite.cu most tasks may be served already, and a wave of blocks with nothing to do takes over a microsecond. So
// where its registers allow, a block can take several in turn.
//
//   producer --TMA, full--> ring --> 4 consumers --all_teams--> block's sums --DSMEM, received--> strip's owner
//       ^----------empty---------------'  (logits: named barrier 1 + team)
//
// Generated constants, beside those of attend.cuh and tokens.cuh:
//   OCTETS     of heads, that a block takes       TEAMS        in a block
//   STAGES     tiles in a team's ring             BLOCKS       that fit on one SM
//   CLUSTERED  whether split-K spans a cluster    MAX_CLUSTER  the most blocks in a cluster
//   LOOPED     whether a block may have several tasks
#include "attend.cuh"
#include "unions.cuh"

constexpr int PARTS = 4, PART = DIM / PARTS, TILE = 16, FRAGMENTS = PART / 16;  // an MMA takes 16 values
constexpr int WARPS = TEAMS * PARTS, BLOCK_HEADS = 8 * OCTETS, STRIPS = BLOCK_HEADS * PARTS;
// Three teams of 16 heads need registers that the producers give up, and only a whole warpgroup can.
constexpr bool BORROWS = OCTETS * TEAMS == 6;
constexpr int THREADS = 32 * (WARPS + (BORROWS ? 4 : TEAMS));
constexpr int BETWEEN_TASKS = 1 + TEAMS;  // a named barrier
constexpr int SUM_PITCH = DIM + 4, INBOX = CLUSTERED ? STRIPS + MAX_CLUSTER - 2 : 1;

struct __align__(8) Softmax {
  float base, total;
};

struct Team {
  float4 logits[STAGES][PARTS][OCTETS][32];
  const u8* rows[32];
  Mbarrier full[STAGES], empty[STAGES];
  u32 stored[STAGES];  // a bit for each row that counts
};

struct Shared {
  union {
    u8 rings[TEAMS][STAGES][TILE * PITCH];
    float sums[TEAMS][BLOCK_HEADS][SUM_PITCH];
  };
  Team teams[TEAMS];
  Softmax of_team[TEAMS][STRIPS], of_block[STRIPS];
  // What the cluster's blocks found for the strips that this one finishes.
  float4 their_sums[INBOX][32];
  float2 of_theirs[INBOX];
  Mbarrier received;
  // Not a named barrier: when a team has had no tile, racecheck reports hazards across the first one that it joins.
  Mbarrier all_teams;
};

DEVICE int head_blocks(const Params& p) { return (int(p.heads) + BLOCK_HEADS - 1) / BLOCK_HEADS; }

// A team's split of the picks: where its first tile starts, and how far apart its tiles are.
struct Split {
  int first, stride;

  DEVICE explicit Split(int team)
      : first((cluster_rank() * TEAMS + team) * TILE), stride(cluster_size() * TEAMS * TILE) {}

  // In whole rings, so that a block's next task finds them at their first stage.
  DEVICE int width(const Params& p) const {
    constexpr u32 WHOLE = LOOPED ? STAGES * TEAMS * TILE : 1;
    return (WINDOW_PICKS + u32(p.width) + WHOLE - 1) / WHOLE * WHOLE;
  }
};

// The producer. Each half of the warp finds the rows of one tile, so a turn serves two.
DEVICE void produce(const Params& p, Shared& s, int token, int team_index, Ring<STAGES>& ring) {
  Team& team = s.teams[team_index];
  const Picks picks(p, token);
  const Split split(team_index);
  const int lane = threadIdx.x % 32, own = lane / TILE * split.stride + lane % TILE;
  const int turn = 2 * split.stride, width = split.width(p);
  const int now = picks.read(split.first + own), then = picks.read(split.first + own + turn);
  int later = picks.read(split.first + own + 2 * turn);
  Picks::Found found = picks.look_up(now), next = picks.look_up(then);
  for (int first = split.first; first < width; first += turn) {
    const int place = SCALED ? place_of(found.position) : lane;
    const u8* row = team.rows[place] = picks.row(found);
    const u32 both = __reduce_or_sync(ALL_LANES, u32(row != ZERO_ROW) << place);
    __syncwarp();
    UNROLL_BY(1) for (int half = 0; half < 2 && first + half * split.stride < width; ++half, ring.advance()) {
      const u32 stored = both >> TILE * half & 0xffff, tile = shared_address(s.rings[team_index][ring.stage]);
      Mbarrier& full = team.full[ring.stage];
      team.empty[ring.stage].wait(ring.phase - 1);
      if (elect_one()) {
        const u8* rows[TILE];
        UNROLL for (int i = 0; i < TILE; ++i) rows[i] = team.rows[TILE * half + i];
        team.stored[ring.stage] = stored;
        full.arrive_expecting(stored ? TILE * ROW_BYTES : 0);
        UNROLL for (int i = 0; i < TILE && stored; ++i) tma_copy(tile + i * PITCH, rows[i], ROW_BYTES, full);
      }
      __syncwarp();
    }
    found = next;
    next = picks.look_up(later);
    later = picks.read(first + own + 3 * turn);
  }
}

// Of this lane's two keys. The logarithm and the inverse are of the scale floored at LEAST_SCALE.
struct KeyScales {
  float scale[2], log_scale[2], inverse[2];
};

// One part of 8 heads. As in mma's fragments, lane l holds the queries of head l / 4, and the logits and sums of heads
// 2 * (l % 4) and the next. Logit i is of key l / 4 + 8 * (i / 2) and head i % 2.
struct Octet {
  u32 nope[FRAGMENTS][2], rope[2];
  float nope_scale[2] = {1, 1};
  float sums[FRAGMENTS][4] = {}, base[2] = {NO_BASE, NO_BASE}, total[2] = {};

  DEVICE void load(const Params& p, int token, int first_head, int part) {
    const int lane = threadIdx.x % 32, head = min(first_head + lane / 4, int(p.heads) - 1);
    const u16* from = p.q_nope + token * p.nope_token_stride + head * p.nope_head_stride + part * PART;
    UNROLL for (int k = 0; k < FRAGMENTS; ++k) {
      if constexpr (FP8) {  // ldmatrix gives a lane four adjacent fp8 values, so it takes the same four of q
        const uint2 four = reinterpret_cast<const uint2*>(from)[4 * k + lane % 4];
        nope[k][0] = four.x;
        nope[k][1] = four.y;
      } else {
        UNROLL for (int i = 0; i < 2; ++i) nope[k][i] = reinterpret_cast<const u32*>(from)[8 * k + 4 * i + lane % 4];
      }
    }
    from = p.q_rope + token * p.rope_token_stride + head * p.rope_head_stride + 16 * part;
    UNROLL for (int i = 0; i < 2 && ROPE; ++i)
      rope[i] = reinterpret_cast<const u32*>(from)[RAW ? 2 * (lane % 4) + i : 4 * i + lane % 4];
  }

  DEVICE void convert_to_f16() {
    QueryScale scale;
    UNROLL for (int k = 0; k < 2 * FRAGMENTS; ++k) scale.include(nope[k / 2][k % 2]);
    UNROLL for (int i = 0; i < 2 && RAW && ROPE; ++i) scale.include(rope[i]);
    scale.settle<4>();
    UNROLL for (int i = 0; i < 2 && RAW && ROPE; ++i) rope[i] = scale.to_f16(rope[i]);
    UNROLL for (int k = 0; k < 2 * FRAGMENTS; ++k) nope[k / 2][k % 2] = scale.to_f16(nope[k / 2][k % 2]);
    // From a lane that holds the queries of head 2 * (lane % 4) + h.
    UNROLL for (int h = 0; h < 2; ++h) nope_scale[h] = __shfl_sync(ALL_LANES, scale.down, threadIdx.x % 4 * 8 + 4 * h);
  }

  // Turns logits into the weights of the values, as mma takes them.
  DEVICE void weigh(const float (&logits)[4], float scale, const KeyScales& keys, u32 (&b)[2]) {
    float x[4], top[2];
    UNROLL for (int i = 0; i < 4; ++i)
      x[i] = SCALED ? fmaf(logits[i], scale, keys.log_scale[i / 2]) : __fmul_rn(logits[i], scale);
    UNROLL for (int h = 0; h < 2; ++h) top[h] = fmaxf(x[h], x[2 + h]);
    if (__any_sync(ALL_LANES, fmaxf(top[0] - base[0], top[1] - base[1]) > HEADROOM)) {
      UNROLL for (int h = 0; h < 2; ++h) {
        const float moved = fmaxf(base[h], lanes_max<4, 16>(top[h]) - LEVEL);
        rebase(h, moved, exp2_fast(base[h] - moved));
      }
    }
    UNROLL for (int key = 0; key < 2; ++key) {
      const float w0 = exp2_fast(x[2 * key] - base[0]), w1 = exp2_fast(x[2 * key + 1] - base[1]);
      const float inverse = SCALED ? keys.inverse[key] : 1;
      const float ratio = SCALED ? keys.scale[key] * inverse : 1;  // 1, unless floored
      total[0] = fmaf(w0, inverse, total[0]);
      total[1] = fmaf(w1, inverse, total[1]);
      b[key] = movmatrix_trans(pack_weights(w0 * ratio, w1 * ratio));
    }
  }

  DEVICE void rebase(int h, float moved, float factor) {
    base[h] = moved;
    total[h] *= factor;
    UNROLL for (int k = 0; k < FRAGMENTS; ++k) {
      sums[k][h] *= factor;
      sums[k][2 + h] *= factor;
    }
  }
};

// This part's term of the logits. `row` is this lane's address for ldmatrix.
DEVICE void multiply_keys(const Octet (&octets)[OCTETS], u32 row, u32 rope_row, const float (&scales)[2],
                          float (&logits)[OCTETS][4]) {
  constexpr int CHAINS = 2 / OCTETS;  // of MMAs that wait for each other
  float dots[OCTETS][CHAINS][4] = {};
  u32 m[4], a[4];
  UNROLL for (int k = 0; k < FRAGMENTS; ++k) {
    if (!FP8) ldmatrix(a, row + 32 * k);
    if (FP8 && k % 2 == 0) ldmatrix(m, row + 16 * k);
    UNROLL for (int i = 0; i < 2 && FP8; ++i) widen_e4m3(m[k % 2 * 2 + i], a[i], a[i + 2]);
    UNROLL for (int o = 0; o < OCTETS; ++o) mma<F16_VALUES>(dots[o][k % CHAINS], a, octets[o].nope[k]);
  }
  if (ROPE && !RAW) ldmatrix(a, rope_row);
  if (ROPE && RAW) ldmatrix(m, rope_row);  // the second chunk goes unused
  UNROLL for (int i = 0; i < 2 && ROPE && RAW; ++i) widen_e4m3(m[i], a[i], a[i + 2]);
  UNROLL for (int o = 0; o < OCTETS; ++o) {
    if (ROPE && RAW) mma<true>(dots[o][0], a, octets[o].rope);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float dot = CHAINS == 1 ? dots[o][0][i] : dots[o][0][i] + dots[o][CHAINS - 1][i];
      logits[o][i] = FP8 ? dot * octets[o].nope_scale[i % 2] * (SCALED ? scales[i / 2] : 1) : dot;
    }
    const u32 (&rope)[2] = octets[o].rope;
    if constexpr (SPLIT_ROPE) {
      mma<false>(logits[o], a, {leading_bf16(rope[0]), leading_bf16(rope[1])});
      mma<false>(logits[o], a, {trailing_bf16(rope[0]), trailing_bf16(rope[1])});
    } else if (ROPE && !RAW) {
      mma<HALF>(logits[o], a, rope);
    }
  }
}

DEVICE void add_values(Octet (&octets)[OCTETS], u32 row, const u32 (&weights)[OCTETS][2]) {
  u32 m[4], a[4];
  UNROLL for (int k = 0; k < FRAGMENTS; ++k) {
    if (!FP8 || k % 2 == 0) ldmatrix_trans(m, row + (FP8 ? 16 : 32) * k);
    if constexpr (FP8) {
      UNROLL for (int i = 0; i < 2; ++i) widen_transposed_e4m3(m[k % 2 * 2 + i], a[2 * i], a[2 * i + 1]);
    } else {
      a[0] = m[0];
      a[1] = m[2];  // the 2 x 2 matrices are transposed too
      a[2] = m[1];
      a[3] = m[3];
    }
    UNROLL for (int o = 0; o < OCTETS; ++o) mma<F16_VALUES>(octets[o].sums[k], a, weights[o]);
  }
}

// This lane's addresses in its team's first stage. The compiler would rather work them out again for each tile.
struct Addresses {
  u32 row, rope_row, scale, logits[PARTS];  // logits[0] is its own part's

  DEVICE Addresses(Shared& s, int team, int part) {
    const u32 lane = threadIdx.x % 32, tile = shared_address(s.rings[team]);
    const u32 own = tile + lane % 16 * PITCH + lane / 16 * 16;  // for ldmatrix: row lane % 16, chunk lane / 16
    row = opaque(own + part * PART * (FP8 ? 1 : 2));
    rope_row = opaque(own + ROPE_AT + 16 * ROPE_BYTES * part);
    if (SCALED) scale = opaque(tile + lane / 4 * PITCH + SCALES_AT + 4 * part);
    UNROLL for (int i = 0; i < PARTS; ++i)
      logits[i] = opaque(shared_address(&s.teams[team].logits[0][part ^ i][0][lane]));
  }
};

DEVICE void attend_tile(Octet (&octets)[OCTETS], const Addresses& at, int team, int stage, u32 stored, float scale) {
  const u32 tile = stage * TILE * PITCH;
  auto exchanged = [&](int part, int octet) { return at.logits[part] + (stage * PARTS * OCTETS + octet) * 32 * 16; };
  KeyScales keys = {};
  float logits[OCTETS][4];
  UNROLL for (int key = 0; key < 2 && SCALED; ++key) {
    keys.scale[key] = *shared_pointer<float>(at.scale + tile + 8 * key * PITCH);
    const float floored = fmaxf(keys.scale[key], LEAST_SCALE);
    keys.log_scale[key] = log2_fast(floored);
    keys.inverse[key] = reciprocal(floored);
  }
  multiply_keys(octets, at.row + tile, at.rope_row + tile, keys.scale, logits);
  if (stored != 0xffff) {
    UNROLL for (int i = 0; i < 4 * OCTETS; ++i) {
      const u32 from_own_key = stored >> (threadIdx.x % 32 / 4);  // the lane's other key is 8 further on
      if (!((from_own_key >> (i / 2 % 2 * 8)) & 1)) logits[i / 4][i % 4] = NEG_INF;
    }
  }
  UNROLL for (int o = 0; o < OCTETS; ++o) {
    *shared_pointer<float4>(exchanged(0, o)) = {logits[o][0], logits[o][1], logits[o][2], logits[o][3]};
  }
  named_sync(1 + team, 32 * PARTS);
  u32 weights[OCTETS][2];
  UNROLL for (int o = 0; o < OCTETS; ++o) {
    UNROLL for (int other = 1; other < PARTS; ++other) {
      const float4 theirs = *shared_pointer<float4>(exchanged(other, o));
      logits[o][0] += theirs.x;
      logits[o][1] += theirs.y;
      logits[o][2] += theirs.z;
      logits[o][3] += theirs.w;
    }
    octets[o].weigh(logits[o], scale, keys, weights[o]);
  }
  add_values(octets, at.row + tile, weights);
}

DEVICE void consume(const Params& p, Shared& s, Octet (&octets)[OCTETS], int team_index, int part, int& phase) {
  Team& team = *shared_pointer<Team>(warp_uniform(shared_address(&s.teams[team_index])));
  const Split split(team_index);
  const Addresses addresses(s, team_index, part);
  for (int left = split.width(p) - split.first; left > 0; ++phase) {
    UNROLL for (int stage = 0; stage < STAGES && (LOOPED || left > 0); ++stage, left -= split.stride) {
      team.full[stage].wait(phase);
      const u32 stored = warp_uniform(team.stored[stage]);
      if (stored) attend_tile(octets, addresses, team_index, stage, stored, p.scale * LOG2_E);
      team.empty[stage].arrive();
    }
  }
}

// ---- The split-K reduction

DEVICE int strip_of(int octet, int h, int part) { return (8 * octet + threadIdx.x % 4 * 2 + h) * PARTS + part; }

DEVICE void save_softmax(Shared& s, const Octet (&octets)[OCTETS], int team, int part) {
  UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
    const Softmax own = {octets[i / 2].base[i % 2], lanes_sum<4, 16>(octets[i / 2].total[i % 2])};
    if (threadIdx.x % 32 < 4) s.of_team[team][strip_of(i / 2, i % 2, part)] = own;
  }
}

// Brings the sums to the block's common base first, so that merging the teams is plain adding.
DEVICE void save_sums(Shared& s, const Octet (&octets)[OCTETS], int team, int part) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
    const Octet& octet = octets[i / 2];
    const int h = i % 2, strip = strip_of(i / 2, h, part);
    Softmax all = {NO_BASE, 0};
    UNROLL for (int t = 0; t < TEAMS; ++t) all.base = fmaxf(all.base, s.of_team[t][strip].base);
    UNROLL for (int t = 0; t < TEAMS; ++t)
      all.total += s.of_team[t][strip].total * exp2_fast(s.of_team[t][strip].base - all.base);
    if (team == 0 && lane < 4) s.of_block[strip] = all;
    const float factor = exp2_fast(octet.base[h] - all.base);
    float* to = s.sums[team][strip / PARTS] + part * PART;
    UNROLL for (int k = 0; k < FRAGMENTS; ++k) {
      const float low = octet.sums[k][h] * factor, high = octet.sums[k][2 + h] * factor;
      if constexpr (FP8) {  // add_values made these two adjacent
        reinterpret_cast<float2*>(to)[8 * k + lane / 4] = {low, high};
      } else {
        to[16 * k + lane / 4] = low;
        to[16 * k + 8 + lane / 4] = high;
      }
    }
  }
}

DEVICE void add_scaled(float4& sum, float4 part, float factor) {
  sum = {fmaf(part.x, factor, sum.x), fmaf(part.y, factor, sum.y), fmaf(part.z, factor, sum.z),
         fmaf(part.w, factor, sum.w)};
}

DEVICE void write_strip(const Params& p, int token, int first_head, int strip, float4 sum, Softmax softmax) {
  const int lane = threadIdx.x % 32, head = first_head + strip / PARTS;
  if (head >= p.heads) return;
  const float factor = normaliser(p, head, softmax.base, softmax.total);
  u16* to = p.out + token * p.out_token_stride + head * p.out_head_stride + strip % PARTS * PART;
  reinterpret_cast<uint2*>(to)[lane] = {pack_output(sum.x * factor, sum.y * factor),
                                        pack_output(sum.z * factor, sum.w * factor)};
  if (strip % PARTS == 0 && lane == 0) write_lse(p, token, head, softmax.base, softmax.total);
}

// A warp takes a strip at a time. In a cluster, block `strip % blocks` finishes it.
DEVICE void merge(const Params& p, Shared& s, int token, int first_head, int warp) {
  const int lane = threadIdx.x % 32, blocks = cluster_size(), rank = cluster_rank();
  const float inverse = __fdividef(1, blocks);
  if (CLUSTERED) cluster_wait();  // every block has started
  UNROLL for (int first = 0; first < STRIPS; first += WARPS) {
    const int strip = first + warp;
    const int owner = strip - int((strip + 0.5f) * inverse) * blocks;  // strip % blocks, with no integer division
    if (strip >= STRIPS) break;
    float4 sum = {};
    UNROLL for (int team = 0; team < TEAMS; ++team) {
      add_scaled(sum, reinterpret_cast<float4*>(s.sums[team][strip / PARTS] + strip % PARTS * PART)[lane], 1);
    }
    if constexpr (CLUSTERED) {
      const DsmemPeer peer(owner, s.received);
      peer.send(s.their_sums[strip - owner + rank][lane], sum);
      if (lane == 0)
        peer.send(s.of_theirs[strip - owner + rank], {s.of_block[strip].base, s.of_block[strip].total});
    } else {
      write_strip(p, token, first_head, strip, sum, s.of_block[strip]);
    }
  }
  if (!CLUSTERED) return;
  s.received.receive(0);
  for (int first = warp * blocks; first + rank < STRIPS; first += WARPS * blocks) {
    const auto [their_base, their_total] = lane < blocks ? s.of_theirs[first + lane] : float2{NO_BASE, 0};
    const float base = lanes_max<1, 16>(their_base), factor = exp2_fast(their_base - base);
    float4 sum = {};
    UNROLL_BY(4) for (int block = 0; block < blocks; ++block) {
      add_scaled(sum, s.their_sums[first + block][lane], __shfl_sync(ALL_LANES, factor, block));
    }
    write_strip(p, token, first_head, first + rank, sum, {base, lanes_sum<1, 16>(their_total * factor)});
  }
}

// The block's tasks: at most 32, a grid apart.
struct Tasks {
  u32 turns = 1;  // a bit for each that is left
  int token, first_head;

  DEVICE explicit Tasks(const Params& p) {
    if (LOOPED) {
      const u32 own = blockIdx.x + threadIdx.x % 32 * gridDim.x;
      turns = __ballot_sync(ALL_LANES, own < int(p.rows) * head_blocks(p) && !is_served(p, own / head_blocks(p)));
    }
    find(p);
  }

  DEVICE void find(const Params& p) {
    const u32 task = LOOPED ? blockIdx.x + (__ffs(turns) - 1) * gridDim.x : cluster_index();
    token = task / head_blocks(p);
    first_head = task % head_blocks(p) * BLOCK_HEADS;
  }

  DEVICE bool advance(const Params& p) {
    if (!LOOPED || !(turns &= turns - 1)) return false;
    find(p);
    fence_async_proxy();  // the rings replace the sums again
    named_sync_across_branches(BETWEEN_TASKS, 32 * (WARPS + TEAMS));
    return true;
  }
};

DYNAMIC_SHARED(Shared);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attend_few_heads(const __grid_constant__ Params p) {
  Shared& s = dynamic_shared<Shared>();
  const int warp = warp_uniform(threadIdx.x / 32), team = warp / PARTS, part = warp % PARTS;
  if (threadIdx.x < TEAMS * STAGES) {
    Team& own = s.teams[threadIdx.x / STAGES];
    own.full[threadIdx.x % STAGES].init(1);
    own.empty[threadIdx.x % STAGES].init(32 * PARTS);
  }
  if (CLUSTERED && threadIdx.x == 32) {
    const int blocks = cluster_size(), own_strips = (STRIPS - 1 - cluster_rank()) / blocks + 1;
    s.received.init(1);
    s.received.arrive_expecting(own_strips * blocks * (4 * PART + sizeof(Softmax)));
  }
  if (threadIdx.x == 64) s.all_teams.init(32 * WARPS);
  Mbarrier::publish();
  __syncthreads();
  if (CLUSTERED) cluster_arrive();
  pdl_wait();
  pdl_launch_dependents();
  Tasks tasks(p);
  if (!tasks.turns || (!LOOPED && !CLUSTERED && is_served(p, tasks.token))) return;

  if (team < TEAMS) {
    if constexpr (BORROWS) raise_registers<152>();
    int phase = 0;
    do {
      const auto [turns, token, first_head] = tasks;
      const int own = LOOPED ? warp_uniform(warp) : warp, team = own / PARTS, part = own % PARTS;  // not hoisted
      check_step_slot(p, token);
      Octet octets[OCTETS];
      UNROLL for (int o = 0; o < OCTETS; ++o) octets[o].load(p, token, first_head + 8 * o, part);
      UNROLL for (int o = 0; o < OCTETS && FP8 && !HALF; ++o) octets[o].convert_to_f16();
      consume(p, s, octets, team, part, phase);
      save_softmax(s, octets, team, part);
      s.all_teams.arrive();
      s.all_teams.wait(0);  // the sums replace the rings
      save_sums(s, octets, team, part);
      s.all_teams.arrive();
      s.all_teams.wait(1);
      merge(p, s, token, first_head, own);
    } while (tasks.advance(p));
  } else {
    if constexpr (BORROWS) lower_registers<56>();
    Ring<STAGES> ring;
    if (part >= TEAMS) return;
    do produce(p, s, tasks.token, part, ring);
    while (tasks.advance(p));
  }
}
