"""Launches store.cu."""

import functools

import torch

from ....cache import Cache
from ....contract.formats import Layout
from ....contract.tokens import Tokens
from ....devices.target import Target
from ....ops import Kernel, Problem, Relaunch, StoreCall, address
from ..jit.program import Program, Source, build_failures
from ..jit.structs import Struct, strides
from ..jit.tokens import TOKENS, pack_tokens, token_constants
from . import support

_TOKENS_PER_BLOCK = 8
_PARAMS = Struct(
    "Params",
    """
    Tokens tokens; i64 limit, cache_slots;
    Either<FP8, u8, u16>* latent; i64 page_stride, row_stride;
    const u16* nope; i64 nope_stride;
    const u16* rope; i64 rope_stride;
    const u16* keys; i64 key_stride;
    u8* index; i64 index_page_stride, index_row_stride;
    """,
    TOKENS,
)
STORE = Source(__package__, "store", (TOKENS, _PARAMS))


def kernel(target: Target) -> Kernel:
    return Kernel(functools.partial(run, target), objections)


def objections(problem: Problem) -> list[str]:
    config, cache = problem.config, problem.cache
    assert config and cache
    reasons = support.inputs(problem)
    reasons += support.latent_rows(problem) if cache.latent_format else []
    reasons += support.index_keys(problem) if cache.index_format else []
    return list(dict.fromkeys(reasons)) or build_failures(
        _program(problem.target.arch, config.rope_dim, cache, problem.dtype)
    )


def _program(arch: str, rope_dim: int, cache: Layout, dtype: torch.dtype | None) -> Program:
    return STORE.variant(
        arch,
        **support.latent_constants(rope_dim, cache) | support.index_constants(cache),
        **token_constants(),
        HALF=dtype == torch.float16,
    )


def run(target: Target, call: StoreCall) -> Relaunch:
    cache, blocks = call.cache, -(-call.limit // _TOKENS_PER_BLOCK)
    dtype = next(rows.dtype for rows in (call.nope, call.index_k) if rows is not None)
    program, device = _program(target.arch, cache.config.rope_dim, cache.layout, dtype), cache.device.index
    pack = _PARAMS.packer(
        *("tokens", "latent", "index", "nope", "rope", "keys"),
        **strides(call.nope, "nope_stride"),
        **strides(call.rope, "rope_stride"),
        **strides(call.index_k, "key_stride"),
        **strides(cache.latent_pages, "page_stride", "row_stride"),
        **strides(cache.index_pages, "index_page_stride", "index_row_stride"),
        limit=call.limit,
        cache_slots=cache.num_slots,
    )

    def launch(tokens: Tokens, cache: Cache, *addresses: int) -> None:
        program.launch(
            device,
            blocks,
            pack(pack_tokens(tokens), address(cache.latent_pages), address(cache.index_pages), *addresses),
        )

    launch(call.tokens, cache, address(call.nope), address(call.rope), address(call.index_k))
    return Relaunch(launch)
