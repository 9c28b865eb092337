"""Launches attend_few_heads.cu, or an architecture's own kernel for many heads."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ....cache import Cache
from ....contract.formats import Layout
from ....contract.schedule import PlanLimits
from ....contract.tokens import Tokens
from ....devices.target import Target
from ....ops import AttendCall, Problem, Relaunch, Window, address
from ....tables import shape
from ....tables.shape import Shape
from ....tables.table import Launch
from ..jit.program import Grid, Program, Source, build_failures, constants
from ..jit.structs import Struct, strides
from ..jit.tokens import TOKENS, pack_tokens, token_constants
from . import support, unions, widened
from .many_heads import ManyHeads
from .support import MAX_CLUSTER

PARAMS = Struct(
    "Params",
    """
    Tokens tokens;
    const Either<FP8, u8, u16>* latent; i64 page_stride, row_stride, cache_slots;
    const u16* q_nope; i64 nope_token_stride, nope_head_stride;
    const u16* q_rope; i64 rope_token_stride, rope_head_stride;
    const int* picks; i64 picks_stride, width;
    u16* out; i64 out_token_stride, out_head_stride;
    const float* sink; float* lse;
    const int* starts; int* unions; i64 union_tokens, union_rows;
    Tokens window_tokens; Tokens step_tokens;
    const Either<FP8, u8, u16>* window_latent; i64 window_page_stride, window_row_stride, window_slots, step_slots;
    i64 rows, heads, limit, lone_blocks; float scale, union_worth;
    """,
    TOKENS,
)
FEW_HEADS = Source(__package__, "attend_few_heads", (TOKENS, PARAMS))
MANY_HEADS: Launch = {"many_heads": 1}  # asks for the architecture's own kernel, whose block takes up to 64 heads
MOST_HEADS = 32  # each 16 gather the rows again, so past this a kernel for many heads is likely to win
_INVARIANT_TEAMS = 8  # that share a token's picks under `batch_invariant`: more suit one user, and fewer a prefill
# The tasks of a block, as in many_heads_tasks.cuh. More gain little, and lose where other kernels hold multiprocessors.
_MOST_TURNS = 8
# After this many, multiprocessors are about a task apart. A last wave of blocks with one task each then evens them out.
_DRIFTING_TURNS = 32
_PITCHES = {"plain": 1184, "fp8": 656, "fp8_raw": 608}  # of a row in a ring, at most


class FewHeads(NamedTuple):
    octets: int  # of heads, that a block takes
    teams: int
    stages: int
    blocks: int  # for each multiprocessor

    def shared_bytes(self, latent_format: str, clustered: bool) -> int:
        """A little over the kernel's `Shared`, known without compiling it."""
        rings, sums = self.stages * 16 * _PITCHES[latent_format], self.octets * 8 * 516 * 4
        team = max(rings, sums) + self.stages * (self.octets * 2048 + 24) + self.octets * 256 + 272
        inbox = (32 * self.octets + MAX_CLUSTER - 2 if clustered else 1) * 520
        return self.teams * team + inbox + self.octets * 256 + 64

    def fits(self, target: Target, latent_format: str, clustered: bool = False) -> bool:
        return self.blocks * self.shared_bytes(latent_format, clustered) <= target.shared_memory

    def invariant_split(self, target: Target, latent_format: str) -> tuple["FewHeads", int]:
        """With the one size of cluster for every batch. Shorter rings make room for its sums, and change no bit."""
        shorter = (self._replace(stages=stages) for stages in range(self.stages, 1, -1))
        fitting = next((each for each in shorter if each.fits(target, latent_format, clustered=True)), None)
        return (fitting, max(1, _INVARIANT_TEAMS // self.teams)) if fitting else (self, 1)


def candidates(target: Target, shape: Shape) -> list[Launch]:
    """The deepest few that fit, since more teams and stages hide more of the gathering."""
    if shape.heads > 8:
        listed = [(2, 3, 3, 1), (2, 3, 2, 1), (2, 2, 2, 1), (2, 1, 3, 1), (2, 1, 2, 1)]
    else:
        listed = [(1, 4, 2, 1), (1, 3, 2, 1), (1, 2, 4, 2), (1, 2, 2, 2), (1, 2, 2, 1), (1, 1, 3, 1)]
    fitting = [each for each in map(FewHeads._make, listed) if each.fits(target, shape.format)]
    return [each._asdict() for each in fitting[:4]]


def few_heads(arch: str, common: dict[str, int], settings: FewHeads, clustered: bool) -> Program:
    looped = not clustered and settings.octets == 1  # two octets leave no registers for a loop
    return FEW_HEADS.variant(
        arch,
        CLUSTERED=clustered,
        LOOPED=looped,
        MAX_CLUSTER=MAX_CLUSTER,
        WIDENED=False,
        **constants(settings),
        **common,
    )


def _blocks_for(tasks: int, at_once: int) -> int:
    """Whole waves of blocks that each take several tasks in turn."""
    return min(tasks, at_once * -(-tasks // (at_once * _MOST_TURNS)))


class WindowSizes(NamedTuple):
    window: int = 0
    window_page: int = 1
    window_table_page: int = 1


_NO_WINDOW = WindowSizes()


def _constants(
    shape: Shape, rope_dim: int, plan: PlanLimits, cache: Layout, window: WindowSizes = _NO_WINDOW
) -> dict[str, int]:
    half = {"HALF": shape.dtype == "float16"}
    return support.latent_constants(rope_dim, cache) | token_constants(plan) | constants(window) | half


def _window_members(window: Window | None) -> dict[str, Any]:
    rows = window.cache.latent_pages if window else None
    return {
        "window_tokens": pack_tokens(window.tokens) if window else b"",
        "step_tokens": pack_tokens(window.step) if window else b"",
        "window_latent": address(rows),
        "window_slots": window.cache.num_slots if window else 0,
        "step_slots": window.step_slots if window else 0,
    } | strides(rows, "window_page_stride", "window_row_stride")


class Attend:
    """`launches` has settings for every shape."""

    def __init__(
        self, target: Target, launches: Callable[[Shape], Launch], many_heads: ManyHeads | None = None
    ) -> None:
        self._target, self._launches, self._many_heads = target, launches, many_heads
        self.grid = functools.lru_cache(maxsize=4096)(self._choose)

    def objections(self, problem: Problem) -> list[str]:
        config, plan, cache = problem.config, problem.plan, problem.cache
        assert config and plan and cache
        if reasons := support.inputs(problem) + support.latent_rows(problem):
            return reasons
        # For any batch, a lone token and a full plan: each source that a call can need, in its likely variants.
        sizes = (shape.LARGEST, *(() if problem.batch_invariant else (1, plan.max_tokens)))
        shapes = (shape.of_attend(config, cache, problem.dtype, tokens) for tokens in sizes)
        given = config.rope_dim, plan, cache, problem.batch_invariant
        programs = [self.grid(each, *given, None).kernel for each in shapes]
        if self._many_heads and not problem.batch_invariant:
            programs += self._variants(self._many_heads, problem, programs[0].source is not FEW_HEADS)
        return build_failures(*programs)

    def _variants(self, many: ManyHeads, problem: Problem, is_many: bool) -> Iterator[Program]:
        """What other batches of this plan need, and prefills over a narrower table, so that no step compiles."""
        config, plan, cache = problem.config, problem.plan, problem.cache
        assert config and plan and cache
        arch, common = (
            self._target.arch,
            _constants(shape.of_attend(config, cache, problem.dtype, 1), config.rope_dim, plan, cache),
        )
        if is_many:
            yield many.kernel(arch, common, config.heads, clustered=True)
        tokens = unions.group_tokens(config.heads, cache.latent_format)
        if unions.is_large(plan.max_tokens, plan.max_requests, self._target.units) and (is_many or tokens > 1):
            yield from many.sharing(arch, common, tokens, widened=False)
            if widened.is_exact(cache, problem.dtype, problem.power_of_two_scales):
                yield many.widen.variant(arch, **common)
                yield from many.sharing(arch, common, tokens, widened=True)
                if is_many and config.heads > widened.MOST_FP8_HEADS:
                    yield many.kernel(arch, common, config.heads, widened=True)

    def _choose(
        self,
        shape: Shape,
        rope_dim: int,
        plan: PlanLimits,
        cache: Layout,
        batch_invariant: bool,
        device: int | None,
        picks: int = 2048,
        window: WindowSizes = _NO_WINDOW,
    ) -> Grid:
        """The grid of one token. Without a device, it assumes that clusters of any size can run."""
        target, launch, common = self._target, self._launches(shape), _constants(shape, rope_dim, plan, cache, window)
        if self._many_heads and launch == MANY_HEADS:
            return self._many_heads.grid(target, common, shape, picks, device)
        settings = FewHeads(**launch)
        clusters = -(-shape.heads // (8 * settings.octets))
        size = min(MAX_CLUSTER, target.units // (shape.tokens * clusters))
        if batch_invariant:
            settings, size = settings.invariant_split(target, shape.format)
        elif size <= 1 or settings.shared_bytes(shape.format, clustered=True) > target.shared_memory:
            size = 1
        elif device is not None:
            size = few_heads(target.arch, common, settings, True).largest_cluster(device, shape.tokens * clusters, size)
        return Grid(few_heads(target.arch, common, settings, size > 1), clusters * size, size)

    def run(self, call: AttendCall) -> Relaunch | None:
        cache, nope, rope, picks, out = call.cache, call.q_nope, call.q_rope, call.picks, call.out
        device, (rows, heads, _) = cache.device.index, out.shape
        given = shape.of_attend_call(call), cache.config.rope_dim, call.tokens.limits, cache.layout
        window = call.window
        sizes = (
            WindowSizes(window.size, window.cache.page_size, window.tokens.limits.page_size) if window else _NO_WINDOW
        )
        kernel, blocks, cluster = self.grid(*given, call.batch_invariant, device, picks.shape[1] + sizes.window, sizes)
        units, is_few = self._target.units, kernel.source is FEW_HEADS
        lists, sharing, widen = unions.Unions(), [], None
        if (many := self._many_heads) and cluster == 1 and not window:
            alone = not is_few and heads > widened.MOST_FP8_HEADS
            arch, common, widens = self._target.arch, _constants(*given), widened.pays(call, units, alone)
            lists = unions.plan(call, units, widens) or lists
            sharing = many.sharing(arch, common, lists.tokens, widens)
            if widens and (sharing or alone):
                widen = many.widen.variant(arch, **common)
                kernel = many.kernel(arch, common, heads, widened=True) if alone else kernel
        groups, words = -(-call.limit // lists.tokens), lists.words
        group_blocks, blocks, lone_blocks = groups, rows * blocks, 0
        if support.is_mostly_prompts(call.limit, call.tokens.limits):
            group_blocks = _blocks_for(groups, units)
            if is_few and sharing and kernel.constants["LOOPED"]:
                blocks = _blocks_for(blocks, units * kernel.constants["BLOCKS"])
            elif not is_few and cluster == 1:
                lone_blocks = units if blocks > _DRIFTING_TURNS * units else 0
                blocks = _blocks_for(blocks - lone_blocks, units) + lone_blocks
        pack = PARAMS.packer(
            *("tokens", "latent", "starts", "unions", "q_nope", "q_rope", "picks", "sink", "out", "lse"),
            **strides(cache.latent_pages, "page_stride", "row_stride"),
            **strides(nope, "nope_token_stride", "nope_head_stride"),
            **strides(rope, "rope_token_stride", "rope_head_stride"),
            **strides(out, "out_token_stride", "out_head_stride"),
            **strides(picks, "picks_stride"),
            **_window_members(window),
            width=picks.shape[1],
            cache_slots=cache.num_slots,
            rows=rows,
            heads=heads,
            limit=call.limit,
            lone_blocks=lone_blocks,
            scale=call.scale,
            union_tokens=lists.tokens,
            union_rows=lists.rows,
            union_worth=lists.worth,
        )

        def launch(tokens: Tokens, cache: Cache, *addresses: int) -> None:
            scratch = tokens.slots.new_empty(groups * words) if sharing else None
            facts = pack_tokens(tokens)
            params = own = pack(facts, address(cache.latent_pages), 0, address(scratch), *addresses)
            if widen:
                copy, starts = widened.widen(widen, units, tokens, cache)
                params = pack(facts, address(copy), address(starts), address(scratch), *addresses)
            for program, size in zip(sharing, (groups, group_blocks), strict=False):
                program.launch(device, size, params)
            kernel.launch(device, blocks, params if kernel.constants["WIDENED"] else own, cluster)

        launch(call.tokens, cache, *map(address, (nope, rope, picks, call.sink, out, call.lse)))
        return None if window else Relaunch(launch)
