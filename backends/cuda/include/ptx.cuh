// Thin wrappers of the PTX that the kernels use. NVRTC comes without CUDA's headers, so 16-bit floats are raw bits.
#pragma once
#include "constants.cuh"

#define DEVICE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define NEG_INF __int_as_float(0xff800000)
#define QUIET_NAN __int_as_float(0x7fffffff)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

template <bool FIRST, class A, class B> struct Choice {
  using type = A;
};
template <class A, class B> struct Choice<false, A, B> {
  using type = B;
};
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::type;

constexpr u32 ALL_LANES = 0xffffffffu;

// ---- Programmatic dependent launch (PDL), which starts a kernel before the stream's previous one has ended

// Waits until the stream's previous kernel has ended and its writes are visible.
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// Lets the next kernel's blocks start and run up to their own pdl_wait.
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// For a block with no work. One still waits, because a kernel's end must imply its predecessor's.
DEVICE void pdl_exit() {
  pdl_launch_dependents();
  if (blockIdx.x == 0 && threadIdx.x == 0) pdl_wait();
}

// ---- Blocks, clusters and warps

DEVICE int sm_count() {
  int count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}
DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
DEVICE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}
DEVICE int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}
DEVICE int cluster_count() {
  int count;
  asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
  return count;
}
// Once this has been waited for, every block has started and its published barriers can be used.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// Among the threads that have not ended. What each wrote to shared memory before it, the others can read afterwards.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// The same object in the shared memory of the cluster's block `rank`.
template <class T> DEVICE const T& in_block(const T& own, int rank) {
  const T* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(&own), "r"(rank));
  return *theirs;
}

// All `threads` must reach the same instruction, so not from two branches that each inline the call.
DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
// Without that rule. It costs registers where the compiler cannot tell that a warp has converged.
DEVICE void named_sync_across_branches(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// named_sync, which also says whether any thread's `own` is true.
DEVICE bool named_any(int id, int threads, bool own) {
  int any;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(id), "r"(threads), "r"(int(own))
               : "memory");
  return __any_sync(ALL_LANES, any);  // or the compiler would take a branch on it to be divergent
}

// True in one lane of the warp. Knowing that, the compiler issues a TMA copy without a loop over the lanes.
DEVICE bool elect_one() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// A value that the compiler may treat as equal in every lane.
DEVICE int warp_uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// A warp_uniform value, which this also moves out of the thread's own registers.
DEVICE u32 in_uniform_register(u32 value) { return __reduce_max_sync(ALL_LANES, value); }

// The assembler moves no instruction across this signal to a performance counter.
DEVICE void scheduling_barrier() { asm volatile("pmevent 0;" ::: "memory"); }

// The same value, which the compiler must now keep in a register.
DEVICE u32 opaque(u32 value) { return __shfl_sync(ALL_LANES, value, threadIdx.x); }

// ---- Shared memory and asynchronous copies

// CUDA 12 allows only 48 KB of static shared memory, so a block's is one dynamic struct. The launcher reads its size
// from the name of the empty kernel that DYNAMIC_SHARED instantiates.
template <int BYTES> __global__ void shared_bytes() {}
#define DYNAMIC_SHARED(TYPE) template __global__ void shared_bytes<sizeof(TYPE)>()
template <class T> DEVICE T& dynamic_shared() {
  extern __shared__ __align__(1024) u8 memory[];
  return *reinterpret_cast<T*>(memory);
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class T> DEVICE T* shared_pointer(u32 address) { return static_cast<T*>(__cvta_shared_to_generic(address)); }

struct Mbarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  // After init, for TMA and for other blocks.
  DEVICE static void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's earlier cp.async copies have landed.
  DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // `wait`, for what other blocks have sent through DSMEM.
  DEVICE void receive(int phase) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], %1;"
        "  @!done bra AGAIN; }"
        :
        : "r"(shared_address(this)), "r"(phase & 1)
        : "memory");
  }
  // Whether `wait` would return at once.
  DEVICE bool has_completed(int phase) {
    int done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(phase & 1)
                 : "memory");
    return done;
  }
  // Waits for the barrier's `phase`-th completion, counted from 0. Phase -1 has always completed.
  DEVICE void wait(int phase) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
            shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }
};

// Another block of the cluster, through distributed shared memory (DSMEM). What is sent to it counts towards a barrier
// there, which spares both sides a fence.
struct DsmemPeer {
  u32 offset, landed;

  DEVICE DsmemPeer(int rank, Mbarrier& own) {
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(landed) : "r"(shared_address(&own)), "r"(rank));
    offset = landed - shared_address(&own);
  }

#define SEND(TYPE, OPERANDS, ...)                                                                        \
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes" TYPE " [%0], " OPERANDS ", [%1];" \
               :                                                                                         \
               : "r"(shared_address(&to) + offset), "r"(landed), __VA_ARGS__                             \
               : "memory")
  // `to` is this block's own copy of the variable.
  DEVICE void send(int& to, int x) const { SEND(".b32", "%2", "r"(x)); }
  DEVICE void send(uint2& to, uint2 v) const { SEND(".v2.b32", "{%2, %3}", "r"(v.x), "r"(v.y)); }
  DEVICE void send(float2& to, float2 v) const { SEND(".v2.f32", "{%2, %3}", "f"(v.x), "f"(v.y)); }
  DEVICE void send(float4& to, float4 v) const {
    SEND(".v4.f32", "{%2, %3, %4, %5}", "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
  }
};

// Data that is read once leaves L2 first, which keeps the scores there until top-k reads them.
template <bool ONCE> DEVICE u64 cache_policy() {
  u64 policy;
  if (ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}
DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
// TMA does this for one lane after another. The address and the size are multiples of 16.
DEVICE void prefetch_bytes(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
// Drops 128 aligned bytes from L2 unwritten. Their values are then undefined.
DEVICE void discard_line(const void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

DEVICE void cp_async16(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
// Zeros take no read.
DEVICE void cp_async16_or_zeros(u32 to, const void* from, bool zeros) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(zeros ? 0 : 16) : "memory");
}
DEVICE void cp_async4(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
// Makes a group of this thread's copies since the last. Waiting leaves the latest PENDING groups in flight.
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The tensor memory accelerator (TMA) copies for one thread, and counts the bytes towards `landed`. With
// shared::cluster as the destination, sm_120 would make a system call for each copy.
DEVICE void tma_copy(u32 to, const void* from, int bytes, Mbarrier& landed) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(shared_address(&landed))
               : "memory");
}
// A policy slows copies that hit L2, even where it is the normal one.
DEVICE void tma_copy(u32 to, const void* from, int bytes, Mbarrier& landed, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}

DEVICE void tma_store(void* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               :
               : "l"(to), "r"(from), "r"(bytes)
               : "memory");
}
// Until this thread's stores have read their shared memory.
DEVICE void tma_wait_until_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// A TMA descriptor: the driver's description of a tensor, and of the tile that one copy takes from it.
struct __align__(64) TensorMap {
  u8 bytes[128];

  // One in global memory needs these: after it is written, and in each block before it is used.
  DEVICE static void release() { asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory"); }
  DEVICE void acquire() const {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(this) : "memory");
  }
  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
  DEVICE void tma_copy_tile(u32 to, int x, int y, int z, Mbarrier& landed, u64 policy) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;"
        :
        : "r"(to), "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(&landed)), "l"(policy)
        : "memory");
  }
};

// A place in a pipeline's ring of stages. A producer waits for `empty` at phase - 1, a consumer for `full` at phase.
template <int STAGES> struct Ring {
  int stage = 0, phase = 0;

  DEVICE void advance() {
    if (++stage != STAGES) return;
    stage = 0;
    ++phase;
  }
};

// Unlike an `if`, this never becomes a branch.
DEVICE void store_if(bool wanted, float* to, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(int(wanted)), "l"(to),
               "f"(value)
               : "memory");
}

// Orders ordinary shared-memory accesses with those of the tensor cores and TMA. An mbarrier does not: an arrival can
// overtake a load. So a ring that TMA refills needs this, unless its readers use all that they load before they arrive.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The offset of a 16-byte chunk among 128-byte rows, swizzled as wgmma reads it and free of bank conflicts.
DEVICE u32 swizzled(u32 row, u32 chunk) { return row * 128 + ((chunk ^ row) & 7) * 16; }

// ---- Numbers

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float log2_fast(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Unlike fmaxf, these keep NaN.
DEVICE float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
DEVICE float relu(float x) { return max_or_nan(x, 0); }
// Exact for a power of two.
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float bf16_low(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float bf16_high(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
DEVICE float f16_low(u32 pair) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(pair)));
  return x;
}
DEVICE float f16_high(u32 pair) { return f16_low(pair >> 16); }
// Of two bf16 pairs, with any signs. NaN is passed over.
DEVICE u32 largest_magnitudes(u32 a, u32 b) {
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 multiply_f16(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 multiply_bf16(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
// Four e4m3 values as two f16 pairs. This is exact.
DEVICE void widen_e4m3(u32 codes, u32& low, u32& high) {
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h; }"
      : "=r"(low), "=r"(high)
      : "r"(codes));
}
// The same after ldmatrix_trans, which moves byte pairs. Regrouped, an MMA's rows r and r + 8 are values 2r and 2r + 1.
DEVICE void widen_transposed_e4m3(u32 codes, u32& low, u32& high) {
  widen_e4m3(__byte_perm(codes, 0, 0x3120), low, high);
}
// Eight e4m3 values times `scale`, which is exact if that is a power of two.
DEVICE uint4 e4m3_to_bf16(u32 first, u32 second, float scale) {
  auto scaled = [&](u32 pair) { return pack_bf16(f16_low(pair) * scale, f16_high(pair) * scale); };
  uint4 v;
  widen_e4m3(first, v.x, v.y);
  widen_e4m3(second, v.z, v.w);
  return {scaled(v.x), scaled(v.y), scaled(v.z), scaled(v.w)};
}
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 codes;
  asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
      "  mov.b32 %0, {l, h}; }"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
}

// Reductions over the lanes whose numbers differ only in the bits FIRST, 2 * FIRST, ... LAST.
template <int FIRST, int LAST> DEVICE float lanes_max(float x) {
  UNROLL for (int bit = FIRST; bit <= LAST; bit *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, bit));
  return x;
}
template <int FIRST, int LAST> DEVICE float lanes_sum(float x) {
  UNROLL for (int bit = FIRST; bit <= LAST; bit *= 2) x += __shfl_xor_sync(ALL_LANES, x, bit);
  return x;
}

// ---- Matrix instructions of one warp

DEVICE void ldmatrix(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}
DEVICE void ldmatrix_trans(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}
DEVICE void stmatrix(u32 row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m[0]), "r"(m[1]),
               "r"(m[2]), "r"(m[3])
               : "memory");
}
DEVICE u32 movmatrix_trans(u32 m) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
  return m;
}

#define MMA(TYPE)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE             \
      ".f32"                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
template <bool F16> DEVICE void mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if (F16) MMA("f16");
  else MMA("bf16");
}

// ---- Matrix instructions of a warpgroup

// Describes `swizzled` rows from `address` on. An operand with N innermost has its 64-column panels `panel_bytes`
// apart. The fields: 128-byte swizzle and 1024 bytes for 8 rows; then that distance and the address, in 16 bytes.
DEVICE u64 wgmma_descriptor(u32 address, u32 panel_bytes = 16) {
  return u64(1 << 30 | 1024 >> 4) << 32 | (panel_bytes >> 4 << 16 | (address & 0x3ffff) >> 4);
}
// Describes unswizzled blocks of 8 x 8 values with N innermost. Those of a column follow each other.
DEVICE u64 wgmma_block_descriptor(u32 address, u32 column_bytes) {
  return u64(column_bytes >> 4) << 32 | (128 >> 4 << 16 | (address & 0x3ffff) >> 4);
}
// In 64 bits this is one instruction for each MMA. A change to the low half alone compiles to three.
DEVICE u64 wgmma_advance(u64 operand, u32 bytes) { return operand + (bytes >> 4); }
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving uses of an accumulator across the point where wgmma takes or returns it.
template <int N> DEVICE void pin(float (&d)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
// Warp specialisation: a warpgroup takes the registers that another gives up.
template <int REGISTERS> DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
