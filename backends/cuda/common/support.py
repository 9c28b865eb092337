"""The inputs and caches that the kernels take: objections to the others, and what a kernel is told of them."""

import torch

from ....contract.formats import Layout
from ....contract.schedule import PlanLimits
from ....ops import Problem
from ...shared.vendor import unmet

MAX_CLUSTER = 16
_PROMPT_TOKENS = 16  # of a request, on average


def inputs(problem: Problem) -> list[str]:
    return unmet(
        [(problem.dtype in (torch.bfloat16, torch.float16), f"takes bf16 or fp16 inputs, not {problem.dtype}")]
    )


def latent_rows(problem: Problem) -> list[str]:
    config, cache, placement = problem.config, problem.cache, problem.placement
    assert config and cache and placement
    return unmet(
        [
            (config.latent_dim == 512, f"takes a latent_dim of 512, not {config.latent_dim}"),
            (config.rope_dim in (0, 64), f"takes a rope_dim of 64 or 0, not {config.rope_dim}"),
            (cache.latent_format == "plain" or cache.fp8 == torch.float8_e4m3fn, f"takes e4m3fn, not {cache.fp8}"),
            (placement.latent_alignment == 16, "needs latent rows on 16-byte boundaries"),
        ]
    )


def index_keys(problem: Problem) -> list[str]:
    config, cache, placement = problem.config, problem.cache, problem.placement
    assert config and cache and placement
    return unmet(
        [
            (config.index_dim == 128, f"takes an index_dim of 128, not {config.index_dim}"),
            (cache.index_format == "plain" or cache.fp8 == torch.float8_e4m3fn, f"takes e4m3fn, not {cache.fp8}"),
            (placement.index_alignment == 16, "needs index pages on 16-byte boundaries"),
        ]
    )


def latent_constants(rope_dim: int, cache: Layout) -> dict[str, int]:
    raw = cache.latent_format == "fp8_raw"
    return {"FP8": raw or cache.latent_format == "fp8", "RAW": raw, "ROPE": rope_dim, "PAGE": cache.page_size}


def index_constants(cache: Layout) -> dict[str, int]:
    formats = {"PLAIN_KEYS": cache.index_format == "plain", "PRESHUFFLED": cache.index_format == "fp8_preshuffled"}
    return formats | {"HADAMARD": cache.hadamard, "PAGE": cache.page_size}


def is_mostly_prompts(tokens: int, plan: PlanLimits) -> bool:
    """Whether blocks may be dealt several tokens beforehand.

    A prompt's neighbours cost alike. With a few tokens each from requests of all lengths, that has taken 1.4 times as
    long as letting the GPU hand them out.
    """
    return tokens > _PROMPT_TOKENS * plan.max_requests
