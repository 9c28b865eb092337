"""One step of a benchmark workload at its real sizes, in the formats that SGLang keeps on an MI355X."""

import numpy as np
import torch
from torch import Tensor

import portable_nsa as nsa
from portable_nsa.bench.workloads import PAGE_SIZE, Workload

_POOL_PAGES = 1 << 16  # latent rows past 2 GiB, as a server's are, for which AMD's compiler takes another path
_FILLED_PAGES = 64  # all tables name these, so the rest of the pool is never touched. No count depends on that


class Step:
    """Make it under `cards.pretend`, since its plan is the card's."""

    def __init__(self, workload: Workload) -> None:
        config, requests, random = workload.config, len(workload.contexts), torch.Generator().manual_seed(0)
        self.workload, self.config = workload, config
        latent_format = "plain" if workload.latent_format == "plain" else "fp8_raw"
        self.cache = _cache(config, latent_format, random)
        self.table = torch.randint(_FILLED_PAGES, (requests, max(workload.pages)), generator=random).int()
        prefixes = torch.tensor(workload.contexts, dtype=torch.int32) - workload.new
        self.rows = torch.arange(requests).repeat_interleave(workload.new)
        self.lengths = (prefixes[:, None] + torch.arange(1, workload.new + 1)).flatten().int()
        self.attn = nsa.SparseAttention(config, device="cpu", kernels="rocm")
        self.plan = self.attn.plan(
            nsa.Batch.extend(self.table, prefixes, [workload.new] * requests)
            if workload.prefill
            else nsa.Batch.verify(self.table, prefixes, workload.new)
        )
        self._random = random

    def queries(self, heads: int, width: int) -> Tensor:
        """bf16 [tokens, heads, width]. Long steps repeat their first tokens' values."""
        first = torch.randn(64, heads, width, generator=self._random).bfloat16()
        return first[torch.arange(self.workload.tokens) % len(first)]

    def picks(self) -> Tensor:
        """Each token's are distinct and ascending, one from each of `topk` equal runs of what it sees."""
        topk = self.config.topk
        run = self.lengths[:, None] // topk
        return (torch.arange(topk) * run + torch.rand(len(run), topk, generator=self._random) * (run - 1)).int()

    def slots(self, picks: Tensor) -> Tensor:
        return self.table[self.rows[:, None], picks // PAGE_SIZE] * PAGE_SIZE + picks % PAGE_SIZE


def _cache(config: nsa.Config, latent_format: str, random: torch.Generator) -> nsa.Cache:
    formats = {"latent_format": latent_format, "index_format": "fp8_preshuffled"}
    filled, count = nsa.Cache.allocate(config, _FILLED_PAGES, **formats), _FILLED_PAGES * PAGE_SIZE
    writer = nsa.SparseAttention(config, device="cpu", kernels="reference")
    plan = writer.plan(nsa.Batch.extend(torch.arange(_FILLED_PAGES).int()[None], [0], [count]))
    widths = config.latent_dim + config.rope_dim, config.index_dim
    writer.store(plan, filled, *(torch.randn(count, width, generator=random).bfloat16() for width in widths))
    pools = (_pool(pages) for pages in (filled.latent, filled.index))
    return nsa.Cache.wrap(config, *pools, page_size=PAGE_SIZE, hadamard=True, fp8=filled.layout.fp8, **formats)


def _pool(filled: Tensor) -> Tensor:
    """NumPy's zeros take no memory until they are touched."""
    memory = torch.from_numpy(np.zeros(_POOL_PAGES * filled[0].nbytes, np.uint8))
    pool = memory.view(filled.dtype).view(_POOL_PAGES, *filled.shape[1:])
    pool[: len(filled)] = filled
    return pool
