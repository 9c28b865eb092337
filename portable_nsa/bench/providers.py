"""Every provider of each stage on a workload's data, beside the one that `kernels="auto"` takes."""

from collections.abc import Collection, Iterator
from typing import Any

from ..devices import target
from ..errors import UnsupportedError
from ..runtime import dispatch, providers
from .data import WorkloadData
from .peers import first_line
from .stages import Stages
from .timing import time_us


def compare(data: WorkloadData, names: Collection[str] = ()) -> dict[str, dict[str, Any]]:
    """For each stage: auto's provider, each provider's microseconds, and those that object or fail.

    `names` limits the others, which by default are all that are usable.
    """
    results = {}
    for stage, chosen in Stages(data, "auto").providers.items():
        times, refused, failures = {}, [], {}
        for name in _offering(stage, data):
            if names and name != chosen and name not in names:
                continue
            try:
                if (stages := _served_by(name, stage, data)) is None:
                    refused.append(name)
                    continue
                stages.check()
                taken = time_us(stages.calls(stage), data.device)
                stages.errors()  # the replays' results count too
                times[name] = taken
            except Exception as error:  # vendor libraries fail in many ways, and each is reported
                failures[name] = first_line(error)
        results[stage] = {"auto": chosen, "us": times, "refused": refused, "failures": failures}
    return results


def _offering(stage: str, data: WorkloadData) -> Iterator[str]:
    card = target.of(data.device)
    for name in providers.usable(card):
        if stage in dispatch.operations(name, card) and (name != "reference" or card.vendor == "cpu"):
            yield name


def _served_by(name: str, stage: str, data: WorkloadData) -> Stages | None:
    """The other stages are auto's, unless a top-k can read only another provider's scores."""
    scorers = ["auto", *_offering("score", data)] if stage == "topk" else ["auto"]
    for scorer in scorers:
        try:
            return Stages(data, {"score": scorer, stage: name})
        except UnsupportedError:
            continue
    return None
