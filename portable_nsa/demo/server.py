"""Serves a batch of requests as an engine would, through the public interface alone."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import Batch, Cache, Plan, SparseAttention, accept
from ..bench.timing import capture
from ..runtime.dispatch import Choice
from .model import VOCABULARY, Drafter, Model

_Result = TypeVar("_Result")


class Attended(NamedTuple):
    picks: Tensor
    out: Tensor


class Verified(NamedTuple):
    """What one decode or verify step saw and decided."""

    prefixes: Tensor  # -1 for a finished request
    budgets: Tensor
    drafts: Tensor
    picks: Tensor
    out: Tensor
    logits: Tensor
    tokens: Tensor
    counts: Tensor
    path: Tensor


@dataclasses.dataclass(eq=False)
class Server:
    """`history[r, :lengths[r]]` is in the cache, and the token after it is the next step's root."""

    attn: SparseAttention
    cache: Cache
    table: Tensor
    prompts: Sequence[int]
    limits: Tensor  # a request finishes when it has this many tokens, the prompt's included
    kernels: Choice
    tbo: bool

    def __post_init__(self) -> None:
        device, shape = self.attn.device, (len(self.prompts), self.table.shape[1] * self.cache.page_size)
        self.model = Model(self.attn.config, device)
        generator = torch.Generator(device).manual_seed(1)
        self.history = torch.randint(VOCABULARY, shape, device=device, generator=generator)
        self.lengths = torch.tensor(self.prompts, device=device) - 1
        self.plans: list[Plan] = []  # the latest phase's, one for each half
        self._streams = [torch.cuda.Stream(device) for _ in range(2)] if self.tbo and device.type == "cuda" else []

    @property
    def budgets(self) -> Tensor:
        return (self.limits - 1 - self.lengths).clamp(min=0)

    def chunks(self, size: int) -> Iterator[list[tuple[int, int, int]]]:
        """The prefill's steps, as (request, prefix, new) with `size` tokens in all."""
        chunk, room = [], size
        for request, prompt in enumerate(self.prompts):
            prefix = 0
            while prefix < prompt - 1:
                new = min(room, prompt - 1 - prefix)
                chunk.append((request, prefix, new))
                prefix, room = prefix + new, room - new
                if not room:
                    yield chunk
                    chunk, room = [], size
        if chunk:
            yield chunk

    def prefiller(self, size: int) -> Callable[[list[tuple[int, int, int]]], Attended]:
        """Runs one of `chunks(size)`."""
        idle, requests = Batch.extend(self.table, [], [], page_size=self.cache.page_size), len(self.prompts)
        plans = [self.attn.plan(half, max_requests=requests, max_tokens=size) for half in self._halves(idle)]
        self.plans = plans

        def step(chunk: list[tuple[int, int, int]]) -> Attended:
            rows, prefixes, new_lens = zip(*chunk, strict=True)
            halves = self._halves(
                Batch.extend(self.table, prefixes, new_lens, page_size=self.cache.page_size, rows=rows)
            )
            tokens = torch.cat([self.history[row, prefix : prefix + new] for row, prefix, new in chunk])
            results = self._layer(plans, halves, tokens, lambda plan, half, attended: attended)
            return Attended(*map(_joined, zip(*results, strict=True)))

        return step

    def verifier(self, drafter: Drafter) -> Callable[[], Verified]:
        """Drafts, verifies, accepts and commits: on a GPU, as one graph. With one node that is a decode step."""
        prefixes, nodes = torch.full_like(self.lengths, -1), drafter.nodes
        parents = drafter.parents if drafter.tree else None
        halves = self._halves(
            Batch.verify(self.table, prefixes, nodes, parents=parents, page_size=self.cache.page_size)
        )
        plans = self.plans = [self.attn.plan(half) for half in halves]

        def step() -> Verified:
            budgets = self.budgets
            prefixes.copy_(torch.where(budgets > 0, self.lengths, -1))
            drafts = drafter.draft(self.history.gather(1, self.lengths[:, None]).squeeze(1))

            def decide(plan: Plan, half: Batch, attended: Attended) -> tuple[Tensor, ...]:
                own = slice(half.token_slice.start // nodes, half.token_slice.stop // nodes)
                logits = self.model.logits(drafts[own].flatten(), attended.out).view(-1, nodes, VOCABULARY)
                result = accept(drafts[own], logits, plan=plan, max_new=budgets[own], kernels=self.kernels)
                self.attn.commit(plan, self.cache, result)
                return *attended, logits, *result

            results = self._layer(plans, halves, drafts.flatten(), decide)
            verified = Verified(prefixes, budgets, drafts, *map(_joined, zip(*results, strict=True)))
            places = self.lengths[:, None] + torch.arange(1, nodes + 1, device=self.lengths.device)
            self.history.scatter_(1, places, verified.tokens.clamp(min=0))
            self.lengths += verified.counts
            return verified

        return self._graphed(step) if self.attn.device.type == "cuda" else step

    def _halves(self, batch: Batch) -> tuple[Batch, ...]:
        return batch.split() if self.tbo else (batch,)

    def _layer(
        self,
        plans: Sequence[Plan],
        halves: Sequence[Batch],
        tokens: Tensor,
        then: Callable[[Plan, Batch, Attended], _Result],
    ) -> list[_Result]:
        # Both halves store before either selects, since the cut may fall inside a request.
        for plan, half in zip(plans, halves, strict=True):
            plan.update(half)
            self._store(plan, tokens[half.token_slice], plan.positions[: half.num_tokens])
        results = []
        for number, (plan, half) in enumerate(zip(plans, halves, strict=True)):
            with self._forked(number):
                results.append(then(plan, half, self._attend(plan, tokens[half.token_slice])))
        for stream in self._streams:
            torch.cuda.current_stream().wait_stream(stream)
        return results

    def _store(self, plan: Plan, tokens: Tensor, positions: Tensor) -> None:
        self.attn.store(plan, self.cache, self.model.latent(tokens, positions), self.model.index_k(tokens, positions))

    def _attend(self, plan: Plan, tokens: Tensor) -> Attended:
        q, index_q, weights = self.model.queries(tokens)
        picks = self.attn.select(plan, self.cache, index_q, weights)
        return Attended(picks, self.attn.attend(plan, self.cache, q, picks))

    def _forked(self, number: int) -> contextlib.AbstractContextManager[object]:
        if not self._streams:
            return contextlib.nullcontext()
        self._streams[number].wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self._streams[number])

    def _graphed(self, step: Callable[[], Verified]) -> Callable[[], Verified]:
        """Captured while every request is padding, so that warming up changes nothing."""
        limits, outputs = self.limits.clone(), []
        self.limits.zero_()
        graph = capture([lambda: outputs.append(step())])
        self.limits.copy_(limits)

        def replay(kept_alive: object = step) -> Verified:  # the graph reads the tensors that `step` holds
            graph.replay()
            return outputs[-1]

        return replay


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
