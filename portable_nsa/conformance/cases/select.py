"""`select` picks each token's best positions."""

from dataclasses import replace

import torch

from ...errors import CapacityError
from .. import checks
from ..case import SELECT, Group, Size
from ..scene import Inputs, Scene
from ..spec import BRANCHES, BRIEF, LAYOUTS, STEPS, WIDEST_TREE, Setup, Step
from ..subject import Subject

GROUP = Group("select", SELECT, refits=True)
_SETUP = Setup(latent=None)


def check_select(scene: Scene, step: Step, inputs: Inputs) -> torch.Tensor:
    plan, before = scene.plan(step), scene.pool.snapshot()
    picks = scene.attn.select(plan, scene.cache, inputs.index_q, inputs.index_weights)
    scene.check_picks(step, inputs, picks)
    scene.pool.expect(before)
    plan.check()
    return picks


def selects(subject: Subject, setup: Setup, step: Step = BRIEF) -> None:
    scene = Scene(subject, replace(setup, latent=None), step)
    check_select(scene, step, scene.stored(step))


for _name, _step in STEPS.items():
    GROUP.add(_name, selects, _SETUP, _step)
    GROUP.add(f"{_name}-64-heads", selects, Setup(index_heads=64), _step)
for _name, _setup in {
    "plain": Setup(index="plain"),
    "plain-page-size-48": Setup(index="plain", index_heads=64, page_size=48),
    "plain-slot-table": Setup(index="plain", slot_table=True, page_gap=272),
    "preshuffled": Setup(index="fp8_preshuffled"),
    **LAYOUTS,
    "no-hadamard": Setup(hadamard=False),
    "free-scales": Setup(free_scales=True),
    "slot-table-page-size-128": Setup(slot_table=True, page_size=128),
    "slot-table-preshuffled": Setup(slot_table=True, index="fp8_preshuffled"),
    "int64-table": Setup(table_dtype=torch.int64),
    "page-size-48-preshuffled": Setup(page_size=48, index="fp8_preshuffled"),
    "1-head": Setup(index_heads=1),
    "24-heads": Setup(index_heads=24),
    "128-heads": Setup(index_heads=128),
    "odd-k": Setup(topk=77),
    "small-geometry": Setup(index_heads=4, index_dim=32, topk=16),
    "wide-table": Setup(capacity=1 << 20),
    "batch-invariant": Setup(batch_invariant=True),
}.items():
    GROUP.add(_name, selects, _setup)
for _drafts in (3, 6, 9):
    GROUP.add(f"{_drafts}-drafts", selects, _SETUP, Step([380, 252], _drafts))
    GROUP.add(f"{_drafts}-drafts-64-heads", selects, Setup(index_heads=64), Step([380, 252], _drafts))
GROUP.add("3-drafts-48-heads", selects, Setup(index_heads=48), Step([380, 252], 3))
GROUP.add("real-k", selects, Setup(topk=2048), Step([4200, 2046], 4))
GROUP.add("many-passes", selects, Setup(workspace_bytes=40 << 10), Step([900, 3, -1, 500], [9, 2, 1, 7]))
_setup = Setup(workspace_bytes=32 << 10, slot_table=True)
GROUP.add("many-passes-tree-slot-table", selects, _setup, Step([900, 700], 6, parents=[BRANCHES]))
GROUP.add("workspace-of-one-row", selects, Setup(capacity=1024, workspace_bytes=4096))
GROUP.add("tree-of-64", selects, _SETUP, Step([230], 64, parents=[WIDEST_TREE]), size=Size.MEDIUM)
GROUP.add("first-prefill", selects, _SETUP, Step([0, 0], [330, 20]), size=Size.MEDIUM)

_RAGGED = [1024, 131072, 2047, 2048, 65535, -1, 9000, 32768]
for _heads in (32, 64):
    _real = Setup(topk=2048, index_heads=_heads)
    for _name, _setup, _step in (
        ("decode", _real, Step([2000 + 61 * request for request in range(140)], 1)),
        ("verify", _real, Step([32000 + 37 * request for request in range(32)], 4)),
        ("ragged", _real, Step(_RAGGED, 3)),
        ("ragged-slot-table", replace(_real, slot_table=True), Step(_RAGGED, 6)),
        ("tree", _real, Step(_RAGGED, 6, parents=[BRANCHES])),
        ("prefill", _real, Step([30000, 0, 1500], [1500, 2500, 1])),
        ("prefill-in-passes", replace(_real, workspace_bytes=16 << 20), Step([30000, 0, 5000], [700, 2100, 33])),
        ("prefill-plain", replace(_real, index="plain"), Step([9000, 0, 1500], [500, 2500, 1])),
        ("prefill-past-l2", _real, Step([100000, 131000], [300, 77])),
        ("tree-past-l2", replace(_real, slot_table=True), Step([140000, 3000, 171001], 64, parents=[WIDEST_TREE])),
        ("longest", _real, Step([(1 << 20) - 4], 4)),
    ):
        GROUP.add(f"serving-{_name}-{_heads}-heads", selects, _setup, _step, size=Size.LARGE)


@GROUP.case()
def equal_scores(subject: Subject) -> None:
    """Zero weights, zero queries and equal keys all tie, and the lowest positions win."""
    step = Step([600], 3)
    scene = Scene(subject, _SETUP, step)
    inputs = scene.stored(step)
    facts = scene.facts(step)
    slots = facts.locate(subject.tensor([0]), torch.arange(int(facts.visible[-1]), device=subject.device))
    scene.pool.put_index_bytes(slots, scene.pool.index_bytes(slots[:1]).expand(len(slots), -1))
    inputs.index_weights[0], inputs.index_q[1] = 0, 0
    checks.same_picks(check_select(scene, step, inputs), [list(range(scene.setup.topk))] * 3)


def long_rows(subject: Subject, setup: Setup, step: Step) -> None:
    """Of these a kernel may read only the runs of scores that look best. Keys score either one high value, or zero."""
    scene = Scene(subject, replace(setup, latent=None), step)
    inputs, facts, k = scene.stored(step), scene.facts(step), scene.setup.topk
    inputs.index_weights.abs_()
    positions = torch.arange(int(facts.visible.max()), device=subject.device)
    slots, sees = facts.locate(subject.tensor([0]), positions), facts.sees(slice(None), positions)
    high = scene.pool.index_bytes(slots[:1])
    zero = scene.pool.encode_index(torch.zeros_like(inputs.index_k[:1]))
    left = len(positions) - positions
    for name, is_high in {
        "none": positions < 0,
        "the last": left <= k // 2,
        "a few apart": (positions % 997 == 5) | (left <= 3),
        "one in each run": positions % 17 == 0,
        "one long stretch": positions >= len(positions) // 2 + 3,
    }.items():
        scene.pool.put_index_bytes(slots, torch.where(is_high[:, None], high, zero))
        picks = scene.attn.select(scene.plan(step), scene.cache, inputs.index_q, inputs.index_weights)
        ranked = (sees * (1 + is_high)).sort(dim=1, descending=True, stable=True).indices
        checks.equal(f"the picks where the high keys are {name}", picks, ranked[:, :k].sort().values.int())


for _name, _setup, _step in (
    ("prefill", _SETUP, Step([41003], [140])),
    ("64-heads", Setup(index_heads=64), Step([41003], [140])),
    ("128-heads", Setup(index_heads=128), Step([41003], [140])),
    ("plain", Setup(index="plain"), Step([41003], [140])),
    ("in-passes", Setup(workspace_bytes=8 << 20), Step([41003], [140])),
    ("real-k", Setup(topk=2048), Step([150001], [140])),
):
    GROUP.add(f"long-rows-{_name}", long_rows, _setup, _step, size=Size.LARGE)
GROUP.add("long-rows-of-drafts", selects, Setup(index_heads=64), Step([41003] * 23, 6), size=Size.LARGE)
GROUP.add("long-rows-beside-short", selects, _SETUP, Step([41003, 300, -1, 38800], [9, 20, 1, 140]), size=Size.LARGE)


@GROUP.case(size=Size.LARGE)
def long_rows_mostly_outside_cache(subject: Subject) -> None:
    """Fewer than k positions are left."""
    step = Step([41003], [140])
    scene = Scene(subject, _SETUP, step)
    inputs = scene.stored(step)
    scene.table[0, 1 : int(scene.facts(step).visible[0] - 1) // scene.page_size] = -1
    plan = scene.plan(step)
    scene.check_picks(step, inputs, scene.attn.select(plan, scene.cache, inputs.index_q, inputs.index_weights))
    with checks.raises(CapacityError, "outside the cache"):
        plan.check()


@GROUP.case()
def weights_and_ranges(subject: Subject) -> None:
    """Negative weights, heads of very different sizes, and scores far from 1 either way."""
    step = Step([600], 4)
    scene = Scene(subject, _SETUP, step)
    inputs = scene.stored(step)
    inputs.index_weights[0] = -inputs.index_weights[0].abs()
    sizes = torch.exp2(subject.integers(-10, 10, scene.setup.index_heads).float()).bfloat16()
    inputs.index_q[1] *= sizes[:, None]
    inputs.index_weights[1] /= sizes
    inputs.index_weights[2] *= 1e12
    inputs.index_weights[3] *= 1e-12
    check_select(scene, step, inputs)


@GROUP.case()
def strided_with_out(subject: Subject) -> None:
    """bf16 weights and queries cut from wider tensors, more rows than the plan has, and the caller's own output."""
    scene = Scene(subject, _SETUP, BRIEF)
    inputs = scene.stored(BRIEF, BRIEF.num_tokens + 3)
    dim, k = scene.setup.index_dim, scene.setup.topk
    index_q = torch.cat([inputs.index_q] * 2, dim=2).transpose(0, 1).contiguous().transpose(0, 1)[..., dim:]
    weights = inputs.index_weights.bfloat16().T.contiguous().T
    whole = torch.full((len(index_q), k + 3), 12345, dtype=torch.int32, device=subject.device)
    scene.attn.select(scene.plan(BRIEF), scene.cache, index_q, weights, out=whole[:, 1:-2])
    scene.check_picks(BRIEF, inputs._replace(index_weights=weights), whole[:, 1:-2])
    checks.equal("the columns beside out", whole[:, [0, -2, -1]], [[12345] * 3] * len(whole))


@GROUP.case()
def plan_larger_than_batch(subject: Subject) -> None:
    scene = Scene(subject, _SETUP, BRIEF)
    inputs, plan = scene.stored(BRIEF), scene.attn.plan(scene.batch(BRIEF), max_requests=16, max_tokens=64)
    scene.check_picks(BRIEF, inputs, scene.attn.select(plan, scene.cache, inputs.index_q, inputs.index_weights))


@GROUP.case()
def few_rows_of_a_plan_in_passes(subject: Subject) -> None:
    """Requests that fill the table need every pass that so few rows can have."""
    step = Step([1023] * 5, 1)
    scene = Scene(subject, replace(_SETUP, capacity=1024, workspace_bytes=32 << 10), step)
    inputs, plan = scene.stored(step), scene.attn.plan(scene.batch(step), max_requests=16, max_tokens=64)
    out = torch.full((5, scene.setup.topk), -2, dtype=torch.int32, device=subject.device)
    scene.check_picks(step, inputs, scene.attn.select(plan, scene.cache, inputs.index_q, inputs.index_weights, out=out))


@GROUP.case()
def pages_outside_cache(subject: Subject) -> None:
    """Such a page hides its positions, and makes padding of a token that would be stored there."""
    step = Step([700, 638], 4)
    scene = Scene(subject, _SETUP, step)
    inputs = scene.stored(step)
    scene.lose_pages(step)
    plan = scene.plan(step)
    scene.check_picks(step, inputs, scene.attn.select(plan, scene.cache, inputs.index_q, inputs.index_weights))
    with checks.raises(CapacityError, "outside the cache"):
        plan.check()


@GROUP.case(refits=False)
def slots_that_nearly_make_pages(subject: Subject) -> None:
    """Each 64 entries of a slot table count up as a page's do, but for one flaw."""
    step = Step([700], 4)
    scene = Scene(subject, Setup(latent=None, slot_table=True, table_dtype=torch.int64), step)
    inputs, runs = scene.stored(step), scene.table[0, :640].view(10, 64)
    runs.copy_(runs.sort().values)
    runs[0, :32], runs[1, 32:] = runs[0, :32].roll(1), runs[1, 32:].roll(1)
    runs[2, 32:], runs[3, 32:] = runs[3, 32:].clone(), runs[2, 32:].clone()
    offsets = torch.arange(64, device=subject.device)
    runs[4], runs[5], runs[6] = offsets + 96, offsets - 64, offsets + scene.cache.num_slots
    runs[7] += 1 << 32
    runs[8, 63] = -1
    plan = scene.plan(step)
    scene.check_picks(step, inputs, scene.attn.select(plan, scene.cache, inputs.index_q, inputs.index_weights))
    with checks.raises(CapacityError, "outside the cache"):
        plan.check()
