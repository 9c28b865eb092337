"""Widens a prefill's fp8 rows once, so that the kernel for many heads need not for each token that picks them."""

import torch
from torch import Tensor

from ....cache import Cache
from ....contract.formats import Layout
from ....contract.schedule import PlanLimits
from ....contract.tokens import Tokens
from ....ops import AttendCall, address
from ...shared import runs
from ..jit.program import Program
from ..jit.structs import Struct, strides
from ..jit.tokens import TOKENS, pack_tokens

PARAMS = Struct(
    "Params",
    """
    Tokens tokens;
    const u8* latent; i64 page_stride, row_stride, cache_slots;
    const int* rows; const int* offsets; const int* lengths; i64 runs;
    u16* copy;
    """,
    TOKENS,
)
# Rows whose widening takes an H100 well under what the copy saves a token of 2,048 picks: alone, and among neighbours.
_ROWS_ALONE, _ROWS_SHARED = 96, 4
_LEAST_HEADS = 48  # of all tokens, for each multiprocessor; with fewer, the launch costs what it saves
_PROMPT_TOKENS = 32  # of a request, on average
MOST_FP8_HEADS = 32  # with which a token that shares no rows is quicker on the fp8 ones
_ROW_BYTES = 1152
_BLOCKS = 8  # for each multiprocessor


def is_exact(cache: Layout, dtype: torch.dtype | None, power_of_two_scales: bool) -> bool:
    exact = cache.latent_format == "fp8_raw" or (cache.latent_format == "fp8" and power_of_two_scales)
    return exact and dtype == torch.bfloat16


def pays(call: AttendCall, units: int, alone: bool) -> bool:
    """Only the device knows the contexts, so the copy is judged, and sized, by the longest that the table allows.

    `alone` is whether tokens that share no rows read the copy too.
    """
    tokens, heads, limits = call.limit, call.out.shape[1], call.tokens.limits
    rows_each = _ROWS_ALONE * -(-heads // 64) * call.picks.shape[1] / 2048 if alone else _ROWS_SHARED
    return (
        is_exact(call.cache.layout, call.out.dtype, call.cache.power_of_two_scales)
        and not call.batch_invariant
        and tokens >= _PROMPT_TOKENS * limits.max_requests
        and tokens * min(heads, 16) >= _LEAST_HEADS * units
        and 0 < _most_rows(limits) <= min(tokens * rows_each, limits.workspace_bytes // _ROW_BYTES)
    )


def widen(program: Program, units: int, tokens: Tokens, cache: Cache) -> tuple[Tensor, Tensor]:
    """The copy, and for each token the row there of its position 0."""
    laid = runs.of(tokens, cache.num_slots)
    copy = tokens.slots.new_empty(_most_rows(tokens.limits) * _ROW_BYTES // 4)
    params = PARAMS.pack(
        tokens=pack_tokens(tokens),
        latent=address(cache.latent_pages),
        **strides(cache.latent_pages, "page_stride", "row_stride"),
        cache_slots=cache.num_slots,
        rows=address(laid.rows),
        offsets=address(laid.offsets),
        lengths=address(laid.lengths),
        runs=len(laid.rows),
        copy=address(copy),
    )
    program.launch(cache.device.index, _BLOCKS * units, params)
    return copy, laid.starts


def _most_rows(limits: PlanLimits) -> int:
    return limits.max_requests * limits.capacity
