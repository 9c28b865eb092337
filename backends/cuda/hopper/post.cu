// Copies its argument to a mailbox, for the kernels of a graph to read. A thread takes 8 bytes.
#include "params.cuh"

extern "C" __global__ void __launch_bounds__(sizeof(Params::words) / 8) post(const __grid_constant__ Params p) {
  pdl_wait();
  p.mailbox[threadIdx.x] = p.words[threadIdx.x];
  TensorMap::release();
}
