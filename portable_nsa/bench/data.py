"""A workload's data: `WorkloadData(WORKLOADS["3"], SharedCaches(device))`. Every contender reads the same bytes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch import Batch
from ..cache import Cache
from ..config import Config
from ..reference import compare, formats
from ..reference.compare import ATTENTION_TOLERANCE, SCORE_TOLERANCE
from .workloads import PAGE_SIZE, Workload

GPU_PAGES = 1 << 17  # 8M slots: twice the largest workload, and far more than any L2
_LATENT_PERIOD = 251  # distinct pages of latent rows; a prime, so that a wrong address finds other values
_CHUNK_PAGES = 1 << 13
_SAMPLES = 6
_DRAFT_NOISE = 0.15  # leaves two drafts of a request about 80% of their picks in common


class SharedCaches:
    """Caches full of Gaussian rows, filled at first use and shared by all workloads."""

    def __init__(self, device: torch.device, pages: int = GPU_PAGES) -> None:
        self.device, self.pages = device, pages
        self.generator = torch.Generator(device).manual_seed(0)
        self._latents: dict[str, Tensor] = {}
        self._index: Tensor | None = None

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self.generator)

    def cache(self, config: Config, latent_format: str) -> Cache:
        if self._index is None:
            self._index = self._fill_index(config)
        if latent_format not in self._latents:
            self._latents[latent_format] = self._fill_latent(config, latent_format)
        layout: dict[str, Any] = {"page_size": PAGE_SIZE, "latent_format": latent_format, "index_format": "fp8"}
        return Cache.wrap(
            config, self._latents[latent_format], self._index, hadamard=True, power_of_two_scales=True, **layout
        )

    def _fill_index(self, config: Config) -> Tensor:
        """Keys never repeat, since ties would change top-k's work. Gaussian rows need no rotation."""
        sample = Cache.allocate(config, 1, device=self.device)
        assert sample.index is not None
        index = torch.empty(self.pages, *sample.index.shape[1:], dtype=torch.uint8, device=self.device)
        for pages in index.split(_CHUNK_PAGES):
            codes, scales = formats.quantise(self.randn(len(pages), PAGE_SIZE, config.index_dim), sample.layout.fp8)
            torch.cat([codes.flatten(1), scales.view(torch.uint8)], dim=1, out=pages)
        return index

    def _fill_latent(self, config: Config, latent_format: str) -> Tensor:
        period = Cache.allocate(
            config, min(self.pages, _LATENT_PERIOD), latent_format=latent_format, device=self.device
        )
        slots = torch.arange(period.num_slots, device=self.device)
        formats.write_latent(period, slots, *(self.randn(len(slots), n) for n in (config.latent_dim, config.rope_dim)))
        assert period.latent is not None
        return torch.cat([period.latent] * -(-self.pages // len(period.latent)))[: self.pages]


class Sample(NamedTuple):
    """A token whose results are checked."""

    copy: int
    token: int
    slots: Tensor  # of the positions that it sees
    scores: Tensor


class WorkloadData:
    """Queries, and for each copy of the call a table of other pages, scattered over the pool."""

    def __init__(self, workload: Workload, pool: SharedCaches, copies: int | None = None) -> None:
        config, tokens, device = workload.config, workload.tokens, pool.device
        self.workload, self.config, self.pool, self.device = workload, config, pool, device
        self.copies = copies or workload.copies
        self.cache = pool.cache(config, workload.latent_format)
        pool.generator.manual_seed(1)  # a row's data does not depend on which rows ran before it
        self.q = pool.randn(tokens, config.heads, config.latent_dim + config.rope_dim)
        self.index_q = self._per_token(config.index_heads, config.index_dim).bfloat16()
        self.weights = self._per_token(config.index_heads)
        self.page_tables = self._scatter_pages()
        prefixes = torch.tensor(workload.contexts, dtype=torch.int32, device=device) - workload.new
        self.visible = (prefixes[:, None] + torch.arange(1, workload.new + 1, device=device)).flatten().int()
        self.batches = [self._batch(pages, prefixes) for pages in self.page_tables]

    @functools.cached_property
    def samples(self) -> list[Sample]:
        """The first token, the last, and some between, spread over the copies."""
        last, samples = self.workload.tokens - 1, []
        for number, token in enumerate(sorted({round(last * i / (_SAMPLES - 1)) for i in range(_SAMPLES)})):
            copy, (request, node) = number % self.copies, divmod(token, self.workload.new)
            visible = self.workload.contexts[request] - self.workload.new + node + 1
            slots = _slots(self.page_tables[copy][request])[:visible]
            scores = compare.scores(self.cache, slots, self.index_q[token], self.weights[token])
            samples.append(Sample(copy, token, slots, scores))
        return samples

    def new_rows(self) -> tuple[Tensor, Tensor]:
        """Latent rows and index keys for `store`."""
        config, tokens = self.config, self.workload.tokens
        return self.pool.randn(tokens, config.latent_dim + config.rope_dim), self.pool.randn(tokens, config.index_dim)

    def slots_of(self, copy: int, picks: Tensor) -> Tensor:
        """Positions as int32 slots, -1 staying -1."""
        positions = picks.clamp(min=0).long().view(len(self.workload.contexts), -1)
        slots = self.page_tables[copy].gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        return slots.view(picks.shape).int().masked_fill(picks < 0, -1)

    def check_picks(self, picks: Sequence[Tensor], as_slots: bool = False) -> float:
        """The worst error of the sampled tokens, given each copy's positions or slots. Raises if it is too large."""

        def error(sample: Sample) -> float:
            names = sample.slots if as_slots else torch.arange(len(sample.slots), device=self.device)
            return compare.selection_error(sample.scores, names, picks[sample.copy][sample.token], self.config.topk)

        return self.check("picks", error, SCORE_TOLERANCE)

    def check_outputs(self, picks: Sequence[Tensor], outs: Sequence[Tensor], as_slots: bool = False) -> float:
        def error(sample: Sample) -> float:
            own = picks[sample.copy][sample.token]
            slots = own[own >= 0] if as_slots else sample.slots[own[own >= 0].long()]
            out = outs[sample.copy][sample.token, : self.config.heads]
            return compare.attention_error(self.cache, slots, self.q[sample.token], out)

        return self.check("output", error, ATTENTION_TOLERANCE)

    def check(self, what: str, error: Callable[[Sample], float], tolerance: float) -> float:
        return max(compare.require(f"{what} of token {s.token}", error(s), tolerance) for s in self.samples)

    def _per_token(self, *shape: int) -> Tensor:
        requests = len(self.workload.contexts)
        values = self.pool.randn(requests, self.workload.new, *shape, dtype=torch.float32)
        if self.workload.shared_picks:
            values = self.pool.randn(requests, 1, *shape, dtype=torch.float32) + _DRAFT_NOISE * values
        return values.flatten(0, 1)

    def _scatter_pages(self) -> list[Tensor]:
        counts, pool = self.workload.pages, self.pool
        if sum(counts) > pool.pages:
            raise ValueError(f"workload {self.workload.name} needs a pool of {sum(counts)} pages, got {pool.pages}")
        order = torch.randperm(pool.pages, dtype=torch.int32, device=self.device, generator=pool.generator)
        used = torch.arange(max(counts), device=self.device) < torch.tensor(counts, device=self.device)[:, None]
        numbers = used.flatten().cumsum(0).view(used.shape) - 1
        return [order[(numbers + copy * sum(counts)) % pool.pages] * used for copy in range(self.copies)]

    def _batch(self, pages: Tensor, prefixes: Tensor) -> Batch:
        workload = self.workload
        if workload.capacity is not None:
            pages = torch.nn.functional.pad(pages, (0, workload.capacity // PAGE_SIZE - pages.shape[1]))
        table, page_size = (_slots(pages), 1) if workload.slot_table else (pages, PAGE_SIZE)
        if workload.prefill:
            new_lens = torch.full_like(prefixes, workload.new)
            return Batch.extend(table, prefixes, new_lens, page_size=page_size, num_tokens=workload.tokens)
        return Batch.verify(table, prefixes, workload.new, page_size=page_size)


def _slots(pages: Tensor) -> Tensor:
    offsets = torch.arange(PAGE_SIZE, dtype=torch.int32, device=pages.device)
    return (pages.unsqueeze(-1) * PAGE_SIZE + offsets).flatten(-2)
