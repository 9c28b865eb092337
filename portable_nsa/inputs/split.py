"""Where two-batch overlap cuts a step. Plain arithmetic on lengths that the host knows."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Cut(NamedTuple):
    token: int
    first_stop: int  # the first half holds the requests before this one
    second_start: int  # the second half holds the requests from this one on; less than first_stop if one is shared


def balanced(new_lens: Sequence[int], threshold: float) -> Cut:
    """The most even request boundary, or the middle token if that leaves a half less than `threshold` of the step."""
    starts = list(accumulate(new_lens, initial=0))
    total = starts[-1]
    request = min(reversed(range(1, len(new_lens))), key=lambda r: abs(2 * starts[r] - total), default=0)
    boundary = Cut(starts[request], request, request)
    if threshold * total <= boundary.token <= (1 - threshold) * total:
        return boundary
    middle = total // 2
    shared = bisect_right(starts, middle) - 1
    # A first half with more requests than tokens would be mostly empty requests.
    return boundary if shared + 1 > middle else Cut(middle, shared + 1, shared)


def at_token(new_lens: Sequence[int], token: int) -> Cut:
    """The cut before `token`. A token past the last request's is padding, and leaves the second half no request."""
    starts = list(accumulate(new_lens, initial=0))
    stop = min(bisect_left(starts, token), len(new_lens))
    return Cut(token, stop, stop - 1 if starts[stop] > token else stop)
