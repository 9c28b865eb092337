"""An engine's state in the middle of serving: a shuffled table, a cache with history, and inputs for a step."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import Batch
from ..plan import Plan
from ..reference import compare
from . import checks, oracle
from .facts import Facts
from .geometry import lengthened
from .pool import Pool
from .spec import Setup, Step
from .subject import Subject, rounds_queries

_DISTINCT_LATENTS = 4099  # a longer history draws its latent rows from this many
_MOST_QUERIES = 1 << 20  # only cases of `store` have more, which they never read
# Factors on the latent rows and on the queries. The extremes leave fp16's range while the logits stay ordinary.
_GAINS = {"normal": (1, 1), "peaked": (1, 8), "wide": (1, 2**-3), "huge": (2**17, 2**-17), "tiny": (2**-15, 2**15)}


class Inputs(NamedTuple):
    """A layer's arguments, in the order in which `SparseAttention` takes them."""

    q: Tensor
    latent: Tensor
    index_q: Tensor
    index_k: Tensor
    index_weights: Tensor

    def rows(self, which: slice) -> "Inputs":
        return Inputs(*(tensor[which] for tensor in self))


class Scene:
    """Has pages for all of `steps`, and their prefixes cached. Page 0 and whatever is unused hold poison.

    At a geometry of the subject's, `self.setup` is refitted to it, and every step that it is given is `lengthened`.
    """

    def __init__(self, subject: Subject, setup: Setup, *steps: Step) -> None:
        self._shift = subject.geometry.shift(setup) if subject.geometry else 0
        setup = subject.geometry.refit(setup) if subject.geometry else setup
        self.subject, self.setup = subject, setup
        self.attn = setup.attention(subject.device, subject.kernels)
        requests = [request for step in steps for request in self.lengthened(step).requests()]
        history = [0] * (max((request.row for request in requests), default=0) + 1)
        lengths = history.copy()
        for row, prefix, new, _ in requests:
            # A padding request has pages too, as an engine's stale row does, so a kernel that serves it is noticed.
            history[row], lengths[row] = max(history[row], prefix), max(lengths[row], max(prefix, 0) + new)
        capacity = setup.capacity or (max(lengths) // 1024 + 1) * 1024
        self._allocate([min(length, capacity) for length in lengths], capacity)
        self._cache_history([min(length, capacity) for length in history])

    def lengthened(self, step: Step) -> Step:
        """The step as it runs, with its contexts as near a larger top-k as they were to the case's own."""
        return lengthened(step, self._shift)

    def batch(self, step: Step, *, on_device: bool = False) -> Batch:
        """With `on_device`, nothing but the kernels may read its lengths, even on a CPU."""
        convert = self.subject.tensor if on_device else list
        prefixes, rows = convert(self.lengthened(step).prefixes), None if step.rows is None else convert(step.rows)
        if isinstance(step.new, int):
            trees = step.parents and (step.parents[0] if len(step.parents) == 1 else step.parents)
            parents = None if trees is None else convert(trees)
            batch = Batch.verify(self.table, prefixes, step.new, parents=parents, page_size=self.page_size, rows=rows)
        else:
            new = convert(step.new)
            batch = Batch.extend(
                self.table, prefixes, new, page_size=self.page_size, rows=rows, num_tokens=step.num_tokens
            )
        return device_only(batch) if on_device else batch

    def plan(self, step: Step) -> Plan:
        return self.attn.plan(self.batch(step))

    def facts(self, step: Step, count: int | None = None) -> Facts:
        count = step.num_tokens if count is None else count
        return Facts(self.lengthened(step), count, self.table, self.page_size, self.cache.num_slots)

    def inputs(self, step: Step, rows: int | None = None) -> Inputs:
        """Random rows for the step's tokens, and NaN for padding."""
        setup, normal = self.setup, self.subject.normal
        padding = self.facts(step, rows).slots < 0
        count = len(padding)
        inputs = Inputs(
            self._queries(count),
            self._latents(count),
            self._index_rows(count, setup.index_heads),
            # These keys outscore the history, so a token that can see a later one picks it.
            self._index_rows(count) * 2,
            normal(count, setup.index_heads) + 0.5,
        )
        for tensor in inputs:
            if tensor.is_contiguous():  # all but repeated queries
                tensor[padding] = torch.nan
        return inputs

    def write(self, step: Step, inputs: Inputs, pool: Pool | None = None) -> None:
        """Does what `store` should, to this scene's pool or to a snapshot of it."""
        pool, slots = pool or self.pool, self.facts(step, len(inputs.q)).slots
        live = (slots >= 0).nonzero().squeeze(1)
        if self.setup.latent:
            pool.put_latent_bytes(slots[live], pool.encode_latent(inputs.latent[live]))
        if self.setup.index:
            pool.put_index_bytes(slots[live], pool.encode_index(inputs.index_k[live]))

    def stored(self, step: Step, rows: int | None = None) -> Inputs:
        """Inputs whose latent rows and index keys are already in the cache."""
        inputs = self.inputs(step, rows)
        self.write(step, inputs)
        return inputs

    def random_picks(self, step: Step, width: int | None = None) -> Tensor:
        """Each token's own position, others that it sees in any order, then -1."""
        facts, width = self.facts(step), width or self.setup.topk
        positions = torch.arange(max(width, int(facts.visible.max())), device=self.subject.device)
        keys = self.subject.uniform(step.num_tokens, len(positions)) + (positions == facts.visible[:, None] - 1)
        best, picks = keys.masked_fill(~facts.sees(slice(None), positions), -1).topk(width, dim=1)
        return picks.masked_fill(best < 0, -1).int()

    def lose_pages(self, step: Step) -> None:
        """Puts two pages of the first request's history outside the cache, and the page of the step's last token."""
        size, facts = self.page_size, self.facts(step)
        self.table[0, 128 // size], self.table[0, 320 // size] = -1, self.cache.num_slots // size
        self.table[facts.rows[-1], (facts.visible[-1] - 1) // size] = 2**24

    def check_picks(self, step: Step, inputs: Inputs, picks: Tensor) -> None:
        facts = self.facts(step, len(inputs.index_q))
        oracle.check_selection(self.pool, facts, inputs.index_q, inputs.index_weights, picks)

    def check_output(
        self, step: Step, q: Tensor, picks: Tensor, out: Tensor, lse: Tensor | None = None, sink: Tensor | None = None
    ) -> None:
        picks = torch.nn.functional.pad(picks[: len(q)], (0, 0, 0, max(0, len(q) - len(picks))), value=-1)
        tolerance = compare.ATTENTION_TOLERANCE
        if rounds_queries(self.subject.kernels["attend"], self.subject.device):
            q, tolerance = self.pool.rounded(q), compare.FP8_ATTENTION_TOLERANCE
        expected, expected_lse = oracle.attention(self.pool, self.facts(step, len(q)), q, picks, sink)
        checks.attention(out, expected, tolerance)
        if lse is not None:
            checks.lse(lse, expected_lse)

    def layer(self, plan: Plan, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The picks and the output."""
        self.attn.store(plan, self.cache, inputs.latent, inputs.index_k)
        picks = self.attn.select(plan, self.cache, inputs.index_q, inputs.index_weights)
        return picks, self.attn.attend(plan, self.cache, inputs.q, picks)

    def check_layer(self, step: Step, inputs: Inputs, before: Pool, picks: Tensor, out: Tensor) -> None:
        """`before` is a snapshot of the pool from before the layer ran."""
        self.write(step, inputs, before)
        self.pool.expect(before)
        self.check_picks(step, inputs, picks)
        self.check_output(step, inputs.q, picks, out)

    def run_layer(self, step: Step, plan: Plan, rows: int | None = None) -> tuple[Inputs, Tensor, Tensor]:
        """Runs a layer on fresh inputs, and checks the cache, the picks and the output."""
        inputs, before = self.inputs(step, rows), self.pool.snapshot()
        picks, out = self.layer(plan, inputs)
        self.check_layer(step, inputs, before, picks, out)
        return inputs, picks, out

    def _allocate(self, lengths: list[int], capacity: int) -> None:
        setup, device, size = self.setup, self.subject.device, self.setup.page_size
        counts = [-(-length // size) for length in lengths]
        self.pool = Pool(setup, sum(counts) + 2, device)
        self.cache = self.pool.cache
        # Unused entries lie outside the cache, on either side.
        table = torch.full((len(lengths), -(-capacity // size)), -1, device=device)
        table[:, 1::2] = (1 << 30) // size
        for row, pages in enumerate((self.subject.permutation(sum(counts)) + setup.first_page + 1).split(counts)):
            table[row, : len(pages)] = pages
        if setup.slot_table:
            # The slots of odd pages are shuffled too: a slot table promises no runs, but a kernel may look for them.
            pages = table[..., None]
            offsets = torch.where(pages % 2 == 1, self.subject.permutation(size), torch.arange(size, device=device))
            table = (pages * size + offsets).flatten(1)[:, :capacity]
        self.table, self.page_size = table.to(setup.table_dtype).contiguous(), 1 if setup.slot_table else size

    def _cache_history(self, lengths: list[int]) -> None:
        setup, pool, facts = self.setup, self.pool, self.facts(Step([], 1))
        positions = [torch.arange(length, device=self.subject.device) for length in lengths]
        slots = torch.cat([facts.locate(torch.full_like(part, row), part) for row, part in enumerate(positions)])
        if not len(slots):
            return
        if setup.latent:
            rows = pool.encode_latent(self._latents(min(len(slots), _DISTINCT_LATENTS)), setup.free_scales)
            pool.put_latent_bytes(slots, rows[self.subject.permutation(len(slots)) % len(rows)])
        if setup.index:
            for part in slots.split(1 << 16):
                pool.put_index_bytes(part, pool.encode_index(self._index_rows(len(part)), setup.free_scales))

    def _queries(self, count: int) -> Tensor:
        setup = self.setup
        distinct = count if count * setup.heads <= _MOST_QUERIES else 1
        queries = self.subject.normal(distinct, setup.heads, setup.latent_dim + setup.rope_dim)
        return (queries * _GAINS[setup.values][1]).to(setup.dtype).expand(count, -1, -1)

    def _latents(self, count: int) -> Tensor:
        setup, width = self.setup, self.setup.latent_dim + self.setup.rope_dim
        tiles = -(-width // 128)
        # Every tile has its own size, so a scale that is applied to the wrong one shows.
        low, high = (-9, 5) if setup.values == "wide" else (-2, 1)
        sizes = torch.exp2(low + (high - low) * self.subject.uniform(count, tiles)).repeat_interleave(128, dim=1)
        rows = self.subject.normal(count, width) * sizes[:, :width] * _GAINS[setup.values][0]
        if setup.values == "wide":
            rows[:, 7::97] *= 8
        return rows.to(setup.dtype)

    def _index_rows(self, *shape: int) -> Tensor:
        rows = self.subject.normal(*shape, self.setup.index_dim) * (0.6 + 0.6 * self.subject.uniform(*shape, 1))
        return ((rows * 1024).round() / 1024 + 0.0).to(self.setup.dtype)


def device_only(batch: Batch) -> Batch:
    """The batch as it would be with its tensors on a GPU, where the host cannot check them."""
    inputs = {"new_lens": batch._new_lens, "rows": batch._rows}
    return dataclasses.replace(batch, _on_host=frozenset(name for name in inputs if isinstance(inputs[name], int)))
