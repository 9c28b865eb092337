"""Launches topk.cu."""

import functools
from collections.abc import Callable

from ....contract.tokens import Tokens
from ....devices.target import Target
from ....errors import InputError
from ....ops import Problem, TopkCall
from ..jit.program import Grid, Program, constants
from ..jit.structs import Struct
from ..jit.tokens import TOKENS, pack_tokens, token_constants
from . import tuning
from .relay import PassKernel

MAX_K = 2048
_MAX_WIDTH = 1 << 30
_PARAMS = Struct(
    "Params",
    """
    Tokens tokens;
    const float* scores; i64 row_stride, width;
    const int* lengths; i64 live_rows;
    int* out; i64 out_stride, rows, k;
    i64 cache_slots, first_token;
    """,
    TOKENS,
)
TOPK = PassKernel("topk", _PARAMS, {})


def objections(problem: Problem) -> list[str]:
    if problem.width > MAX_K:
        return [f"selects at most {MAX_K}, not {problem.width}"]
    trees = bool(problem.plan and problem.plan.trees)
    programs = (
        _program(problem.target.arch, settings, trees) for settings in (tuning.TOPK_FEW_ROWS, tuning.TOPK_MANY_ROWS)
    )
    return TOPK.build_failures(problem.plan if problem.packed else None, *programs)


@functools.cache
def _program(arch: str, settings: tuning.Topk, trees: bool) -> Program:
    limits = {"MAX_K": MAX_K, "MAX_CLUSTER": tuning.MAX_CLUSTER}
    return TOPK.direct.variant(arch, RELAYED=False, **limits, **constants(settings), **token_constants(trees=trees))


@functools.lru_cache(maxsize=4096)
def _choose(rows: int, trees: bool, in_passes: bool, target: Target, device: int) -> Grid:
    settings, most = tuning.topk(rows, target.units)
    kernel = _program(target.arch, settings, trees)
    cluster = kernel.largest_cluster(device, rows, most)
    if in_passes:  # most hold few of the rows, or none. Fewer sizes are fewer graphs in passes.py
        rows = min(1 << (rows - 1).bit_length(), settings.blocks * target.units // cluster)
    return Grid(kernel, cluster * rows, cluster)


def prepare(target: Target, call: TopkCall) -> tuple[Grid, Callable[..., bytes]]:
    """What all passes share: the grid, and a packer of the parameters, which takes the addresses."""
    scores, out, tokens = call.scores, call.out, call.tokens
    (rows, k), device = out.shape, out.get_device()
    if tokens is None or call.pass_index is None:
        stride, width, in_passes = scores.stride(0), scores.shape[1], False
        if width > _MAX_WIDTH:
            raise InputError(f"scores: expected at most {_MAX_WIDTH} columns, got {width}")
    else:
        stride, width, in_passes = 0, tokens.limits.capacity, tokens.limits.schedule.passes > 1
    pack_params = _PARAMS.packer(
        *("tokens", "scores", "lengths", "out"),
        row_stride=stride,
        width=width,
        live_rows=call.lengths.numel(),
        out_stride=out.stride(0),
        rows=rows,
        k=k,
        cache_slots=call.cache_slots,
        first_token=call.first_token,
    )

    def pack(tokens: Tokens | None, *addresses: int) -> bytes:
        return pack_params(b"" if tokens is None else pack_tokens(tokens), *addresses)

    return _choose(rows, tokens is not None and tokens.limits.trees, in_passes, target, device), pack


def run(target: Target, call: TopkCall) -> None:
    (kernel, blocks, cluster), pack = prepare(target, call)
    params = pack(call.tokens, call.scores.data_ptr(), call.lengths.data_ptr(), call.out.data_ptr())
    index = -1 if call.tokens is None or call.pass_index is None else call.pass_index
    kernel.launch(call.out.get_device(), blocks, TOPK.pack_pass(params, index), cluster)
