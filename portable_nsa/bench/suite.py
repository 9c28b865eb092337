"""Measures workloads, and yields the report's rows."""

from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType

import torch

from .. import dispatch
from ..errors import UnsupportedError
from . import floor, providers, report
from .checks import Mismatch
from .peers import Peers
from .scene import GPU_PAGES, Pool, Scene
from .stages import Stages
from .workloads import Workload


def measure(
    workloads: Sequence[Workload],
    device: torch.device,
    kernels: Mapping[str, dispatch.Choice],
    peers: Mapping[str, ModuleType],
    limits: floor.Ceilings | None,
    each_provider: bool = False,
) -> Iterator[report.Row]:
    """`kernels` holds the choices to compare, by label. One that is refused or wrong gets an error and no time."""
    on_gpu = device.type == "cuda"
    pool = Pool(device, GPU_PAGES if on_gpu else max((sum(workload.pages) for workload in workloads), default=1))
    for workload in workloads:
        scene = Scene(workload, pool, None if on_gpu else 1)
        yield _row(scene, kernels, peers, limits) | {"providers": providers.compare(scene) if each_provider else {}}
        if on_gpu:
            torch.cuda.empty_cache()  # each graph had a memory pool of its own


def _row(
    scene: Scene, kernels: Mapping[str, dispatch.Choice], peers: Mapping[str, ModuleType], limits: floor.Ceilings | None
) -> report.Row:
    results, picks = {}, None
    for name, choice in kernels.items():
        try:
            stages = Stages(scene, choice)
            results[name] = stages.measure()
            picks = stages.picks
        except (UnsupportedError, Mismatch) as error:
            results[name] = {"error": " ".join(str(error).split())}
    row = {**report.describe(scene.workload), "results": results, "peers": None}
    row.update(floor_us=None, distinct_picks=None)
    if picks is not None:
        distinct = floor.distinct_rows(scene, picks[0])
        row["distinct_picks"] = distinct / int((picks[0] >= 0).sum())
        row["floor_us"] = limits and floor.floor_us(scene, distinct, limits)
    if peers and limits:
        row["peers"] = Peers(scene, peers, picks).measure(floor.allowance_us(scene, limits))
    return row
