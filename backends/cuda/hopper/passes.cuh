// The argument of a kernel that runs once for each pass. In the graph of passes.py, a mailbox relays its Params.
#pragma once
#include "ptx.cuh"

template <class Params> struct Pass {
  typename Either<RELAYED, const Params*, Params>::type given;
  i64 index;

  DEVICE const Params& params() const {
    if constexpr (RELAYED) return *given;
    else return given;
  }
};
