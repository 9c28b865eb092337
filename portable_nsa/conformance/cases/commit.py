"""`commit` moves a tree's accepted rows to consecutive positions, and touches nothing else."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch

from ..case import Group
from ..scene import Scene
from ..spec import BRANCHES, CHAIN, STAR, WIDEST_TREE, Setup, Step
from ..subject import Subject

GROUP = Group("commit", ("commit",))
_STEP = Step([61, 0, -1, 127, 14, 30], 6, parents=[BRANCHES, STAR, BRANCHES, CHAIN, BRANCHES, BRANCHES])
# In the first, node 2 is read for position 1 and then overwritten.
_PATHS = [[0, 2, 5], [0, 5], [0, 2, 4], [0, 1, 2, 3, 4, 5], [0], [0, 1, 3]]


def _commits(subject: Subject, setup: Setup, step: Step = _STEP, paths: Sequence[list[int]] = _PATHS) -> None:
    scene = Scene(subject, setup, step)
    scene.stored(step)
    pool, expected, nodes = scene.pool, scene.pool.snapshot(), step.num_tokens // len(paths)
    slots = scene.facts(step).slots.view(-1, nodes).tolist()
    moves = [
        (own[node], own[place])
        for own, path in zip(slots, paths, strict=True)
        for place, node in enumerate(path)
        if place < node < nodes and min(own[node], own[place]) >= 0
    ]
    source, destination = subject.tensor(moves).unbind(1)
    if setup.latent:
        expected.put_latent_bytes(destination, pool.latent_bytes(source))
    if setup.index:
        expected.put_index_bytes(destination, pool.index_bytes(source))
    result = SimpleNamespace(
        path=subject.tensor([path + [-1] * (nodes - len(path)) for path in paths], setup.table_dtype)
    )
    plan = scene.attn.plan(scene.batch(step, on_device=True))
    with subject.never_waiting():
        scene.attn.commit(plan, scene.cache, result)
    pool.expect(expected)


for _name, _setup in {
    "fp8": Setup(),
    "plain": Setup(latent="plain", index="plain"),
    "raw-and-preshuffled": Setup(latent="fp8_raw", index="fp8_preshuffled"),
    "latent-only": Setup(index=None),
    "index-only": Setup(latent=None),
    "int64-slot-table": Setup(slot_table=True, table_dtype=torch.int64),
    "page-size-7-with-stride": Setup(page_size=7, page_gap=4),
}.items():
    GROUP.add(_name, _commits, _setup)
GROUP.add("tree-of-64", _commits, Setup(), Step([40], 64, parents=[WIDEST_TREE]), [[0, 2, 6, 14, 30, 61, 62, 63]])
GROUP.add("outruns-table", _commits, Setup(capacity=64), Step([60, 3], 6, parents=[BRANCHES]), [[0, 2, 5], [0, 2, 4]])
GROUP.add("bad-path", _commits, Setup(), Step([9, 3], 6, parents=[BRANCHES]), [[0, 6, 1, 2**30, -9], [0, 2, 4]])
GROUP.add("never-waits", _commits, Setup(), graph=True)
