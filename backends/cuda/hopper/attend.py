"""Launches attend_narrow.cu or attend_wide.cu."""

import functools
import struct
from typing import NamedTuple

from portable_nsa.cache import Layout
from portable_nsa.ops import AttendCall, Problem
from portable_nsa.tokens import Shape

from . import support, tuning
from .launch import Program, constants, pack, pack_tokens, program, strided


class _Choice(NamedTuple):
    kernel: Program
    clusters: int  # for each token
    cluster_size: int


def objections(problem: Problem) -> list[str]:
    config, plan, cache = problem.config, problem.plan, problem.cache
    assert config and plan and cache
    if reasons := support.inputs(problem) + support.latent_rows(config, cache):
        return reasons
    return support.compilation(
        _choose(config.heads, config.rope_dim, plan, cache, None, problem.target.units, 0).kernel
    )


@functools.lru_cache(maxsize=4096)
def _choose(
    heads: int, rope_dim: int, plan: Shape, cache: Layout, tokens: int | None, units: int, device: int
) -> _Choice:
    """`tokens` is None where the choice may not depend on the batch."""
    common = support.latent_constants(rope_dim, cache) | support.table_constants(plan)
    if tuning.prefers_wide(heads, tokens, units):
        return _Choice(program("attend_wide", **common), -(-heads // 64), 1)
    settings, most = tuning.narrow(heads, cache.latent_format == "fp8", tokens, units)
    narrow = functools.partial(
        program, "attend_narrow", MAX_CLUSTER=tuning.MAX_CLUSTER, **constants(settings), **common
    )
    clusters, size = -(-heads // (8 * settings.octets)), 1
    if tokens and most > 1:
        size = narrow(CLUSTERED=True).largest_cluster(device, tokens * clusters, most)
    return _Choice(narrow(CLUSTERED=size > 1), clusters, size)


def run(units: int, call: AttendCall) -> None:
    cache, out, device = call.cache, call.out, call.cache.device.index
    rows, heads, _ = out.shape
    params = pack_tokens(call.tokens) + pack(
        *(*support.latent_pages(cache), cache.num_slots),
        *(*strided(call.q_nope), *strided(call.q_rope), *strided(call.picks), call.picks.shape[1], *strided(out)),
        0 if call.sink is None else call.sink.data_ptr(),
        0 if call.lse is None else call.lse.data_ptr(),
        *(heads, call.limit),
    )
    tokens = None if call.batch_invariant else rows
    kernel, clusters, size = _choose(
        heads, cache.config.rope_dim, call.tokens.shape, cache._layout, tokens, units, device
    )
    kernel.launch(device, rows * clusters * size, params + struct.pack("f4x", call.scale), cluster=size)
