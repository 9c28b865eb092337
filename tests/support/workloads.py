"""Small rows of the benchmark, one for each kind of layer."""

import dataclasses

import portable_nsa as nsa
from portable_nsa.bench.workloads import Workload

VERIFY = Workload("verify", "small", nsa.Config(8, 4, 0.0625, topk=32), (300, 20, 129), 2)
_NO_ROPE = nsa.Config(8, 4, 0.0625, topk=64, rope_dim=0)
POOLED = Workload("pooled", "small", dataclasses.replace(_NO_ROPE, topk=32, pool=4), (603, 140), 2)
WINDOWED = Workload("windowed", "small", dataclasses.replace(_NO_ROPE, stride=4, window=64), (603, 40), 2)
BLOCKS = Workload(
    "blocks", "small", dataclasses.replace(_NO_ROPE, window=64, blocks=12), (603, 70), 2, blocks="blocks_out"
)
WITHIN = dataclasses.replace(BLOCKS, name="within", blocks="within")
