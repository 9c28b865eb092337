"""Checks and times every installed candidate for each stage, then the fastest three in one graph."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...reference.compare import SCORE_TOLERANCE
from ..data import Sample, WorkloadData
from ..timing import time_us
from . import attend, score, topk
from .libraries import Candidates, Contest, Modules, Stage
from .operands import Operands


class Peers:
    def __init__(self, data: WorkloadData, modules: Modules, picks: list[Tensor] | None) -> None:
        """`picks` feed attention where no peer can select."""
        self.data, self.modules, self.operands = data, modules, Operands(data)
        self._contest, self._selected = Contest("score", "topk", "attend"), picks is not None
        self.operands.take(picks or [])

    def measure(self, allowance_us: float) -> dict[str, Any]:
        """Where every token picks all that it sees, attention is the whole."""
        if not self.data.workload.selects:
            self.operands.take_every_row()
            self._fastest_attention()
            return self._contest.result(allowance=0.0, total=min(self._contest.times["attend"].values(), default=None))
        fastest, total = self._contest.fastest, None
        scores = fastest("score", self._scorers(), self._time_score)
        select = scores and fastest("topk", self._selectors(), functools.partial(self._time_topk, scores))
        if scores and select:
            for copy in range(self.data.copies):
                select(copy, scores(copy))
        attention = self._fastest_attention() if select or self._selected else None
        if scores and select and attention:
            total = self._time(lambda copy: (select(copy, scores(copy)), attention(copy))) + allowance_us
        return self._contest.result(allowance=allowance_us, total=total)

    def _scorers(self) -> Candidates:
        return score.candidates(self.operands, self.modules)

    def _selectors(self) -> Candidates:
        return topk.candidates(self.operands, self.modules)

    def _fastest_attention(self) -> Stage | None:
        return self._contest.fastest("attend", attend.candidates(self.operands, self.modules), self._time_attend)

    def _time(self, run: Stage) -> float:
        return time_us([functools.partial(run, copy) for copy in range(self.data.copies)], self.data.device)

    def _time_score(self, scores: Stage) -> float:
        def error(sample: Sample) -> float:
            if len(sample.scores) <= self.data.config.topk:  # all are picked, and a few give no scale to judge by
                return 0
            worst = (scores(sample.copy)[sample.token, : len(sample.scores)] - sample.scores).abs().max()
            return float(torch.where(worst == 0, 0, worst / sample.scores.abs().max()))

        self.data.check("scores", error, SCORE_TOLERANCE)
        return self._time(scores)

    def _time_topk(self, scores: Stage, select: Stage) -> float:
        data, operands = self.data, self.operands
        kept, operands.picks = operands.picks, [torch.full_like(picks, -1) for picks in operands.picks]
        try:
            for copy in range(data.copies):
                operands.picks[copy][:, : data.config.max_picks] = operands.blocks[copy][:] = -2
                select(copy, scores(copy))
            data.check_picks(operands.picks, as_slots=not operands.gathered)
            if data.workload.blocks == "blocks_out":
                data.check_blocks(operands.blocks)
            return time_us([functools.partial(select, 0, scores(0))] * data.copies, data.device)
        finally:
            operands.picks = kept

    def _time_attend(self, attention: Stage) -> float:
        outs = [attention(copy) for copy in range(self.data.copies)]
        self.data.check_outputs(self.operands.picks, outs, as_slots=not self.operands.gathered)
        return self._time(attention)
