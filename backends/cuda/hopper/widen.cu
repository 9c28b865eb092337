// Copies a prefill's contexts end to end in bf16, which is exact for fp8 rows with no scales, or powers of two.
//
// A warp takes one row at a time, and a lane 16 of its values. shared/runs.py lays the contexts out. A row outside the
// cache is skipped, since attention never reads it. There are no barriers. Generated constants: those of tokens.cuh, and
//   RAW  whether rows are all fp8, without scales    ROPE  rotary values in a row    PAGE  slots in a cache page
#include "tokens.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, DIM = 512;

// The last run that starts at or before a row of the copy.
DEVICE int run_of(const Params& p, int index) {
  int low = 0, high = p.runs - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (p.offsets[middle] <= index) low = middle;
    else high = middle - 1;
  }
  return low;
}

extern "C" __global__ void __launch_bounds__(THREADS) widen(const __grid_constant__ Params p) {
  pdl_wait();
  pdl_launch_dependents();
  const int lane = threadIdx.x % 32, total = p.offsets[p.runs - 1] + p.lengths[p.runs - 1];
  for (int index = blockIdx.x * WARPS + threadIdx.x / 32; index < total; index += gridDim.x * WARPS) {
    const int run = run_of(p, index);
    const u32 position = index - p.offsets[run];
    const Entry entry = p.tokens.table[p.rows[run] * p.tokens.table_stride + position / TABLE_PAGE];
    if (entry < 0 || entry >= int(p.cache_slots) / TABLE_PAGE) continue;
    const u32 slot = u32(entry) * TABLE_PAGE + position % TABLE_PAGE;
    const u8* row = p.latent + slot / PAGE * p.page_stride + slot % PAGE * p.row_stride;
    const uint4 codes = reinterpret_cast<const uint4*>(row)[lane];
    const float scale = RAW ? 1 : reinterpret_cast<const float*>(row + DIM)[lane / 8];
    uint4* to = reinterpret_cast<uint4*>(p.copy + i64(index) * (DIM + ROPE));
    if (!RAW && lane < ROPE / 8) to[DIM / 8 + lane] = reinterpret_cast<const uint4*>(row + DIM + 16)[lane];
    if (RAW && lane < ROPE / 8) {
      const uint2 eight = reinterpret_cast<const uint2*>(row + DIM)[lane];
      to[DIM / 8 + lane] = e4m3_to_bf16(eight.x, eight.y, 1);
    }
    to[2 * lane] = e4m3_to_bf16(codes.x, codes.y, scale);
    to[2 * lane + 1] = e4m3_to_bf16(codes.z, codes.w, scale);
  }
}
