"""Launches attend_narrow.cu or attend_wide.cu."""

import functools
import struct
from typing import NamedTuple

from portable_nsa.arguments import address
from portable_nsa.cache import Cache, Layout
from portable_nsa.ops import AttendCall, Problem, Relaunch
from portable_nsa.tokens import Shape, Tokens

from . import support, tuning
from .launch import TOKENS, Program, constants, pack_tokens, program

_PARAMS = struct.Struct(f"{TOKENS}20qf4x")


class _Choice(NamedTuple):
    kernel: Program
    clusters: int  # for each token
    cluster_size: int


def objections(problem: Problem) -> list[str]:
    config, plan, cache = problem.config, problem.plan, problem.cache
    assert config and plan and cache
    if reasons := support.inputs(problem) + support.latent_rows(config, cache):
        return reasons
    # The kernels for any batch, a lone token and a full plan: each source that a call can need, in its likely forms.
    units = problem.target.units
    programs = [_choose(config.heads, config.rope_dim, plan, cache, None, units, 0).kernel]
    for tokens in () if problem.batch_invariant else (1, max(1, plan.max_tokens)):
        if not tuning.prefers_wide(config.heads, tokens, units):
            settings, most = tuning.narrow(config.heads, cache.latent_format == "fp8", tokens, units)
            programs.append(_narrow(config.rope_dim, plan, cache, settings, most > 1))
    return support.compilation(*programs)


def _common(rope_dim: int, plan: Shape, cache: Layout) -> dict[str, int]:
    return support.latent_constants(rope_dim, cache) | support.table_constants(plan)


def _narrow(rope_dim: int, plan: Shape, cache: Layout, settings: tuning.Narrow, clustered: bool) -> Program:
    clusters = {"CLUSTERED": clustered, "MAX_CLUSTER": tuning.MAX_CLUSTER}
    return program("attend_narrow", **clusters, **constants(settings), **_common(rope_dim, plan, cache))


@functools.lru_cache(maxsize=4096)
def _choose(
    heads: int, rope_dim: int, plan: Shape, cache: Layout, tokens: int | None, units: int, device: int
) -> _Choice:
    """`tokens` is None where the choice may not depend on the batch."""
    if tuning.prefers_wide(heads, tokens, units):
        return _Choice(program("attend_wide", **_common(rope_dim, plan, cache)), -(-heads // 64), 1)
    settings, most = tuning.narrow(heads, cache.latent_format == "fp8", tokens, units)
    clusters, size = -(-heads // (8 * settings.octets)), 1
    if tokens and most > 1:
        size = _narrow(rope_dim, plan, cache, settings, True).largest_cluster(device, tokens * clusters, most)
    return _Choice(_narrow(rope_dim, plan, cache, settings, size > 1), clusters, size)


def run(units: int, call: AttendCall) -> Relaunch:
    tokens, cache, limit, nope, rope, picks, scale, sink, out, lse, batch_invariant = call
    device, (rows, heads, _) = cache.device.index, out.shape
    size = None if batch_invariant else rows
    kernel, clusters, cluster = _choose(heads, cache.config.rope_dim, tokens.shape, cache._layout, size, units, device)
    assert cache._latent is not None
    cache_sizes, pick_sizes = (*cache._latent.stride()[:2], cache.num_slots), (picks.stride(0), picks.shape[1])
    nope_strides, rope_strides, out_strides = nope.stride()[:2], rope.stride()[:2], out.stride()[:2]

    def launch(tokens: Tokens, cache: Cache, nope: int, rope: int, picks: int, sink: int, out: int, lse: int) -> None:
        params = _PARAMS.pack(
            *(pack_tokens(tokens), address(cache._latent), *cache_sizes, nope, *nope_strides, rope, *rope_strides),
            *(picks, *pick_sizes, out, *out_strides, sink, lse, heads, limit, scale),
        )
        kernel.launch(device, rows * clusters * cluster, params, cluster)

    launch(tokens, cache, *map(address, (nope, rope, picks, sink, out, lse)))
    return Relaunch(launch)
