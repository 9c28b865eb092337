// Thin wrappers of the PTX that the kernels use. NVRTC comes without CUDA's headers, so 16-bit floats are raw bits.
#pragma once
#include "constants.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NEG_INF __int_as_float(0xff800000)
#define QUIET_NAN __int_as_float(0x7fffffff)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xffffffffu;

// ---- Order among kernels and blocks

// Waits until the stream's previous kernel has ended and its writes are visible.
DEVICE void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// Lets the next kernel's blocks start and run up to their own await_predecessor.
DEVICE void admit_successor() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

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
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// The same shared variable in another block of the cluster.
template <class T> DEVICE T* in_block(T* own, int rank) {
  T* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(rank));
  return other;
}

DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// A value that the compiler may treat as equal in every lane.
DEVICE int warp_uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// ---- Shared memory and asynchronous copies

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Arrives once this thread's earlier copy16 calls have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Waits for the barrier's `phase`-th completion, counted from 0. Phase -1 has always completed.
  DEVICE void wait(int phase) {
    asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
                     shared_address(this)),
                 "r"(phase & 1)
                 : "memory");
  }
};

DEVICE void copy16(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
DEVICE void copy4(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

DEVICE void copy_bulk(u32 to, const void* from, int bytes, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(shared_address(&landed))
               : "memory");
}

// Orders ordinary shared-memory accesses with those of the tensor cores and the copy engine.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The offset of a 16-byte chunk in a tile of 128-byte rows, swizzled as wgmma reads it and free of bank conflicts.
DEVICE u32 swizzled(u32 row, u32 chunk) { return row * 128 + ((chunk ^ row) & 7) * 16; }

// ---- Numbers

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float bf16_low(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float bf16_high(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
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
// Four e4m3 values as two f16 pairs. This is exact.
DEVICE void widen_e4m3(u32 codes, u32& low, u32& high) {
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h; }"
      : "=r"(low), "=r"(high)
      : "r"(codes));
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

DEVICE void load_matrices(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}
DEVICE void load_matrices_transposed(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}
DEVICE void store_matrices(u32 row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m[0]), "r"(m[1]),
               "r"(m[2]), "r"(m[3])
               : "memory");
}
DEVICE u32 transpose_matrix(u32 m) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
  return m;
}

#define DEFINE_MMA(TYPE)                                                                                  \
  DEVICE void mma_##TYPE(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {                 \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #TYPE "." #TYPE ".f32"                                   \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                  \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                          \
  }
DEFINE_MMA(f16)
DEFINE_MMA(bf16)

// ---- Matrix instructions of a warpgroup

// Describes `swizzled` rows from `address` on. An operand with N innermost has its 64-column blocks `block_bytes` apart.
DEVICE u64 describe_tile(u32 address, u32 block_bytes = 16) {
  return u64(1 << 30 | 1024 >> 4) << 32 | (block_bytes >> 4 << 16 | (address & 0x3ffff) >> 4);
}
DEVICE u64 advance_tile(u64 descriptor, u32 bytes) {
  return descriptor >> 32 << 32 | (u32(descriptor) + (bytes >> 4));
}
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving uses of an accumulator across the point where wgmma takes or returns it.
template <int N> DEVICE void pin(float (&d)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <int REGISTERS> DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
