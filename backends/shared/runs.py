"""Lays a prefill's contexts end to end, for kernels that read a copy of them and no table."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...contract.tokens import Tokens


class Runs(NamedTuple):
    """A run is consecutive tokens with one row of the table. The copy needs `max_requests` whole rows at most."""

    rows: Tensor  # [max_requests + 1]: each run's row of the table
    offsets: Tensor  # where its context starts in the copy
    lengths: Tensor
    starts: Tensor  # [max_tokens]: the offset of each token's run
    stops: Tensor  # where its positions end: after one if it needs none, since an empty range is often fatal


def of(tokens: Tokens, cache_slots: int, least_position: int = 0) -> Runs:
    """Only the live tokens from `least_position` on need their context."""
    return Runs(*tokens.memo.get(tokens, _derive, cache_slots, least_position))


def _derive(tokens: Tokens, cache_slots: int, least_position: int) -> tuple[Tensor, ...]:
    rows, requests = tokens.rows, tokens.limits.max_requests
    needed = tokens.visible * (
        (tokens.slots >= 0) & (tokens.slots < cache_slots) & (tokens.positions >= least_position)
    )
    # Padding after the last request may be one run more.
    run = (rows.diff(prepend=rows[:1]) != 0).cumsum(0).clamp_(max=requests)
    run_rows = rows.new_zeros(requests + 1).scatter_reduce_(0, run, rows, "amax")
    lengths = rows.new_zeros(requests + 1).scatter_reduce_(0, run, needed, "amax")
    offsets = lengths.cumsum(0, dtype=torch.int32) - lengths
    starts = offsets[run].clamp_(max=requests * tokens.limits.capacity - 1)
    return run_rows, offsets, lengths, starts, starts + needed.clamp(min=1)
