"""Launches attend_narrow.cu or attend_wide.cu."""

import functools
import struct

import torch

from portable_nsa.cache import Layout
from portable_nsa.config import Config
from portable_nsa.ops import AttendCall, Problem
from portable_nsa.tokens import Shape

from . import tuning
from .launch import Program, compile_errors, constants, pack, pack_tokens, program, strided, table_constants


def objections(problem: Problem) -> list[str]:
    config, plan, cache = problem.config, problem.plan, problem.cache
    assert config and plan and cache
    reasons = _geometry_objections(config, cache, problem.dtype)
    if reasons:
        return reasons
    return compile_errors(_choose(config.heads, config.rope_dim, plan, cache, None, problem.target.units)[0])


def _geometry_objections(config: Config, cache: Layout, dtype: torch.dtype | None) -> list[str]:
    checks = {
        f"takes bf16 queries, not {dtype}": dtype == torch.bfloat16,
        f"takes a latent_dim of 512, not {config.latent_dim}": config.latent_dim == 512,
        f"takes a rope_dim of 64 or 0, not {config.rope_dim}": config.rope_dim in (0, 64),
        "takes 'plain' or 'fp8' latent rows, not 'fp8_raw'": cache.latent_format != "fp8_raw",
        f"takes e4m3fn, not {cache.fp8}": cache.latent_format == "plain" or cache.fp8 == torch.float8_e4m3fn,
        "needs latent rows on 16-byte boundaries": cache.latent_alignment == 16,
    }
    return [reason for reason, holds in checks.items() if not holds]


@functools.lru_cache(maxsize=4096)
def _choose(heads: int, rope_dim: int, plan: Shape, cache: Layout, tokens: int | None, units: int) -> tuple[Program, int, int]:
    """The program, its clusters for each token, and their size. `tokens` is None where the batch may not matter."""
    fp8 = cache.latent_format == "fp8"
    common = {"FP8": fp8, "ROPE": rope_dim, "PAGE": cache.page_size, **table_constants(plan)}
    if tuning.prefers_wide(heads, tokens, units):
        return program("attend_wide", PREFETCH=tuning.PREFETCH, **common), -(-heads // 64), 1
    settings, cluster = tuning.narrow(heads, fp8, tokens, units)
    kernel = program("attend_narrow", CLUSTERED=cluster > 1, **constants(settings), **common)
    return kernel, -(-heads // (8 * settings.octets)), cluster


def run(units: int, call: AttendCall) -> None:
    cache, out, pages = call.cache, call.out, call.cache._latent
    assert pages is not None
    rows, heads, _ = out.shape
    size = pages.element_size()
    params = pack_tokens(call.tokens) + pack(
        *(pages.data_ptr(), pages.stride(0) * size, pages.stride(1) * size, cache.num_slots),
        *(*strided(call.q_nope), *strided(call.q_rope), *strided(call.picks), call.picks.shape[1], *strided(out)),
        *(0 if tensor is None else tensor.data_ptr() for tensor in (call.sink, call.lse)),
        *(heads, call.limit),
    )
    params += struct.pack("f4x", call.scale)
    tokens = None if call.batch_invariant else rows
    kernel, clusters, cluster = _choose(heads, cache.config.rope_dim, call.tokens.shape, cache._layout, tokens, units)
    kernel.launch(out.device.index, rows * clusters * cluster, params, cluster=cluster, overlap=tuning.OVERLAP["attend"])
