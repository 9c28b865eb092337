"""Decides whether neighbouring tokens try to share the rows that they pick, and sizes their lists (unions.cuh)."""

from typing import NamedTuple

from ....ops import AttendCall

SPAN, MOST_ROWS = 16384, 12288  # past that context, neighbours' picks overlap too little
_TILE = 64
_LEAST_TOKENS = 3  # for each multiprocessor; fewer are quicker one by one
# By the latent format and a group's tokens: the listed rows that take an H100 as long as one token's pick takes alone.
_WORTH = {"fp8": {8: 0.44, 4: 0.68, 2: 1.0}, "plain": {8: 0.85, 4: 1.0, 2: 1.0}}
_WORTH["fp8_raw"] = _WORTH["fp8"]
_WIDENED_GAIN = 1.2  # listed rows of a widened copy are that much quicker


class Unions(NamedTuple):
    tokens: int = 1  # of a group
    rows: int = 0  # the most in its list
    worth: float = 0.0

    @property
    def words(self) -> int:
        """The int32 of scratch for each group."""
        return 4 + self.rows + self.rows // 4


def group_tokens(heads: int, latent_format: str | None) -> int:
    """Those whose heads fill a block's 64, or 1 where tokens share no rows."""
    return 64 // max(8, 1 << (heads - 1).bit_length()) if heads <= 32 and latent_format in _WORTH else 1


def is_large(tokens: int, requests: int, units: int) -> bool:
    return tokens >= _LEAST_TOKENS * units and tokens > requests


def plan(call: AttendCall, units: int, widened: bool) -> Unions | None:
    latent_format = call.cache.layout.latent_format
    tokens = group_tokens(call.out.shape[1], latent_format)
    # A group may be written and then declined, by when attention in place would have lost its queries.
    in_place = call.out.data_ptr() == call.q_nope.data_ptr()
    if (
        tokens == 1
        or call.batch_invariant
        or in_place
        or not is_large(call.limit, call.tokens.limits.max_requests, units)
    ):
        return None
    assert latent_format
    worth = min(1.0, _WORTH[latent_format][tokens] * (_WIDENED_GAIN if widened else 1))
    rows = min(MOST_ROWS, -(-int(worth * tokens * call.picks.shape[1]) // _TILE) * _TILE)
    return Unions(tokens, rows, worth)
