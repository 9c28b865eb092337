// Beside a row of at least `long_row` packed scores, scoring keeps the maximum of each run of them. The best k scores lie
// in the k runs with the best maxima, ties to the lower in both, so top-k reads no others. Generated constants:
//   MAXIMA  whether any row may have them    SCORE_RUN  scores in a run
#pragma once
#include "params.cuh"

// That of the run which starts at `score`. The maxima lie in the scores' order, after the `scratch` that those fill.
DEVICE float* maximum_of(const Params& p, const float* score) {
  return reinterpret_cast<float*>(u64(p.scores + p.scratch) + (u64(score) - u64(p.scores)) / SCORE_RUN);
}
