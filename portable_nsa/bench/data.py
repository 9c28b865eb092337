"""A workload's data: `WorkloadData(WORKLOADS["3"], SharedCaches(device))`. Every contender reads the same bytes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import Batch
from ..reference import compare, formats
from ..reference.compare import ATTENTION_TOLERANCE, SCORE_TOLERANCE
from .caches import GPU_PAGES, SharedCaches
from .workloads import PAGE_SIZE, Workload

__all__ = ["GPU_PAGES", "Sample", "SharedCaches", "WorkloadData", "sampled_tokens"]

_SAMPLES = 6
_DRAFT_NOISE = 0.15  # leaves two drafts of a request about 80% of their picks in common
_NEIGHBOUR_NOISE = 0.3  # leaves two tokens of a request about half


class Sample(NamedTuple):
    """A token whose results are checked."""

    copy: int
    token: int
    slots: Tensor  # of the rows that it sees
    scores: Tensor  # of the keys that it sees


class WorkloadData:
    """Queries, and for each copy of the call a table of other pages, scattered over the pool.

    `rows` and `keys` are the cache with a slot for each row, and for each key.
    """

    def __init__(self, workload: Workload, pool: SharedCaches, copies: int | None = None) -> None:
        config, tokens, device = workload.config, workload.tokens, pool.device
        if config.initial or config.local or not config.topk:
            raise ValueError(f"workload {workload.name} must pick by scores alone, got {config}")
        self.workload, self.config, self.pool, self.device = workload, config, pool, device
        self.copies = copies or workload.copies
        self.cache = pool.cache_for(workload)
        self.rows, self.keys = self.cache._view("latent"), self.cache._view("index")
        self.window = pool.window(config, workload.latent_format) if config.window else None
        pool.generator.manual_seed(1)  # a row's data does not depend on which rows ran before it
        self.q = pool.randn(tokens, config.heads, config.latent_dim + config.rope_dim, dtype=workload.dtype)
        self.index_q = self._per_token(config.index_heads, config.index_dim).to(workload.dtype)
        self.weights = self._per_token(config.index_heads)
        self.page_tables = self._scatter_pages()
        prefixes = torch.tensor(workload.contexts, dtype=torch.int32, device=device) - workload.new
        self.visible = (prefixes[:, None] + torch.arange(1, workload.new + 1, device=device)).flatten().int()
        self.batches = [self._batch(pages, prefixes) for pages in self.page_tables]
        self.within = self._candidate_blocks() if workload.blocks == "within" else None

    @functools.cached_property
    def samples(self) -> list[Sample]:
        samples = []
        for number, token in enumerate(sampled_tokens(self.workload.tokens)):
            copy, (request, node) = number % self.copies, divmod(token, self.workload.new)
            visible = self.workload.contexts[request] - self.workload.new + node + 1
            pages = self.page_tables[copy][request]
            keys = _slots(pages, PAGE_SIZE)[: visible // self.config.ratio]
            scores = compare.scores(self.keys, keys, self.index_q[token], self.weights[token])
            rows = _slots(pages, self.rows.page_size)[: visible // self.config.stride]
            samples.append(Sample(copy, token, rows, scores))
        return samples

    @functools.cached_property
    def window_positions(self) -> Tensor:
        """[tokens, window]: the latest first, and -1 before the start."""
        return (self.visible[:, None] - 1 - torch.arange(self.config.window, device=self.device)).clamp(min=-1).int()

    def new_rows(self) -> tuple[Tensor, Tensor]:
        """Latent rows and index keys for `store`."""
        config, randn = self.config, functools.partial(self.pool.randn, self.workload.tokens, dtype=self.q.dtype)
        return randn(config.latent_dim + config.rope_dim), randn(config.index_dim)

    def slots_of(self, copy: int, picks: Tensor, page_size: int | None = None) -> Tensor:
        """Positions as int32 slots, -1 staying -1. They count rows, unless `page_size` is that of something else."""
        size, positions = page_size or self.rows.page_size, picks.clamp(min=0).long().view(len(self.page_tables[0]), -1)
        slots = self.page_tables[copy].gather(1, positions // size) * size + positions % size
        return slots.view(picks.shape).int().masked_fill(picks < 0, -1)

    def check_picks(self, picks: Sequence[Tensor], as_slots: bool = False) -> float:
        """The worst error of the sampled tokens, given each copy's positions or slots. Raises if it is too large."""

        def error(sample: Sample) -> float:
            names = sample.slots if as_slots else torch.arange(len(sample.slots), device=self.device)
            own, scores = picks[sample.copy][sample.token], sample.scores
            if self.within is not None:
                scores = scores.masked_fill(
                    self.hidden(slice(sample.token, sample.token + 1))[0, : len(scores)], -torch.inf
                )
            if self.config.pool > 1:
                return _pooled_error(scores, names, own, self.config.pool, self.config.topk)
            return compare.selection_error(scores, names, own, self.config.topk)

        return self.check("picks", error, SCORE_TOLERANCE)

    def check_blocks(self, blocks: Sequence[Tensor]) -> float:
        """Candidate blocks rank by their best score, and the newest comes first."""

        def error(sample: Sample) -> float:
            size = self.config.block_size
            padded = torch.nn.functional.pad(sample.scores, (0, -len(sample.scores) % size), value=-torch.inf)
            best = padded.view(-1, size).amax(1)
            best[-1] = torch.inf
            names = torch.arange(len(best), device=self.device)
            return compare.selection_error(best, names, blocks[sample.copy][sample.token], self.config.blocks)

        return self.check("blocks", error, SCORE_TOLERANCE)

    def check_outputs(self, picks: Sequence[Tensor], outs: Sequence[Tensor], as_slots: bool = False) -> float:
        def error(sample: Sample) -> float:
            own, config = picks[sample.copy][sample.token], self.config
            rows = formats.read_latent(self.rows, own[own >= 0] if as_slots else sample.slots[own[own >= 0].long()])
            if self.window is not None:
                latest = self.slots_of(sample.copy, self.window_positions, self.window.page_size)[sample.token]
                rows = torch.cat([rows, formats.read_latent(self.window, latest[latest >= 0])])
            expected = (self.q[sample.token].float() @ rows.T * config.scale).softmax(1) @ rows[:, : config.latent_dim]
            out = outs[sample.copy][sample.token, : config.heads]
            return float(compare.relative_errors(out[None], expected[None]))

        return self.check("output", error, ATTENTION_TOLERANCE)

    def check(self, what: str, error: Callable[[Sample], float], tolerance: float) -> float:
        return max(compare.require(f"{what} of token {s.token}", error(s), tolerance) for s in self.samples)

    def hidden(self, tokens: slice) -> Tensor:
        """[tokens, keys of the widest table]: whether a key lies outside the token's candidate blocks."""
        assert self.within is not None
        within, count = self.within[tokens].long(), self.page_tables[0].shape[1] * PAGE_SIZE // self.config.block_size
        hidden = within.new_ones((len(within), count + 1), dtype=torch.bool).scatter_(1, within + 1, False)
        return hidden[:, 1:].repeat_interleave(self.config.block_size, 1)

    def _per_token(self, *shape: int) -> Tensor:
        requests = len(self.workload.contexts)
        values = self.pool.randn(requests, self.workload.new, *shape, dtype=torch.float32)
        if self.workload.shared_picks or self.workload.keys == "neighbours":
            noise = _DRAFT_NOISE if self.workload.shared_picks else _NEIGHBOUR_NOISE
            values = self.pool.randn(requests, 1, *shape, dtype=torch.float32) + noise * values
        return values.flatten(0, 1)

    def _candidate_blocks(self) -> Tensor:
        """What an earlier layer might have left: the newest block and random others, ascending, then -1."""
        config = self.config
        newest = (self.visible[:, None] // config.ratio - 1) // config.block_size
        numbers = torch.arange(max(int(newest.max()) + 1, config.blocks), device=self.device)
        ranks = self.pool.randn(len(newest), len(numbers), dtype=torch.float32)
        ranks = ranks.masked_fill(numbers == newest, torch.inf).masked_fill(numbers > newest, -torch.inf)
        blocks = ranks.topk(config.blocks).indices.sort().values
        return blocks.masked_fill(blocks > newest, -1).int()

    def _scatter_pages(self) -> list[Tensor]:
        pool, needed, ratio = self.pool, sum(self.workload.pages), self.config.ratio
        if needed > pool.pages:
            raise ValueError(f"workload {self.workload.name} needs a pool of {needed} pages, got {pool.pages}")
        counts = [count // ratio for count in self.workload.pages]
        order = torch.randperm(pool.pages // ratio, dtype=torch.int32, device=self.device, generator=pool.generator)
        used = torch.arange(max(counts), device=self.device) < torch.tensor(counts, device=self.device)[:, None]
        numbers = used.flatten().cumsum(0).view(used.shape) - 1
        return [order[(numbers + copy * sum(counts)) % len(order)] * used for copy in range(self.copies)]

    def _batch(self, pages: Tensor, prefixes: Tensor) -> Batch:
        workload, size = self.workload, self.workload.page_size
        if workload.capacity is not None:
            pages = torch.nn.functional.pad(pages, (0, workload.capacity // size - pages.shape[1]))
        table, page_size = (_slots(pages, size), 1) if workload.slot_table else (pages, size)
        if workload.prefill:
            new_lens = torch.full_like(prefixes, workload.new)
            return Batch.extend(table, prefixes, new_lens, page_size=page_size, num_tokens=workload.tokens)
        return Batch.verify(table, prefixes, workload.new, page_size=page_size)


def sampled_tokens(tokens: int) -> list[int]:
    """The first, the last, and some between."""
    return sorted({round((tokens - 1) * i / (_SAMPLES - 1)) for i in range(_SAMPLES)})


def _slots(pages: Tensor, size: int) -> Tensor:
    offsets = torch.arange(size, dtype=torch.int32, device=pages.device)
    return (pages.unsqueeze(-1) * size + offsets).flatten(-2)


def _pooled_error(scores: Tensor, names: Tensor, picks: Tensor, pool: int, topk: int) -> float:
    """The picks must be whole groups, and all the rows that no key stands for yet."""
    chosen = torch.isin(names.long(), picks.long())
    groups, tail = chosen[: len(scores) * pool].view(-1, pool), chosen[len(scores) * pool :]
    whole = groups.all(1)
    if not torch.equal(whole, groups.any(1)) or not tail.all() or (picks[int(chosen.sum()) :] != -1).any():
        return torch.inf
    keys = torch.arange(len(scores), device=scores.device)
    return compare.selection_error(scores, keys, keys[whole], topk) if len(scores) else 0
