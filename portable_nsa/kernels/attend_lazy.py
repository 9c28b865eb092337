"""An online softmax that skips the work which most steps do not need. Logits are [heads, keys], and sums [dims, heads].

A head's base stays put until some weight would pass fp16, so the sums are seldom rescaled. That leaves weights 2^6 less
room below, which only rows of a narrow range can spare: raw fp8.
"""

import triton
import triton.language as tl

from . import attend_operands as operands

_PEAK = tl.constexpr(8)  # a head's largest weight is 2 ** this when its base moves
_LIMIT = tl.constexpr(15.9)  # and no weight passes 2 ** this


@triton.jit
def weigh(
    logits: tl.tensor, base: tl.tensor, totals: tl.tensor, sums: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tuple]:
    """A step's weights, the base that they are relative to, the totals with them, and the sums for them to join."""
    # As integers, positive floats keep their order, the maximum is cheaper, and no NaN hides another head's overflow.
    above = (logits - base[:, None]).to(tl.int32, bitcast=True)
    if tl.max(above) > tl.cast(_LIMIT, tl.int32, bitcast=True):
        moved = operands.raised(base, tl.reduce(logits, 1, operands.larger), _PEAK)
        decay, base, decayed = tl.exp2(base - moved), moved, ()
        for tile in tl.static_range(len(sums)):
            decayed += (sums[tile] * decay[None, :],)
        totals, sums = totals * decay[:, None], decayed
    weights = tl.exp2(logits - base[:, None])
    return weights, base, totals + weights, sums
