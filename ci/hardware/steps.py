"""A serving step of a benchmark workload, at its real sizes, for a card that only compiles. No tensor is touched."""

from collections.abc import Callable
from typing import Any

import torch
from triton.compiler import CompiledKernel

import portable_nsa as nsa
from portable_nsa.bench.data import GPU_PAGES
from portable_nsa.bench.workloads import PAGE_SIZE, Workload
from portable_nsa.devices import target
from portable_nsa.devices.target import Target
from portable_nsa.runtime import dispatch

from . import cards

_VOCABULARY = 154_880


def compiled(card: Target, work: Callable[..., None], *arguments: Any, **options: Any) -> list[CompiledKernel]:
    """The distinct kernels that `work` launches on the card."""
    launched: dict[str, CompiledKernel] = {}
    with cards.pretend(card, lambda kernel, *_: launched.setdefault(kernel.hash, kernel)):
        work(*arguments, **options)
    return list(launched.values())


def layer(workload: Workload, kernels: dispatch.Choice, index_format: str = "fp8", trees: bool = False) -> None:
    config, tokens, requests = workload.config, workload.tokens, len(workload.contexts)
    sample = nsa.Cache.allocate(config, 1, latent_format=workload.latent_format, index_format=index_format)
    # AMD's compiler takes another path for tensors of 2 GiB and more, as a server's caches are.
    latent, index = (pages.new_empty((GPU_PAGES // 2, *pages.shape[1:])) for pages in (sample.latent, sample.index))
    formats = {"latent_format": workload.latent_format, "index_format": index_format, "fp8": target.CPU.fp8}
    cache = nsa.Cache.wrap(
        config, latent, index, page_size=PAGE_SIZE, hadamard=True, power_of_two_scales=True, **formats
    )
    table = torch.zeros(requests, max(workload.pages), dtype=torch.int32)
    prefixes = torch.tensor(workload.contexts, dtype=torch.int32) - workload.new
    if workload.prefill:
        batch = nsa.Batch.extend(table, prefixes, [workload.new] * requests)
    else:
        batch = nsa.Batch.verify(table, prefixes, workload.new, parents=_star(workload) if trees else None)
    attn = nsa.SparseAttention(config, device="cpu", kernels=kernels)
    plan, width = attn.plan(batch), config.latent_dim + config.rope_dim
    shapes = (config.heads, width), (width,), (config.index_heads, config.index_dim), (config.index_dim,)
    rows = (torch.empty(tokens, *shape, dtype=torch.bfloat16) for shape in shapes)
    attn(plan, cache, *rows, torch.empty(tokens, config.index_heads))
    if trees:
        drafts = torch.zeros(requests, workload.new, dtype=torch.int64)
        logits = torch.empty(requests, workload.new, _VOCABULARY)
        attn.commit(plan, cache, nsa.accept(drafts, logits, plan=plan, kernels=kernels))


def sampling(kernels: dispatch.Choice) -> None:
    """Verify with every filter on, which launches each of accept's kernels."""
    drafts, logits = torch.zeros(32, 4, dtype=torch.int64), torch.empty(32, 4, _VOCABULARY)
    nsa.accept(drafts, logits, temperature=0.7, top_k=50, top_p=0.9, kernels=kernels)


def _star(workload: Workload) -> list[int]:
    return [-1] + [0] * (workload.new - 1)
