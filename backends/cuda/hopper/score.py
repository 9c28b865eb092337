"""Launches score.cu."""

import functools
from collections.abc import Callable, Iterator

import torch

from ....contract.formats import Layout
from ....contract.schedule import SCORE_RUN, PlanLimits
from ....contract.tokens import Tokens
from ....devices.target import Target
from ....ops import Problem, ScoreCall, TopkCall, address
from ....tables import shape
from ....tables.shape import Shape
from ....tables.table import Launch
from ...shared.vendor import unmet
from ..common import maxima, support
from ..common.relay import PassKernel
from ..jit.driver import tensor_map
from ..jit.program import Grid, Program
from ..jit.structs import Struct, strides
from ..jit.tokens import TOKENS, pack_tokens, token_constants
from . import wgmma

_SUBTILE = 64  # keys that the kernel takes at once
_MOST_PLAIN_STAGES = 3  # that fit in shared memory
_WEIGHT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_PARAMS = Struct(
    "Params",
    """
    TensorMap pages;
    Tokens tokens;
    const u8* index; i64 page_stride, cache_slots;
    const u16* queries; i64 token_stride, head_stride;
    const void* weights; i64 weight_token_stride, weight_head_stride, weight_type;
    i64 query_tokens;
    float* scores;
    i64 row_stride;
    i64 scratch, long_row;
    """,
    TOKENS,
)
SCORE = PassKernel(__package__, "score", _PARAMS, {"wgmma.cuh": wgmma.header()})


def objections(launches: Callable[[Shape], Launch], problem: Problem) -> list[str]:
    config, plan, cache = problem.config, problem.plan, problem.cache
    assert config and plan and cache
    needs = [(config.index_heads <= 128, f"takes at most 128 index heads, not {config.index_heads}")]
    if reasons := support.inputs(problem) + support.index_keys(problem) + unmet(needs):
        return reasons
    stages = launches(shape.of_score(config, cache, problem.dtype, plan))["stages"]
    return SCORE.build_failures(
        plan, _program(problem.target.arch, config.index_heads, plan, cache, problem.dtype, stages)
    )


@functools.lru_cache(maxsize=1024)
def _program(arch: str, heads: int, plan: PlanLimits, cache: Layout, dtype: torch.dtype | None, stages: int) -> Program:
    group = plan.schedule.group
    return SCORE.direct.variant(
        arch,
        HEADS=heads,
        GROUP=group,
        MAXIMA=maxima.are_possible(plan),
        SCORE_RUN=SCORE_RUN,
        RELAYED=False,
        TMA=cache.page_size % _SUBTILE == 0 and cache.index_format != "fp8_preshuffled",
        HALF=dtype == torch.float16,
        STAGES=min(stages, _MOST_PLAIN_STAGES) if cache.index_format == "plain" else stages,
        READ_ONCE=plan.max_tokens <= group * plan.max_requests,
        **support.index_constants(cache),
        **token_constants(plan),
    )


def prepare(
    target: Target, launches: Callable[[Shape], Launch], call: ScoreCall, kept: maxima.Maxima = maxima.NONE
) -> tuple[Grid, Callable[..., bytes]]:
    """What all passes share: the grid, and a packer of the parameters, which takes the addresses."""
    cache, queries, weights = call.cache, call.index_q, call.weights
    assert cache.index_pages is not None
    stages = launches(shape.of_score_call(call))["stages"]
    kernel = _program(target.arch, weights.shape[1], call.tokens.limits, cache.layout, queries.dtype, stages)
    plain, page_stride = kernel.constants["PLAIN_KEYS"], cache.index_pages.stride(0) * cache.index_pages.itemsize
    row_bytes, row_stride = (256, 2 * cache.index_pages.stride(1)) if plain else (128, 128)
    device = cache.device.index
    page_sizes = row_bytes, row_stride, page_stride, cache.num_slots, cache.page_size, _SUBTILE
    uses_tma = kernel.constants["TMA"]
    pack_params = _PARAMS.packer(
        *("pages", "tokens", "index", "queries", "weights", "scores"),
        page_stride=page_stride,
        row_stride=row_stride,
        **strides(queries, "token_stride", "head_stride"),
        **strides(weights, "weight_token_stride", "weight_head_stride"),
        weight_type=_WEIGHT_TYPES[weights.dtype],
        cache_slots=cache.num_slots,
        query_tokens=call.num_tokens,
        scratch=call.tokens.limits.schedule.scratch,
        long_row=kept.long_row,
    )

    def pack(tokens: Tokens, index: int, *addresses: int) -> bytes:
        pages = tensor_map(device, index, *page_sizes) if uses_tma else b""
        return pack_params(pages, pack_tokens(tokens), index, *addresses)

    return Grid(kernel, target.units, 1), pack


def new_scratch(tokens: Tokens, kept: maxima.Maxima = maxima.NONE) -> torch.Tensor:
    return tokens.slots.new_empty(tokens.limits.schedule.scratch + kept.floats, dtype=torch.float32)


def run(target: Target, launches: Callable[[Shape], Launch], call: ScoreCall) -> Iterator[TopkCall]:
    (grid, pack), scratch = prepare(target, launches, call), new_scratch(call.tokens)
    params = pack(call.tokens, *map(address, (call.cache.index_pages, call.index_q, call.weights, scratch)))
    for index in range(call.passes):
        grid.kernel.launch(call.cache.device.index, grid.blocks, SCORE.pack_pass(params, index))
        yield call.packed(scratch, index)
