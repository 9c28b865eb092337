"""Launches topk.cu."""

import functools

from portable_nsa.ops import Problem, TopkCall

from . import support, tuning
from .launch import NO_TOKENS, Program, constants, pack, pack_tokens, program

MAX_K = 2048
_MAX_WIDTH = 1 << 30


def objections(problem: Problem) -> list[str]:
    if problem.width > MAX_K:
        return [f"selects at most {MAX_K}, not {problem.width}"]
    trees = bool(problem.plan and problem.plan.trees)
    return support.compilation(
        *(_program(settings, trees) for settings in (tuning.TOPK_FEW_ROWS, tuning.TOPK_MANY_ROWS))
    )


@functools.cache
def _program(settings: tuning.Topk, trees: bool) -> Program:
    no_table = support.table_constants(None) | {"TREES": trees}
    return program("topk", MAX_K=MAX_K, MAX_CLUSTER=tuning.MAX_CLUSTER, **constants(settings), **no_table)


def run(units: int, call: TopkCall) -> None:
    scores, out, tokens = call.scores, call.out, call.tokens
    rows, k = out.shape
    settings, cluster = tuning.topk(rows, units)
    clusters = rows
    if call.pass_index is None:
        layout, pass_index = (scores.stride(0), min(scores.shape[1], _MAX_WIDTH)), -1
    else:
        assert tokens is not None
        layout, pass_index = (0, tokens.shape.capacity), call.pass_index
        if tokens.shape.schedule.passes > 1:  # most passes hold few of the rows, or none
            clusters = min(rows, 2 * units)
    params = (NO_TOKENS if tokens is None else pack_tokens(tokens)) + pack(
        *(scores.data_ptr(), *layout, call.lengths.data_ptr(), call.lengths.shape[0]),
        *(out.data_ptr(), out.stride(0), rows, k, call.cache_slots, call.first_token, pass_index),
    )
    kernel = _program(settings, tokens is not None and tokens.shape.trees)
    cluster = kernel.largest_cluster(out.device.index, rows, cluster)
    kernel.launch(out.device.index, clusters * cluster, params, cluster=cluster)
