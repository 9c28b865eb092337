"""Launches store.cu."""

import functools

from portable_nsa.cache import Layout
from portable_nsa.ops import Problem, StoreCall

from . import support
from .launch import Program, pack, program, strided

_TOKENS_PER_BLOCK = 8


def objections(problem: Problem) -> list[str]:
    config, cache = problem.config, problem.cache
    assert config and cache
    reasons = support.inputs(problem)
    reasons += support.latent_rows(config, cache) if cache.latent_format else []
    reasons += support.index_keys(config, cache) if cache.index_format else []
    return list(dict.fromkeys(reasons)) or support.compilation(_program(config.rope_dim, cache))


@functools.cache
def _program(rope_dim: int, cache: Layout) -> Program:
    return program("store", **support.latent_constants(rope_dim, cache) | support.index_constants(cache))


def run(call: StoreCall) -> None:
    cache, slots = call.cache, call.tokens.slots
    latent, index = (0,) * 7, (0,) * 4
    if call.nope is not None and call.rope is not None:
        latent = (*strided(call.nope), *strided(call.rope), *support.latent_pages(cache))
    if call.index_k is not None and cache._index is not None:
        index = (*strided(call.index_k), *strided(cache._index))
    params = pack(slots.data_ptr(), call.tokens.faults.data_ptr(), call.limit, cache.num_slots, *latent, *index)
    _program(cache.config.rope_dim, cache._layout).launch(
        cache.device.index, -(-call.limit // _TOKENS_PER_BLOCK), params
    )
