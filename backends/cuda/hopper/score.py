"""Launches score.cu."""

import functools
import struct
from collections.abc import Callable, Iterator

import torch

from portable_nsa.arguments import address
from portable_nsa.backends.shared.vendor import unmet
from portable_nsa.cache import Layout
from portable_nsa.ops import Problem, ScoreCall, TopkCall
from portable_nsa.tokens import Shape, Tokens

from . import support, tuning
from .driver import tensor_map
from .launch import TENSOR_MAP, TOKENS, Grid, Program, constants, pack_tokens, program

_STEP = 64  # keys that the kernel takes at once
_WEIGHT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# The map's alignment rounds both sizes up to multiples of 64.
PARAMS = struct.Struct(f"{TENSOR_MAP}{TOKENS}12q32x")
PASS = struct.Struct(f"{PARAMS.size}sq56x")


def objections(problem: Problem) -> list[str]:
    config, plan, cache = problem.config, problem.plan, problem.cache
    assert config and plan and cache
    needs = [(config.index_heads <= 128, f"takes at most 128 index heads, not {config.index_heads}")]
    reasons = support.inputs(problem) + support.index_keys(config, cache) + unmet(needs)
    return reasons or support.pass_compilation(plan, _program(config.index_heads, plan, cache))


@functools.lru_cache(maxsize=1024)
def _program(heads: int, plan: Shape, cache: Layout) -> Program:
    group = plan.schedule.group
    return program(
        "score",
        HEADS=heads,
        GROUP=group,
        RELAYED=False,
        BOXES=cache.page_size % _STEP == 0 and cache.index_format == "fp8",
        **constants(tuning.score(read_once=plan.max_tokens <= group * plan.max_requests)),
        **support.index_constants(cache),
        **support.table_constants(plan),
    )


def prepare(units: int, call: ScoreCall) -> tuple[Grid, Callable[..., bytes]]:
    """What all passes share: the grid, and a packer of the parameters, which takes the addresses."""
    tokens, cache, queries, weights, _ = call
    assert cache._index is not None
    kernel = _program(weights.shape[1], tokens.shape, cache._layout)
    device, page_size, boxes = cache.device.index, cache.page_size, kernel.constants["BOXES"]
    cache_sizes, query_strides = (cache._index.stride(0), cache.num_slots), queries.stride()[:2]
    weight_facts = *weights.stride(), _WEIGHT_TYPES[weights.dtype], call.num_tokens

    def pack(tokens: Tokens, pages: int, queries: int, weights: int, scratch: int) -> bytes:
        return PARAMS.pack(
            tensor_map(device, pages, *cache_sizes, page_size, _STEP) if boxes else b"",
            *(pack_tokens(tokens), pages, *cache_sizes, queries, *query_strides, weights, *weight_facts, scratch),
        )

    return Grid(kernel, units, 1), pack


def new_scratch(tokens: Tokens) -> torch.Tensor:
    return tokens.slots.new_empty(tokens.shape.schedule.scratch, dtype=torch.float32)


def run(units: int, call: ScoreCall) -> Iterator[TopkCall]:
    (grid, pack), scratch = prepare(units, call), new_scratch(call.tokens)
    params = pack(call.tokens, *map(address, (call.cache._index, call.index_q, call.weights, scratch)))
    for index in range(call.passes):
        grid.kernel.launch(call.cache.device.index, grid.blocks, PASS.pack(params, index))
        yield call.packed(scratch, index)
