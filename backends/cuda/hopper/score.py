"""Launches quantise.cu and score.cu."""

import functools
from collections.abc import Iterator

import torch

from portable_nsa.cache import Layout
from portable_nsa.ops import Problem, ScoreCall, TopkCall
from portable_nsa.tokens import Shape

from . import tuning
from .launch import Program, compile_errors, pack, pack_tokens, program, strided, table_constants

_WEIGHT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_HEADS_PER_BLOCK = 16  # of quantise.cu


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
    return reasons or compile_errors(*programs(config.index_heads, plan, cache))


@functools.lru_cache(maxsize=1024)
def programs(heads: int, plan: Shape, cache: Layout) -> tuple[Program, Program]:
    slots, group = -(-heads // _HEADS_PER_BLOCK) * _HEADS_PER_BLOCK, plan.schedule.group
    settings = tuning.score(group * slots)
    return program("quantise", HEADS=heads, HEAD_SLOTS=slots, HADAMARD=cache.hadamard), program(
        "score",
        HEAD_SLOTS=slots,
        GROUP=group,
        PAGE=cache.page_size,
        PRESHUFFLED=cache.index_format == "fp8_preshuffled",
        BLOCKS=settings.blocks,
        STAGES=settings.stages,
        **table_constants(plan),
    )


def run(units: int, call: ScoreCall) -> Iterator[TopkCall]:
    cache, shape, tokens, device = call.cache, call.tokens.shape, call.num_tokens, call.out.device
    assert cache._index is not None
    quantise, score = programs(call.index_q.shape[1], shape, cache._layout)
    heads = tokens * score.constants["HEAD_SLOTS"]
    queries = torch.empty(heads * (128 + 4), dtype=torch.uint8, device=device)
    codes, weights = queries.data_ptr(), queries.data_ptr() + heads * 128
    scratch = torch.empty(shape.schedule.scratch, dtype=torch.float32, device=device)

    given = call.weights
    params = pack(*strided(call.index_q), given.data_ptr(), *given.stride(), codes, weights, _WEIGHT_TYPES[given.dtype])
    quantise.launch(device.index, heads // _HEADS_PER_BLOCK, params, overlap=tuning.OVERLAP["quantise"])
    params = pack_tokens(call.tokens)
    params += pack(*strided(cache._index), cache.num_slots, codes, weights, tokens, scratch.data_ptr())
    for index in range(shape.schedule.passes):
        blocks = units * score.constants["BLOCKS"]
        score.launch(device.index, blocks, params + pack(index), overlap=tuning.OVERLAP["score"])
        yield call.packed(scratch, index)
