"""Measures workloads, and yields the report's rows."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import ModuleType

import torch
from torch import Tensor

from ..runtime import dispatch
from . import floor, providers, report
from .data import GPU_PAGES, SharedCaches, WorkloadData
from .peers import Peers
from .stages import Stages
from .workloads import Workload

_Choices = Mapping[str, dispatch.Choice]
_Modules = Mapping[str, ModuleType]


def measure(
    workloads: Sequence[Workload],
    device: torch.device,
    kernels: _Choices,
    peers: _Modules,
    limits: floor.Ceilings | None,
    compared: Collection[str] | None = None,
) -> Iterator[report.Row]:
    """`kernels` holds the choices to compare, by label. One that is refused or wrong gets an error and no time.

    `compared` names the providers to time each stage with; if it is empty, all are.
    """
    on_gpu = device.type == "cuda"
    pool = SharedCaches(
        device, GPU_PAGES if on_gpu else max((sum(workload.pages) for workload in workloads), default=1)
    )
    for workload in workloads:
        data = WorkloadData(workload, pool, None if on_gpu else 1)
        row = _row(data, kernels, peers, limits)
        yield row | {"providers": {} if compared is None else providers.compare(data, compared)}
        if on_gpu:
            torch.cuda.empty_cache()  # each graph had a memory pool of its own


def _row(data: WorkloadData, kernels: _Choices, peers: _Modules, limits: floor.Ceilings | None) -> report.Row:
    results, picks = {}, None
    for name, choice in kernels.items():
        try:
            stages = Stages(data, choice)
            results[name] = stages.measure()
            picks = stages.picks
        except Exception as error:  # one row's failure must not lose the others
            results[name] = report.failure(error)
    row = {**report.describe(data.workload), "results": results, "peers": None}
    row.update(floor_us=None, distinct_picks=None)
    if picks is not None:
        distinct = floor.distinct_rows(data, picks[0])
        row["distinct_picks"] = distinct / int((picks[0] >= 0).sum())
        row["floor_us"] = limits and floor.floor_us(data, distinct, limits)
    if peers and limits:
        row["peers"] = _peers(data, peers, picks, limits)
    return row


def _peers(data: WorkloadData, peers: _Modules, picks: list[Tensor] | None, limits: floor.Ceilings) -> report.Row:
    """DeepGEMM scores drafts in pairs, so an odd number of them may be served faster with one more, as padding."""
    workload, allowance = data.workload, floor.allowance_us(data, limits)
    result = Peers(data, peers, picks).measure(allowance)
    result["new_tokens"] = workload.new
    if workload.prefill or workload.new == 1 or workload.new % 2 == 0 or result["us"]["total"] is None:
        return result
    padded = WorkloadData(dataclasses.replace(workload, new=workload.new + 1), data.pool, data.copies)
    other = Peers(padded, peers, None).measure(allowance)
    other["new_tokens"] = workload.new + 1
    return other if (other["us"]["total"] or math.inf) < result["us"]["total"] else result
