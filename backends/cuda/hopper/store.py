"""Launches store.cu."""

import functools
import struct

from portable_nsa.arguments import address
from portable_nsa.cache import Cache, Layout
from portable_nsa.ops import Problem, Relaunch, StoreCall
from portable_nsa.tokens import Tokens

from . import support
from .launch import Program, program

_TOKENS_PER_BLOCK = 8
_PARAMS = struct.Struct("16q")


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


def run(call: StoreCall) -> Relaunch:
    tokens, cache, limit, nope, rope, keys = call
    kernel, device, slots = _program(cache.config.rope_dim, cache._layout), cache.device.index, cache.num_slots
    blocks = -(-limit // _TOKENS_PER_BLOCK)
    nope_stride, rope_stride, key_stride, index_stride = (
        0 if tensor is None else tensor.stride(0) for tensor in (nope, rope, keys, cache._index)
    )
    latent_strides = (0, 0) if cache._latent is None else cache._latent.stride()[:2]

    def launch(tokens: Tokens, cache: Cache, nope: int, rope: int, keys: int) -> None:
        params = _PARAMS.pack(
            *(tokens.slots.data_ptr(), tokens.rows.data_ptr(), tokens.faults.data_ptr(), limit, slots),
            *(nope, nope_stride, rope, rope_stride, address(cache._latent), *latent_strides),
            *(keys, key_stride, address(cache._index), index_stride),
        )
        kernel.launch(device, blocks, params)

    launch(tokens, cache, address(nope), address(rope), address(keys))
    return Relaunch(launch)
