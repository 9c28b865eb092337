"""Times launch settings of the Hopper kernels on rows of the benchmark, and checks each result.

    python -m tools.tune_hopper attend --rows 2 3 --settings 1,4,2,1 1,2,3,2 --clusters 1 4

A setting lists the fields of its record in backends/cuda/hopper/tuning.py: Score, Topk or FewHeads.
"""

import argparse
import contextlib
import itertools
from collections.abc import Iterator
from unittest import mock

import torch

from portable_nsa.backends.cuda.hopper import attend, score, topk, tuning
from portable_nsa.bench.data import SharedCaches, WorkloadData
from portable_nsa.bench.stages import Stages
from portable_nsa.bench.timing import time_us
from portable_nsa.bench.workloads import named

# The function that chooses a stage's settings, their record, and what remembers the choice.
STAGES = {
    "score": ("score", tuning.Score, score._program),
    "topk": ("topk", tuning.Topk, topk._choose),
    "attend": ("few_heads", tuning.FewHeads, attend._choose),
}


@contextlib.contextmanager
def forced(stage: str, fields: str, cluster: int) -> Iterator[None]:
    chooser, record, memory = STAGES[stage]
    settings = record(*map(int, fields.split(",")))
    memory.cache_clear()
    with mock.patch.object(tuning, chooser, return_value=settings if stage == "score" else (settings, cluster)):
        yield
    memory.cache_clear()


def report(stages: Stages, stage: str, label: str) -> None:
    stages.attn._calls.clear()
    # Alone and in place: a kernel that fills the GPU differently also changes when its neighbours start.
    alone, total = (time_us(stages.calls(name)) for name in (stage, "total"))
    stages.check()
    print(f"{stages.data.workload.name:14} {label:24} {stage} {alone:8.1f} us   total {total:8.1f} us", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--rows", nargs="+", default=["main"])
    parser.add_argument("--settings", nargs="+", default=[], metavar="FIELDS")
    parser.add_argument("--clusters", nargs="+", type=int, default=[1], help="the most blocks that may share a row")
    args, pool = parser.parse_args(), SharedCaches(torch.device("cuda", torch.cuda.current_device()))
    for workload in named(args.rows):
        stages = Stages(WorkloadData(workload, pool), "native")
        stages.check()
        report(stages, args.stage, "as shipped")
        for fields, cluster in itertools.product(args.settings, args.clusters):
            with forced(args.stage, fields, cluster):
                report(stages, args.stage, f"{fields}, cluster {cluster}")


if __name__ == "__main__":
    main()
