"""Launches score.cu."""

import functools
from collections.abc import Iterator

import torch

from portable_nsa.cache import Layout
from portable_nsa.ops import Problem, ScoreCall, TopkCall
from portable_nsa.tokens import Shape

from . import support, tuning
from .launch import NO_TENSOR_MAP, Program, constants, pack, pack_tokens, program, strided, tensor_map

_STEP = 64  # keys that the kernel takes at once
_WEIGHT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_PADDING = bytes(64)  # the tensor map's alignment rounds the parameters' size up


def objections(problem: Problem) -> list[str]:
    config, plan, cache = problem.config, problem.plan, problem.cache
    assert config and plan and cache
    needed = 4 * plan.schedule.scratch
    checks = {
        f"takes at most 128 index heads, not {config.index_heads}": config.index_heads <= 128,
        f"needs workspace_bytes of at least {needed} for this table": needed <= plan.workspace_bytes,
    }
    reasons = support.inputs(problem) + support.index_keys(config, cache) + support.unmet(checks)
    return reasons or support.compilation(_program(config.index_heads, plan, cache))


@functools.lru_cache(maxsize=1024)
def _program(heads: int, plan: Shape, cache: Layout) -> Program:
    group = plan.schedule.group
    return program(
        "score",
        HEADS=heads,
        GROUP=group,
        BOXES=plan.page_size % _STEP == 0 and cache.index_format == "fp8",
        **constants(tuning.score(read_once=plan.max_tokens <= group * plan.max_requests)),
        **support.index_constants(cache),
        **support.table_constants(plan),
    )


def run(units: int, call: ScoreCall) -> Iterator[TopkCall]:
    cache, shape, weights, device = call.cache, call.tokens.shape, call.weights, call.cache.device
    assert cache._index is not None
    kernel = _program(weights.shape[1], shape, cache._layout)
    scratch = torch.empty(shape.schedule.scratch, dtype=torch.float32, device=device)
    pages, params = strided(cache._index), NO_TENSOR_MAP
    if kernel.constants["BOXES"]:
        params = tensor_map(device.index, *pages, cache.num_slots // cache.page_size, cache.page_size, _STEP)
    params += pack_tokens(call.tokens) + pack(
        *(*pages, cache.num_slots, *strided(call.index_q)),
        *(weights.data_ptr(), *weights.stride(), _WEIGHT_TYPES[weights.dtype], call.num_tokens, scratch.data_ptr()),
    )
    for index in range(shape.schedule.passes):
        kernel.launch(device.index, units, params + pack(index) + _PADDING)
        yield call.packed(scratch, index)
