"""aiter's sparse attention: in Gluon where this aiter has that, and in assembly. Both take one flat list of slots."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...contract.tokens import Tokens
from ...devices.target import Target
from ...kernels.launch import launchable
from ...ops import AttendCall, Kernel, Problem
from ..shared import attend as shared
from ..shared import vendor

_FEW_HEADS = 16  # both cards have assembly for this many heads and for MOST_HEADS, in bf16 and in fp8
_MOST_TOKENS = 2048  # in one call, so that offsets into its partial outputs fit 32 bits
_MOST_SPLITS, _LEAST_SPLIT = 8, 128  # with 16 splits the assembly is reported to return NaN at random on gfx950
_BLOCK = tl.constexpr(1024)
_FIRST_GLUON_CARDS = ("gfx950",)  # before its module listed any


def gluon_serves(module: ModuleType, target: Target) -> bool:
    return target.arch in getattr(module, "SUPPORTED_ARCHS", _FIRST_GLUON_CARDS)


def gluon(module: ModuleType, target: Target) -> Kernel:
    """It widens fp8 rows to bf16, and leaves the queries as they are."""
    cards = {"fp8": "FP8_ARCHS", "fp8_raw": "FP8_SCALAR_ARCHS"}
    formats = [name for name, listed in cards.items() if target.arch in getattr(module, listed, _FIRST_GLUON_CARDS)]
    run = functools.partial(_attend_in_gluon, module.sparse_mla_fwd)
    return Kernel(run, shared.flat_objections, shared.exact_in_bf16, latent_formats=("plain", *formats))


def assembly(decode: Callable[..., Any], target: Target, fp8_queries: bool) -> Kernel:
    run = functools.partial(_attend_in_assembly, decode, target.units)
    return shared.kernel(run, functools.partial(_assembly_objections, fp8_queries), fp8_queries)


def _assembly_objections(fp8_queries: bool, problem: Problem) -> list[str]:
    assert problem.placement
    near = "latent" not in problem.placement.far, "needs latent rows within 2 GiB, as its offsets are 32-bit"
    return shared.objections(fp8_queries, problem) + vendor.unmet([near])


def _constants(tokens: Tokens, width: int) -> tuple[Tensor, ...]:
    """Where lists of this width start, and a scale of 1."""
    stop, slots = (min(tokens.limits.max_tokens, _MOST_TOKENS) + 1) * width, tokens.slots
    return torch.arange(0, stop, width, dtype=torch.int32, device=slots.device), slots.new_ones(1, dtype=torch.float32)


def _attend_in_gluon(attend: Callable[..., tuple[Tensor, Tensor]], call: AttendCall) -> None:
    heads, width, raw = call.out.shape[1], call.picks.shape[1], call.cache.layout.latent_format == "fp8_raw"
    starts, unit_scale = call.tokens.memo.get(call.tokens, _constants, width)
    for which in vendor.chunks(call.limit, _MOST_TOKENS):
        staged, out = shared.stage(call, which, heads, width), shared.destination(call, which, heads)
        # Its lse would include a sink, so `deliver` applies that.
        _, lse = attend(
            *(staged.q, shared.rows(call), starts[: len(out) + 1], staged.rows.view(-1), call.scale),
            kv_scale=unit_scale if raw else None,
            has_invalid=True,
            out=out,
            return_lse=True,
        )
        shared.deliver(call, which, out, lse=lse)


def _attend_in_assembly(decode: Callable[..., Any], units: int, call: AttendCall) -> None:
    """Sparsity is a page size of 1."""
    rows, width = shared.rows(call).view(-1, 1, 1, shared.NOPE + shared.ROPE), call.picks.shape[1]
    heads, bf16 = _FEW_HEADS if call.out.shape[1] <= _FEW_HEADS else shared.MOST_HEADS, rows.dtype == torch.bfloat16
    # In fp8, aiter allows no more splits than a list has blocks, and only the device knows the lists' lengths.
    most_splits = min(width // _LEAST_SPLIT, _MOST_SPLITS) if bf16 else 1
    for which in vendor.chunks(call.limit, _MOST_TOKENS):
        staged = shared.stage(call, which, heads, width, dtype=rows.dtype, compact=True)
        out, count, new = shared.destination(call, which, heads), len(staged.q), staged.rows.new_empty
        # Left to aiter, the splits' offsets would come from a cache that can free them under a captured graph.
        splits = max(1, min(units // count, most_splits))
        slots, ones, unit_scale = new(count * width), new(count), None if bf16 else new(1, dtype=torch.float32)
        starts, sequences, split_starts = (new(count + 1) for _ in range(3))
        _join[(count + 1,)](
            *(staged.rows, width, staged.lengths, slots, starts, sequences, split_starts, splits, ones, unit_scale)
        )
        decode(
            *(staged.q, rows, out, sequences, starts, slots, ones),
            max_seqlen_q=1,
            sm_scale=call.scale,
            num_kv_splits=splits,
            num_kv_splits_indptr=split_starts,
            q_scale=unit_scale,
            kv_scale=unit_scale,
        )
        shared.deliver(call, which, out, counts=staged.counts)


@launchable()
def _join(
    lists: tl.tensor,
    width: tl.int32,
    lengths: tl.tensor,
    slots_out: tl.tensor,
    starts_out: tl.tensor,
    sequences_out: tl.tensor,
    split_starts_out: tl.tensor,
    splits: tl.int32,
    ones_out: tl.tensor,
    scale_out: tl.tensor,
) -> None:
    """A program appends one token's list to those before it, and writes its entry of each array. The last ends them."""
    token, lanes, start = tl.program_id(0), tl.arange(0, _BLOCK), 0
    for first in range(0, token, _BLOCK):
        start += tl.sum(tl.load(lengths + first + lanes, first + lanes < token, 0))
    tl.store(starts_out + token, start)
    tl.store(sequences_out + token, token)
    tl.store(split_starts_out + token, token * splits)
    if token < tl.num_programs(0) - 1:
        tl.store(ones_out + token, 1)
        length = tl.load(lengths + token)
        for first in range(0, length, _BLOCK):
            column = first + lanes
            tl.store(
                slots_out + start + column, tl.load(lists + token * width + column, column < length), column < length
            )
    elif scale_out is not None:
        tl.store(scale_out, 1.0)
