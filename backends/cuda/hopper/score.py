"""Launches score.cu."""

import functools
from collections.abc import Iterator

import torch

from portable_nsa.cache import Layout
from portable_nsa.ops import Problem, ScoreCall, TopkCall
from portable_nsa.tokens import Shape

from . import tuning
from .launch import NO_TENSOR_MAP, Program, compile_errors, constants, pack, pack_tokens, program, strided, table_constants, tensor_map

_STEP = 64  # of score.cu
_WEIGHT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def objections(problem: Problem) -> list[str]:
    config, plan, cache = problem.config, problem.plan, problem.cache
    assert config and plan and cache
    needed = 4 * plan.schedule.scratch
    checks = {
        f"takes bf16 queries, not {problem.dtype}": problem.dtype == torch.bfloat16,
        f"takes an index_dim of 128, not {config.index_dim}": config.index_dim == 128,
        f"takes at most 128 index heads, not {config.index_heads}": config.index_heads <= 128,
        "takes fp8 index keys, not plain ones": cache.index_format != "plain",
        f"takes e4m3fn, not {cache.fp8}": cache.fp8 == torch.float8_e4m3fn,
        "needs index pages on 16-byte boundaries": cache.index_alignment == 16,
        f"needs workspace_bytes of at least {needed} for this table": needed <= plan.workspace_bytes,
    }
    reasons = [reason for reason, holds in checks.items() if not holds]
    return reasons or compile_errors(specialise(config.index_heads, plan, cache))


@functools.lru_cache(maxsize=1024)
def specialise(heads: int, plan: Shape, cache: Layout) -> Program:
    slots, group = -(-heads // 16) * 16, plan.schedule.group
    settings = tuning.score(group * slots, read_once=plan.max_tokens <= group * plan.max_requests)
    return program(
        "score",
        HEADS=heads,
        HEAD_SLOTS=slots,
        HADAMARD=cache.hadamard,
        GROUP=group,
        PAGE=cache.page_size,
        PRESHUFFLED=cache.index_format == "fp8_preshuffled",
        BOXES=plan.page_size % _STEP == 0 and cache.index_format == "fp8",
        **constants(settings),
        **table_constants(plan),
    )


def run(units: int, call: ScoreCall) -> Iterator[TopkCall]:
    cache, shape, weights, device = call.cache, call.tokens.shape, call.weights, call.out.device
    assert cache._index is not None
    kernel = specialise(call.index_q.shape[1], shape, cache._layout)
    scratch = torch.empty(shape.schedule.scratch, dtype=torch.float32, device=device)
    pages, params = strided(cache._index), NO_TENSOR_MAP
    if kernel.constants["BOXES"]:
        params = tensor_map(device.index, *pages, cache._index.shape[0], cache.page_size, _STEP)
    params += pack_tokens(call.tokens) + pack(
        *(*pages, cache.num_slots, *strided(call.index_q)),
        *(weights.data_ptr(), *weights.stride(), _WEIGHT_TYPES[weights.dtype], call.num_tokens, scratch.data_ptr()),
    )
    for index in range(shape.schedule.passes):
        kernel.launch(device.index, tuning.SCORE_BLOCKS or units, params + pack(index) + bytes(64), overlap=tuning.OVERLAP["score"])
        yield call.packed(scratch, index)
