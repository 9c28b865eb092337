"""Launches topk.cu."""

import functools
import struct
from collections.abc import Callable

from portable_nsa.errors import InputError
from portable_nsa.ops import Problem, TopkCall
from portable_nsa.tokens import Tokens

from . import support, tuning
from .launch import TOKENS, Grid, Program, constants, pack_tokens, program

MAX_K = 2048
_MAX_WIDTH = 1 << 30
PARAMS = struct.Struct(f"{TOKENS}11q")
PASS = struct.Struct(f"{PARAMS.size}sq")


def objections(problem: Problem) -> list[str]:
    if problem.width > MAX_K:
        return [f"selects at most {MAX_K}, not {problem.width}"]
    trees = bool(problem.plan and problem.plan.trees)
    programs = (_program(settings, trees) for settings in (tuning.TOPK_FEW_ROWS, tuning.TOPK_MANY_ROWS))
    return support.pass_compilation(problem.plan if problem.packed else None, *programs)


@functools.cache
def _program(settings: tuning.Topk, trees: bool) -> Program:
    no_table = support.table_constants(None) | {"TREES": trees}
    limits = {"MAX_K": MAX_K, "MAX_CLUSTER": tuning.MAX_CLUSTER}
    return program("topk", RELAYED=False, **limits, **constants(settings), **no_table)


@functools.lru_cache(maxsize=4096)
def _choose(rows: int, trees: bool, in_passes: bool, units: int, device: int) -> Grid:
    settings, most = tuning.topk(rows, units)
    kernel = _program(settings, trees)
    cluster = kernel.largest_cluster(device, rows, most)
    if in_passes:  # most hold few of the rows, or none. Fewer sizes are fewer graphs in passes.py
        rows = min(1 << (rows - 1).bit_length(), settings.blocks * units // cluster)
    return Grid(kernel, cluster * rows, cluster)


def prepare(units: int, call: TopkCall) -> tuple[Grid, Callable[..., bytes]]:
    """What all passes share: the grid, and a packer of the parameters, which takes the addresses."""
    scores, lengths, out, tokens, cache_slots, first_token, pass_index = call
    (rows, k), device = out.shape, out.get_device()
    if tokens is None or pass_index is None:
        stride, width, in_passes = scores.stride(0), scores.shape[1], False
        if width > _MAX_WIDTH:
            raise InputError(f"scores: expected at most {_MAX_WIDTH} columns, got {width}")
    else:
        stride, width, in_passes = 0, tokens.shape.capacity, tokens.shape.schedule.passes > 1
    live_rows, out_sizes = lengths.numel(), (out.stride(0), rows, k, cache_slots, first_token)

    def pack(tokens: Tokens | None, scores: int, lengths: int, out: int) -> bytes:
        facts = b"" if tokens is None else pack_tokens(tokens)
        return PARAMS.pack(facts, scores, stride, width, lengths, live_rows, out, *out_sizes)

    return _choose(rows, tokens is not None and tokens.shape.trees, in_passes, units, device), pack


def run(units: int, call: TopkCall) -> None:
    (kernel, blocks, cluster), pack = prepare(units, call)
    params = pack(call.tokens, call.scores.data_ptr(), call.lengths.data_ptr(), call.out.data_ptr())
    index = -1 if call.tokens is None or call.pass_index is None else call.pass_index
    kernel.launch(call.out.get_device(), blocks, PASS.pack(params, index), cluster)
