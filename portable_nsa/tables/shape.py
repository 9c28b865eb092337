"""The facts about a call by which a table is looked up."""

from typing import NamedTuple

import torch

from ..config import Config
from ..contract.formats import Layout
from ..contract.schedule import MAX_GROUP, PlanLimits
from ..ops import AttendCall, Problem, ScoreCall, TopkCall

LARGEST = 1 << 62


class Shape(NamedTuple):
    """An operation leaves the facts that do not bear on it at their defaults."""

    operation: str
    heads: int = 0  # attend: the rank's; score: the indexer's
    format: str = ""  # of the rows or keys that it reads; topk: "packed" or "dense"
    width: int = 0  # values in a row or a key; topk: k
    dtype: str = ""  # of the queries
    fp8: str = ""  # the cache's flavour
    tokens: int = 0  # attend, topk
    drafts: int = 0  # score: tokens of a request
    positions: int = 0  # that the table can hold. topk: for one request; score: for all

    def unbatched(self) -> "Shape":
        """One shape for every batch, as `batch_invariant` needs. Top-k is exact, however it is launched."""
        if self.operation == "score":
            return self._replace(drafts=MAX_GROUP // 2, positions=LARGEST)
        return self._replace(tokens=LARGEST) if self.operation == "attend" else self


def scoring(config: Config, cache: Layout, dtype: torch.dtype | None) -> Shape:
    """Without the facts of a batch."""
    return Shape("score", config.index_heads, str(cache.index_format), config.index_dim, _name(dtype), _name(cache.fp8))


def of_score(config: Config, cache: Layout, dtype: torch.dtype | None, plan: PlanLimits) -> Shape:
    requests = max(1, min(plan.max_requests, plan.max_tokens))
    drafts = max(1, -(-plan.max_tokens // requests))
    return scoring(config, cache, dtype)._replace(drafts=drafts, positions=max(1, requests * plan.capacity))


def of_score_call(call: ScoreCall) -> Shape:
    found = of_score(call.cache.config, call.cache.layout, call.index_q.dtype, call.tokens.limits)
    return found._replace(heads=call.index_q.shape[1])  # a cache's config need not have the call's heads


def of_topk(k: int, packed: bool, rows: int, columns: int) -> Shape:
    return Shape("topk", format="packed" if packed else "dense", width=k, tokens=max(1, rows), positions=columns)


def of_topk_call(call: TopkCall) -> Shape:
    rows, k = call.out.shape
    columns = call.scores.shape[1] if call.tokens is None else call.tokens.limits.capacity
    return of_topk(k, call.tokens is not None and call.pass_index is not None, rows, columns)


def of_attend(config: Config, cache: Layout, dtype: torch.dtype | None, tokens: int) -> Shape:
    rows = str(cache.latent_format), config.latent_dim + config.rope_dim, _name(dtype), _name(cache.fp8)
    return Shape("attend", config.heads, *rows, tokens=max(1, tokens))


def of_attend_call(call: AttendCall) -> Shape:
    rows, heads, _ = call.out.shape
    found = of_attend(call.cache.config, call.cache.layout, call.out.dtype, LARGEST if call.batch_invariant else rows)
    return found._replace(heads=heads)


def of_problem(operation: str, problem: Problem) -> Shape | None:
    """That of the largest call which the plan allows. None for what is never tuned."""
    config, plan, cache = problem.config, problem.plan, problem.cache
    if not (config and plan and cache):
        return None
    if operation == "score":
        return of_score(config, cache, problem.dtype, plan)
    if operation == "topk":
        return of_topk(problem.width, problem.packed, plan.max_tokens, plan.capacity)
    return of_attend(config, cache, problem.dtype, plan.max_tokens) if operation == "attend" else None


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
