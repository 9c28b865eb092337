"""Decides beside which rows scoring keeps the maxima that top-k reads first (maxima.cuh)."""

from typing import NamedTuple

from ....contract.schedule import LONG_ROW, SCORE_RUN, PlanLimits

_SCORES_PER_PICK = 24  # with LONG_ROW, those that an H100 streams in the time of a second selection and its gather


class Maxima(NamedTuple):
    long_row: int = 1 << 40  # the fewest scores of a row that has them
    floats: int = 0  # that follow the scores in their scratch


NONE = Maxima()


def are_possible(plan: PlanLimits | None) -> bool:
    """Whether kernels are built with their code, which would cost a decode or verify layer 1 to 2 us."""
    return plan is not None and not plan.trees and plan.max_tokens > plan.schedule.group * plan.max_requests


def of(plan: PlanLimits, k: int) -> Maxima:
    long_row, scores = LONG_ROW + _SCORES_PER_PICK * k, plan.schedule.scratch
    fits = 4 * (scores + scores // SCORE_RUN) <= plan.workspace_bytes
    return Maxima(long_row, scores // SCORE_RUN) if fits and plan.capacity >= long_row else NONE
