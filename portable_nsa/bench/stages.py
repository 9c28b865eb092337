"""The library's kernels on a workload's data: each stage alone, and `select` + `attend` together."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..attention import SparseAttention
from ..ops import ScoreCall, TopkCall
from ..runtime import dispatch
from .data import WorkloadData
from .timing import Call, host_us, time_us

STAGES = ("score", "topk", "attend")
_LAYERS_IN_A_ROW = 6  # few enough that the launch queue never fills


class Stages:
    """For tuning: `stages.check()`, then `time_us(stages.calls("score"))`, or "topk", "attend", "select", "total"."""

    def __init__(self, data: WorkloadData, kernels: dispatch.Choice = "auto", **options: Any) -> None:
        self.data = data
        options = data.workload.changed("batch_invariant") | options
        self.attn = SparseAttention(data.config, device=data.device, kernels=kernels, **options)
        self.plans = [self.attn.plan(batch) for batch in data.batches]
        problems = self.attn._problems(self.plans[0], data.cache)
        chosen = {stage: dispatch.choose(stage, self.attn._setting.choices, problems[stage]) for stage in STAGES}
        self.providers = {stage: name for stage, (name, _) in chosen.items()}
        self.kernels = {stage: kernel for stage, (_, kernel) in chosen.items()}
        tokens, config = data.workload.tokens, data.config
        self.picks = [data.visible.new_full((tokens, config.max_picks), -2) for _ in self.plans]
        self.blocks = [data.visible.new_full((tokens, config.blocks), -2) for _ in self.plans]
        # Top-k alone neither expands picks nor heeds blocks, so it must not write those that `attend` reads.
        self._scored = [each.new_empty(tokens, config.topk) if config._extensions() else each for each in self.picks]
        self.outs: dict[int, Tensor] = {}  # each copy's latest

    def select(self, copy: int) -> None:
        data = self.data
        blocks: dict[str, Any] = {"within": data.within}
        if data.workload.blocks == "blocks_out":
            blocks["blocks_out"] = self.blocks[copy]
        self.attn.select(self.plans[copy], data.cache, data.index_q, data.weights, out=self.picks[copy], **blocks)

    def attend(self, copy: int, out: Tensor | None = None) -> None:
        """It is timed without `out`, as the engines call it and as the peers run."""
        data, plan, picks = self.data, self.plans[copy], self.picks[copy]
        self.outs[copy] = self.attn.attend(plan, data.cache, data.q, picks, window=data.window, out=out)

    def total(self, copy: int) -> None:
        self.select(copy)
        self.attend(copy)

    def layer(self, latent: Tensor, index_k: Tensor) -> Tensor:
        """The first copy's whole layer, which overwrites its new tokens' rows of the pool."""
        data = self.data
        out: Tensor = self.attn(self.plans[0], data.cache, data.q, latent, data.index_q, index_k, data.weights)
        return out

    def score(self, copy: int) -> None:
        for _ in self.kernels["score"].run(self._score_call(copy)):
            pass

    def calls(self, stage: str) -> list[Call]:
        if stage == "topk":
            # Every call rereads one set of scores, as scoring leaves them in L2.
            passes = [_kept(scores) for scores in self.kernels["score"].run(self._score_call(0))]
            return [lambda: [self.kernels["topk"].run(scores) for scores in passes]] * len(self.plans)
        run: Callable[[int], None] = getattr(self, stage)
        return [functools.partial(run, copy) for copy in range(len(self.plans))]

    def check(self) -> dict[str, float]:
        """Runs every copy, and returns the worst errors. Raises `Mismatch` if one is too large."""
        q, width = self.data.q, self.data.config.latent_dim
        for copy in range(len(self.plans)):
            self.select(copy)
            self.attend(copy, q.new_full((*q.shape[:2], width), torch.nan))  # new memory may hold an earlier result
        return self.errors()

    def measure(self) -> dict[str, Any]:
        self.check()
        times = {stage: time_us(self.calls(stage), self.data.device) for stage in (*STAGES, "total")}
        result = {"providers": self.providers, "us": times, "errors": self.errors()}  # the replays' results count too
        result["scratch_bytes"] = self._scratch_bytes()
        one_call = self.data.device.type == "cuda" and not self.data.config._extensions()  # others also pool
        result["eager_host_us"] = self._eager_host_us(_LAYERS_IN_A_ROW) if one_call else None
        result["lone_host_us"] = self._eager_host_us(1) if one_call else None
        result["first_host_us"] = self._eager_host_us(1, first=True) if one_call else None
        return result

    def errors(self) -> dict[str, float]:
        """As `check`, for whatever ran last."""
        for plan in self.plans:
            plan.check()
        if self.data.workload.blocks == "blocks_out":
            self.data.check_blocks(self.blocks)
        outs = [self.outs[copy] for copy in range(len(self.plans))]
        return {"select": self.data.check_picks(self.picks), "attend": self.data.check_outputs(self.picks, outs)}

    def _score_call(self, copy: int) -> ScoreCall:
        data, plan, out = self.data, self.plans[copy], self._scored[copy]
        tokens = plan._derived.keys.scored if plan._derived and plan._derived.keys else plan._tokens
        return ScoreCall(tokens=tokens, cache=data.keys, index_q=data.index_q, weights=data.weights, out=out)

    def _scratch_bytes(self) -> int | None:
        """All that `select` allocates at its peak: the scores, and the quantised queries."""
        if self.data.device.type != "cuda":
            return None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.select(0)
        return torch.cuda.max_memory_allocated() - before

    def _eager_host_us(self, layers: int, first: bool = False) -> float:
        """A whole layer, `store` included. The rows that it overwrites are put back, as others share the pool."""
        data = self.data
        pages = (self.plans[0].slots // data.cache.page_size).unique().long()
        saved = [(field, field[pages]) for field in data.cache._fields()]
        rows = data.new_rows()

        def run() -> None:
            if first:
                self.attn._calls.clear()
            for _ in range(layers):
                self.layer(*rows)

        try:
            return host_us(run, data.device) / layers
        finally:
            for field, before in saved:
                field[pages] = before


def _kept(call: TopkCall) -> TopkCall:
    """The call with its own copy of the scores, which the next pass would overwrite. An idle pass reads none."""
    if call.tokens is not None and call.pass_index is not None:
        start, stop = call.tokens.pass_starts[call.pass_index : call.pass_index + 2].tolist()
        if start == stop:
            return call
    return replace(call, scores=call.scores.clone())
