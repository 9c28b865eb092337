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
from .peers import Peers, dense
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
        row: report.Row = {**report.describe(workload), "results": {}, "peers": None, "dense": None, "providers": {}}
        row.update(floor_us=None, distinct_picks=None)
        try:
            if on_gpu:
                torch.cuda.empty_cache()  # each graph had a memory pool of its own
            _fill(row, WorkloadData(workload, pool, None if on_gpu else 1), kernels, peers, limits, compared)
        except Exception as error:  # such as too little memory, or a device that an earlier fault has left unusable
            row["results"] = {name: report.failure(error) for name in kernels}
        yield row


def _fill(
    row: report.Row,
    data: WorkloadData,
    kernels: _Choices,
    peers: _Modules,
    limits: floor.Ceilings | None,
    compared: Collection[str] | None,
) -> None:
    picks = None
    for name, choice in kernels.items():
        try:
            stages = Stages(data, choice)
            row["results"][name] = stages.measure()
            picks = stages.picks
        except Exception as error:  # one choice's failure must not lose the others
            row["results"][name] = report.failure(error)
    if picks is not None:
        distinct = floor.distinct_rows(data, picks[0])
        row["distinct_picks"] = distinct / int((picks[0] >= 0).sum())
        row["floor_us"] = limits and floor.floor_us(data, distinct, limits)
    if compared is not None:
        row["providers"] = providers.compare(data, compared)
    try:
        if peers.keys() - {"cudnn"} and limits:
            row["peers"] = _peers(data, peers, picks, limits)
    except Exception as error:
        row["peers"] = report.failure(error)
    row["dense"] = dense.measure(data, peers)


def _peers(data: WorkloadData, peers: _Modules, picks: list[Tensor] | None, limits: floor.Ceilings) -> report.Row:
    """DeepGEMM scores drafts in pairs, so an odd number of them may be served faster with one more, as padding."""
    workload, allowance = data.workload.for_peers(), floor.allowance_us(data, limits)
    converted = workload != data.workload
    if converted:
        data = WorkloadData(workload, data.pool, data.copies)
    result = Peers(data, peers, picks).measure(allowance)
    result.update(new_tokens=workload.new, own_formats=converted)
    if (
        workload.prefill
        or workload.new == 1
        or workload.new % 2 == 0
        or not workload.selects
        or result["us"]["total"] is None
    ):
        return result
    padded = WorkloadData(dataclasses.replace(workload, new=workload.new + 1), data.pool, data.copies)
    other = Peers(padded, peers, None).measure(allowance)
    other.update(new_tokens=workload.new + 1, own_formats=converted)
    return other if (other["us"]["total"] or math.inf) < result["us"]["total"] else result
