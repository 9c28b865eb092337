"""Launches attend_few_heads.cu or attend_many_heads.cu."""

import functools

from ....cache import Cache
from ....contract.formats import Layout
from ....contract.schedule import PlanLimits
from ....contract.tokens import Tokens
from ....devices.target import Target
from ....ops import AttendCall, Problem, Relaunch, address
from ..jit.program import Grid, Program, Source, build_failures, constants
from ..jit.structs import Struct, strides
from ..jit.tokens import TOKENS, pack_tokens, token_constants
from . import support, tuning, wgmma

_PARAMS = Struct(
    "Params",
    """
    Tokens tokens;
    const Either<FP8, u8, u16>* latent; i64 page_stride, row_stride, cache_slots;
    const u16* q_nope; i64 nope_token_stride, nope_head_stride;
    const u16* q_rope; i64 rope_token_stride, rope_head_stride;
    const int* picks; i64 picks_stride, width;
    u16* out; i64 out_token_stride, out_head_stride;
    const float* sink; float* lse;
    i64 heads, limit; float scale;
    """,
    TOKENS,
)
FEW_HEADS = Source(__package__, "attend_few_heads", (TOKENS, _PARAMS))
MANY_HEADS = Source(__package__, "attend_many_heads", (TOKENS, _PARAMS), {"wgmma.cuh": wgmma.header()})


def objections(problem: Problem) -> list[str]:
    config, plan, cache, target = problem.config, problem.plan, problem.cache, problem.target
    assert config and plan and cache
    if reasons := support.inputs(problem) + support.latent_rows(problem):
        return reasons
    # The kernels for any batch, a lone token and a full plan: each source that a call can need, in its likely variants.
    programs = [_choose(config.heads, config.rope_dim, plan, cache, None, target, 0).kernel]
    for tokens in () if problem.batch_invariant else (1, max(1, plan.max_tokens)):
        if not tuning.prefers_many_heads(config.heads, tokens, target.units):
            settings, most = tuning.few_heads(config.heads, cache.latent_format == "fp8", tokens, target.units)
            programs.append(_few_heads(target, _common(config.rope_dim, plan, cache), settings, most > 1))
    return build_failures(*programs)


def _common(rope_dim: int, plan: PlanLimits, cache: Layout) -> dict[str, int]:
    return support.latent_constants(rope_dim, cache) | token_constants(plan)


def _few_heads(target: Target, common: dict[str, int], settings: tuning.FewHeads, clustered: bool) -> Program:
    return FEW_HEADS.variant(
        target.arch, CLUSTERED=clustered, MAX_CLUSTER=tuning.MAX_CLUSTER, **constants(settings), **common
    )


@functools.lru_cache(maxsize=4096)
def _choose(
    heads: int, rope_dim: int, plan: PlanLimits, cache: Layout, tokens: int | None, target: Target, device: int
) -> Grid:
    """The grid of one token. `tokens` is None where the choice may not depend on the batch."""
    common = _common(rope_dim, plan, cache)
    if tuning.prefers_many_heads(heads, tokens, target.units):
        return Grid(MANY_HEADS.variant(target.arch, **common), -(-heads // 64), 1)
    settings, most = tuning.few_heads(heads, cache.latent_format == "fp8", tokens, target.units)
    clusters, size = -(-heads // (8 * settings.octets)), 1
    if tokens and most > 1:
        size = _few_heads(target, common, settings, True).largest_cluster(device, tokens * clusters, most)
    return Grid(_few_heads(target, common, settings, size > 1), clusters * size, size)


def run(target: Target, call: AttendCall) -> Relaunch:
    cache, nope, rope, picks, out = call.cache, call.q_nope, call.q_rope, call.picks, call.out
    device, (rows, heads, _) = cache.device.index, out.shape
    size, shape = None if call.batch_invariant else rows, call.tokens.limits
    kernel, blocks, cluster = _choose(heads, cache.config.rope_dim, shape, cache.layout, size, target, device)
    pack = _PARAMS.packer(
        *("tokens", "latent", "q_nope", "q_rope", "picks", "sink", "out", "lse"),
        **strides(cache.latent_pages, "page_stride", "row_stride"),
        **strides(nope, "nope_token_stride", "nope_head_stride"),
        **strides(rope, "rope_token_stride", "rope_head_stride"),
        **strides(out, "out_token_stride", "out_head_stride"),
        **strides(picks, "picks_stride"),
        width=picks.shape[1],
        cache_slots=cache.num_slots,
        heads=heads,
        limit=call.limit,
        scale=call.scale,
    )

    def launch(tokens: Tokens, cache: Cache, *addresses: int) -> None:
        params = pack(pack_tokens(tokens), address(cache.latent_pages), *addresses)
        kernel.launch(device, rows * blocks, params, cluster)

    launch(call.tokens, cache, *map(address, (nope, rope, picks, call.sink, out, call.lse)))
    return Relaunch(launch)
