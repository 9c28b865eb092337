"""Launches store.cu."""

import functools
import struct

from portable_nsa.cache import Layout
from portable_nsa.ops import Problem, StoreCall

from . import support
from .launch import Program, program

_TOKENS_PER_BLOCK = 8
_PARAMS = struct.Struct("15q")
_NO_LATENT, _NO_INDEX = [0] * 7, [0] * 4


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
    tokens, cache, limit, nope, rope, keys = call
    latent, index = _NO_LATENT, _NO_INDEX
    if nope is not None and rope is not None and (pages := cache._latent) is not None:
        rows = nope.data_ptr(), nope.stride(0), rope.data_ptr(), rope.stride(0)
        latent = [*rows, pages.data_ptr(), *pages.stride()[:2]]
    if keys is not None and (pages := cache._index) is not None:
        index = [keys.data_ptr(), keys.stride(0), pages.data_ptr(), pages.stride(0)]
    params = _PARAMS.pack(tokens.slots.data_ptr(), tokens.faults.data_ptr(), limit, cache.num_slots, *latent, *index)
    _program(cache.config.rope_dim, cache._layout).launch(cache.device.index, -(-limit // _TOKENS_PER_BLOCK), params)
