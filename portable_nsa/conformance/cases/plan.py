"""The planner gives each token its facts, whatever the batch."""

import dataclasses

import torch

from ...batch import Batch
from ...contract.faults import MAX_POSITIONS
from ...contract.tokens import Tokens
from ...errors import CapacityError, InputError
from ...plan import Plan
from .. import checks
from ..case import Group, Size
from ..scene import Scene, device_only
from ..spec import BRANCHES, STAR, STEPS, WIDEST_TREE, Setup, Step
from ..subject import Subject

GROUP = Group("plan", ("plan",), refits=True)
_SETUP = Setup(latent=None)
_NOT_COMPARED = ("limits", "table", "request_stops", "record")


def check_plan(scene: Scene, step: Step, batch: Batch, plan: Plan) -> None:
    """The tokens' facts are the step's, and the schedule of scoring is the reference's."""
    tokens = plan._tokens
    facts = scene.facts(step, tokens.limits.max_tokens)
    for name in ("slots", "positions", "visible", "prefixes", "parents"):
        checks.equal(name, getattr(tokens, name), getattr(facts, name))
    checks.equal("rows", tokens.rows * (facts.slots >= 0), facts.rows)
    if facts.lineage is not None:
        bits = tokens.ancestors[:, None] >> torch.arange(64, device=scene.subject.device) & 1
        checks.equal("ancestors[token, node]", bits, facts.lineage & (facts.slots >= 0)[:, None])
    planner = scene.setup.attention(scene.subject.device, "reference")
    reference = planner.plan(batch, max_requests=tokens.limits.max_requests, max_tokens=tokens.limits.max_tokens)
    for field in dataclasses.fields(Tokens):
        if field.name not in _NOT_COMPARED:
            checks.equal(field.name, getattr(tokens, field.name), getattr(reference._tokens, field.name))


def _planned(subject: Subject, setup: Setup, step: Step) -> None:
    scene = Scene(subject, setup, step)
    for on_device in (False, True):
        batch = scene.batch(step, on_device=on_device)
        plan = scene.attn.plan(batch, max_requests=len(step.prefixes) + on_device, max_tokens=step.num_tokens + 3)
        check_plan(scene, step, batch, plan)
        plan.check()


for _name, _step in STEPS.items():
    GROUP.add(_name, _planned, _SETUP, _step)
GROUP.add("tree-of-64", _planned, _SETUP, Step([300, -1, 7], 64, parents=[WIDEST_TREE]))
GROUP.add("no-requests", _planned, _SETUP, Step([], 4))
GROUP.add("no-tokens", _planned, _SETUP, Step([5, 900], [0, 0]))
GROUP.add("slot-table", _planned, Setup(latent=None, slot_table=True), STEPS["mixed"])
GROUP.add("int64-table", _planned, Setup(latent=None, table_dtype=torch.int64), STEPS["mixed"])
GROUP.add("page-size-48", _planned, Setup(latent=None, page_size=48), STEPS["mixed"])
GROUP.add("many-passes", _planned, Setup(latent=None, workspace_bytes=24 << 10), Step([500, 3, 900], [40, 9, 21]))
GROUP.add("batch-invariant", _planned, Setup(latent=None, batch_invariant=True), STEPS["extend"])
_step = Step([request * 37 % 41 - 2 for request in range(2500)], [request % 5 for request in range(2500)])
GROUP.add("many-requests", _planned, Setup(latent=None, topk=16), _step, size=Size.MEDIUM)
GROUP.add("long-prefill", _planned, _SETUP, Step([3000, 0, 9], [9000, 7001, 1]), size=Size.MEDIUM)


def _updated(subject: Subject, *steps: Step) -> None:
    scene = Scene(subject, _SETUP, *steps)
    plan = scene.attn.plan(scene.batch(steps[0]), max_requests=8, max_tokens=24)
    for step in (*steps[1:], steps[0]):
        batch = scene.batch(step, on_device=True)
        plan.update(batch)
        check_plan(scene, step, batch, plan)
    plan.check()


GROUP.add("update", _updated, STEPS["extend"], STEPS["decode"], Step([], 1), STEPS["mixed"], STEPS["verify"])
GROUP.add("update-trees", _updated, STEPS["tree"], Step([-1, 400, 2], 3, parents=[[-1, 0, 0]]))


@GROUP.case()
def strided_inputs(subject: Subject) -> None:
    step = STEPS["mixed"]
    scene = Scene(subject, _SETUP, step)
    columns = [scene.lengthened(step).prefixes, step.new, step.rows]
    prefixes, new, rows = subject.tensor(columns, torch.int64).T.contiguous().unbind(1)
    scene.table = torch.cat([scene.table, scene.table], dim=1)[:, : scene.table.shape[1]]
    batch = Batch.extend(scene.table, prefixes, new, page_size=scene.page_size, rows=rows, num_tokens=step.num_tokens)
    batch = device_only(batch)
    check_plan(scene, step, batch, scene.attn.plan(batch))


@GROUP.case()
def halves(subject: Subject) -> None:
    """Wherever a step is cut, its halves hold the whole's facts."""
    step = STEPS["mixed"]
    scene = Scene(subject, _SETUP, step)
    facts = scene.facts(step)
    for on_device in (False, True):
        for at in (0, 2, 6, step.num_tokens):
            for half in scene.batch(step, on_device=on_device).split(at):
                plan = scene.attn.plan(half)
                checks.equal(f"slots, cut at {at}", plan.slots, facts.slots[half.token_slice])
                checks.equal(f"positions, cut at {at}", plan.positions, facts.positions[half.token_slice])
                plan.check()


def _reported(scene: Scene, step: Step, batch: Batch, error: type[Exception], pattern: str) -> None:
    """What does not fit becomes padding, the rest is right, and `check` says so once."""
    plan = scene.attn.plan(batch)
    check_plan(scene, step, batch, plan)
    with checks.raises(error, pattern):
        plan.check()
    plan.check()


@GROUP.case()
def outruns_table(subject: Subject) -> None:
    step = Step([1022, 5, 2**31 - 2, 1024], 4)
    scene = Scene(subject, Setup(latent=None, capacity=1024), step)
    _reported(scene, step, scene.batch(step, on_device=True), CapacityError, r"row 2 needs \d+ positions")


@GROUP.case()
def outruns_library_limit(subject: Subject) -> None:
    step = Step([MAX_POSITIONS - 1], 2)
    scene = Scene(subject, Setup(latent=None, capacity=MAX_POSITIONS + 64), Step([0], 1))
    scene.table.fill_(1)
    _reported(scene, step, scene.batch(step, on_device=True), CapacityError, f"limit is {MAX_POSITIONS}")


@GROUP.case()
def row_outside_table(subject: Subject) -> None:
    scene = Scene(subject, _SETUP, Step([300, 300], 2))
    for rows, cause in (
        ([2, 1, -1, 2**31 - 1], "rows: request 3 needs"),
        ([2, 1, 6, -1], "request 2 needs a table of at least 7 rows"),
        ([0, 1, -9, 1], "row of request 2 is negative"),
    ):
        step = Step([300] * 4, 2, rows=rows)
        _reported(scene, step, scene.batch(step, on_device=True), CapacityError, cause)


@GROUP.case()
def padding_needs_no_row(subject: Subject) -> None:
    scene = Scene(subject, _SETUP, Step([300], 2))
    step = Step([-1, 300, -7], 2, rows=[-1, 0, 99])
    batch = scene.batch(step, on_device=True)
    plan = scene.attn.plan(batch)
    check_plan(scene, step, batch, plan)
    plan.check()


@GROUP.case()
def bad_new_lens(subject: Subject) -> None:
    good = Step([300, 20, 400], [2, 3, 4])
    scene = Scene(subject, _SETUP, good, Step([300, 20, 400], [9, 9, 9]))
    for step in (Step(good.prefixes, [2, -3, 4], spare_tokens=3), Step(good.prefixes, [2, 3, 9], spare_tokens=-5)):
        batch = dataclasses.replace(scene.batch(good, on_device=True), _new_lens=subject.tensor(step.new))
        _reported(scene, step, batch, InputError, "new_lens")


@GROUP.case()
def bad_parents(subject: Subject) -> None:
    good = Step([300, 20, 400], 6, parents=[BRANCHES, STAR, STAR])
    step = dataclasses.replace(good, parents=[[-1, 0, 2, 1, 2, 99], [0, 0, 0, 0, 0, 0], STAR])
    scene = Scene(subject, _SETUP, good)
    batch = dataclasses.replace(scene.batch(good, on_device=True), _parents=subject.tensor(step.parents))
    _reported(scene, step, batch, InputError, "parents")
