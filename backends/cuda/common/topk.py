"""Launches topk.cu."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ....contract.schedule import SCORE_RUN
from ....contract.tokens import Tokens
from ....devices.target import Target
from ....errors import InputError
from ....ops import Problem, TopkCall
from ....tables import shape
from ....tables.shape import Shape
from ....tables.table import Launch
from ..jit.program import Grid, Program, constants
from ..jit.structs import Struct
from ..jit.tokens import TOKENS, pack_tokens, token_constants
from . import maxima, support
from .relay import PassKernel

MAX_K = 2048
_MAX_WIDTH = 1 << 30
_MOST_WAVES = 3  # of blocks with one row each, in a prompt
_CACHED_SCORES = 6 << 20  # of a larger pass, Hopper's L2 has written most back before top-k starts
_PARAMS = Struct(
    "Params",
    """
    Tokens tokens;
    const float* scores; i64 row_stride, width;
    const int* lengths; i64 live_rows;
    int* out; i64 out_stride, rows, k;
    i64 cache_slots, first_token, spent_scores;
    i64 scratch, long_row;
    """,
    TOKENS,
)
TOPK = PassKernel(__package__, "topk", _PARAMS, {})


class Settings(NamedTuple):
    threads: int
    stages: int
    blocks: int  # for each multiprocessor
    cluster: int  # the most blocks that may share a row. Room for each one's sample is taken from the L1 cache
    shared_row: int = 40960  # the longest row that a cluster leaves to one block

    def fits(self, target: Target) -> bool:
        spans, candidates = 128 * self.threads * self.stages, 8 * (4096 + self.threads)
        bins, samples = 16 * self.threads, 4 * self.cluster * self.threads
        return self.blocks * (spans + candidates + bins + samples + 1024) <= target.shared_memory


def candidates(target: Target, shape: Shape) -> list[Launch]:
    few_rows = Settings(512, 2, 1, 8), Settings(512, 2, 1, 8, 16384), Settings(512, 2, 1, 16), Settings(256, 1, 1, 8)
    many_rows = Settings(512, 2, 1, 1), Settings(256, 2, 2, 1), Settings(256, 1, 3, 1), Settings(256, 1, 1, 1)
    return [each._asdict() for each in (few_rows if shape.tokens <= target.units else many_rows) if each.fits(target)]


def program(arch: str, settings: Settings, trees: bool, with_maxima: bool = False) -> Program:
    """Few rows need no maxima, since a cluster shares each."""
    own = {"MAX_K": MAX_K, "MAXIMA": with_maxima and settings.cluster == 1, "SCORE_RUN": SCORE_RUN}
    return TOPK.direct.variant(arch, RELAYED=False, **own, **constants(settings), **token_constants(trees=trees))


class Topk:
    """`launches` has settings for every shape. With `fused`, hopper/passes.py will need its variants too."""

    def __init__(self, target: Target, launches: Callable[[Shape], Launch], fused: bool = False) -> None:
        self._target, self._launches, self._fused = target, launches, fused
        self._grid = functools.lru_cache(maxsize=4096)(self._choose)

    def objections(self, problem: Problem) -> list[str]:
        if problem.width > MAX_K:
            return [f"selects at most {MAX_K}, not {problem.width}"]
        plan, arch = problem.plan, self._target.arch
        trees, columns = (plan.trees, plan.capacity) if plan else (False, 0)
        sizes = 1, self._target.units, shape.LARGEST
        shapes = (shape.of_topk(problem.width, problem.packed, rows, columns) for rows in sizes)
        with_maxima = self._fused and problem.packed and maxima.are_possible(plan)
        programs = (program(arch, Settings(**self._launches(each)), trees, with_maxima) for each in shapes)
        return TOPK.build_failures(plan if problem.packed and self._fused else None, *programs)

    def _choose(
        self, shape: Shape, trees: bool, with_maxima: bool, in_passes: bool, prompts: bool, device: int
    ) -> Grid:
        settings, rows, units = Settings(**self._launches(shape)), shape.tokens, self._target.units
        kernel = program(self._target.arch, settings, trees, with_maxima)
        cluster = kernel.largest_cluster(device, rows, max(1, min(settings.cluster, units // rows)))
        at_once = settings.blocks * units // cluster
        # Most passes hold few of the rows, or none, and a prompt's first rows take less than a block's start.
        if in_passes or (prompts and rows > _MOST_WAVES * at_once):
            rows = min(1 << (rows - 1).bit_length(), at_once)  # fewer sizes are fewer graphs in hopper/passes.py
        return Grid(kernel, cluster * rows, cluster)

    def grid(self, call: TopkCall) -> Grid:
        plan = call.tokens.limits if call.tokens else None
        trees, packed = plan is not None and plan.trees, call.pass_index is not None
        with_maxima = self._fused and packed and maxima.are_possible(plan)
        in_passes = plan is not None and packed and plan.schedule.passes > 1
        prompts = plan is not None and support.is_mostly_prompts(call.out.shape[0], plan)
        return self._grid(shape.of_topk_call(call), trees, with_maxima, in_passes, prompts, call.out.get_device())

    def packer(
        self, call: TopkCall, last_reader: bool = False, kept: maxima.Maxima = maxima.NONE
    ) -> Callable[..., bytes]:
        """Of the parameters that all passes share. It takes the addresses.

        The `last_reader` of packed scores may destroy them.
        """
        scores, out, tokens = call.scores, call.out, call.tokens
        rows, k = out.shape
        if tokens is None or call.pass_index is None:
            stride, width, scratch = scores.stride(0), scores.shape[1], 0
            if width > _MAX_WIDTH:
                raise InputError(f"scores: expected at most {_MAX_WIDTH} columns, got {width}")
        else:
            stride, width, scratch = 0, tokens.limits.capacity, tokens.limits.schedule.scratch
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
            spent_scores=_CACHED_SCORES * last_reader,
            scratch=scratch,
            long_row=kept.long_row,
        )

        def pack(tokens: Tokens | None, *addresses: int) -> bytes:
            return pack_params(b"" if tokens is None else pack_tokens(tokens), *addresses)

        return pack

    def run(self, call: TopkCall) -> None:
        pack, (kernel, blocks, cluster) = self.packer(call), self.grid(call)
        params = pack(call.tokens, call.scores.data_ptr(), call.lengths.data_ptr(), call.out.data_ptr())
        index = -1 if call.tokens is None or call.pass_index is None else call.pass_index
        kernel.launch(call.out.get_device(), blocks, TOPK.pack_pass(params, index), cluster)
