"""Launches attend_narrow.cu or attend_wide.cu."""

import functools
import struct

import torch

from portable_nsa.cache import Layout
from portable_nsa.config import Config
from portable_nsa.ops import AttendCall, Problem
from portable_nsa.tokens import Shape

from . import tuning
from .launch import Program, compile_errors, pack, pack_tokens, program, strided, table_constants


def objections(problem: Problem) -> list[str]:
    config, plan, cache = problem.config, problem.plan, problem.cache
    assert config and plan and cache
    reasons = _geometry_objections(config, cache, problem.dtype)
    if reasons:
        return reasons
    narrow, wide = programs(config.heads, config.rope_dim, plan, cache)
    return compile_errors(narrow, *[wide] * tuning.prefers_wide(config.heads, None, problem.target.units))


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


@functools.lru_cache(maxsize=1024)
def programs(heads: int, rope_dim: int, plan: Shape, cache: Layout) -> tuple[Program, Program]:
    fp8 = cache.latent_format == "fp8"
    constants = {"FP8": fp8, "ROPE": rope_dim, "PAGE": cache.page_size, **table_constants(plan)}
    teams, team_warps, stages, bulk = tuning.narrow(heads, fp8)
    narrow = program("attend_narrow", TEAMS=teams, TEAM_WARPS=team_warps, STAGES=stages, BULK=bulk, **constants)
    return narrow, program("attend_wide", PREFETCH=tuning.PREFETCH, **constants)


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
    narrow, wide = programs(heads, cache.config.rope_dim, call.tokens.shape, cache._layout)
    if tuning.prefers_wide(heads, None if call.batch_invariant else rows, units):
        wide.launch(out.device.index, rows * -(-heads // 64), params, overlap=tuning.OVERLAP["attend"])
        return
    clusters = rows * -(-heads // (8 * narrow.constants["TEAM_WARPS"]))
    cluster = 1 if call.batch_invariant else tuning.narrow_cluster(clusters, units)
    narrow.launch(out.device.index, clusters * cluster, params, cluster=cluster, overlap=tuning.OVERLAP["attend"])
