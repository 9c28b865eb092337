"""Whole layers: plans updated in place, graph replay, splits, repeatability and batch invariance."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...batch import Batch
from ...errors import CapacityError
from ...reference.compare import Mismatch
from .. import checks
from ..case import LAYER, SELECT, Group, Size
from ..scene import Inputs, Scene, device_only
from ..spec import BRANCHES, BRIEF, CHAIN, STAR, STEPS, Setup, Step
from ..subject import Subject

GROUP = Group("layer", LAYER, refits=True)
GLM_5 = Setup(topk=2048)
DEEPSEEK = Setup(heads=128, index_heads=64, topk=2048, scale=0.1352338)
INVARIANT = Setup(batch_invariant=True)


def runs(subject: Subject, setup: Setup, step: Step = BRIEF, rows: int | None = None) -> None:
    scene = Scene(subject, setup, step)
    plan = scene.plan(step)
    scene.run_layer(step, plan, rows)
    plan.check()


GROUP.add("mixed", runs, Setup(), STEPS["mixed"])
GROUP.add("tree", runs, Setup(), Step([400], 6, parents=[BRANCHES]))
GROUP.add("plain", runs, Setup(latent="plain", index="plain"))
GROUP.add("raw-and-preshuffled", runs, Setup(latent="fp8_raw", index="fp8_preshuffled"))
GROUP.add("glm-5", runs, GLM_5, Step([5000, 2046], 4), size=Size.MEDIUM)
GROUP.add("deepseek-v3.2", runs, DEEPSEEK, Step([5000, 2047], 2), size=Size.MEDIUM)


@GROUP.case()
def pages_outside_cache(subject: Subject) -> None:
    step = Step([700, 639], 2)
    scene = Scene(subject, Setup(), step)
    scene.lose_pages(step)
    plan = scene.plan(step)
    scene.run_layer(step, plan)
    with checks.raises(CapacityError, "outside the cache"):
        plan.check()


@GROUP.case()
def one_call(subject: Subject) -> None:
    """Calling the object gives the bits of its three methods."""
    scene = Scene(subject, Setup(), BRIEF)
    plan, inputs, before = scene.plan(BRIEF), scene.inputs(BRIEF), scene.pool.snapshot()
    out = scene.attn(plan, scene.cache, *inputs)
    picks, again = scene.layer(plan, inputs)
    scene.check_layer(BRIEF, inputs, before, picks, out)
    checks.same_bits("out", again, out)


def _replays(subject: Subject, setup: Setup, *steps: Step) -> None:
    """One plan, and in a graph case one capture, made for the first step and then serving the others."""
    scene = Scene(subject, setup, *steps)
    rows, requests = max(step.num_tokens for step in steps), max(len(step.prefixes) for step in steps)
    plan = scene.attn.plan(scene.batch(steps[0]), max_requests=requests, max_tokens=rows)
    static = scene.inputs(steps[0], rows)
    replay = subject.replayable(lambda: scene.layer(plan, static))
    for number, step in enumerate(steps[1:]):
        batch = scene.batch(step, on_device=number % 2 == 0)
        _fill(static, scene.inputs(step, rows))
        before = scene.pool.snapshot()
        with subject.never_waiting():
            plan.update(batch)
            picks, out = replay()
        scene.check_layer(step, static, before, picks, out)
    plan.check()


def _fill(static: Inputs, inputs: Inputs) -> None:
    for buffer, values in zip(static, inputs, strict=True):
        buffer.copy_(values)


_CHANGING = Step([3], 1), Step([637, 254], 3), Step([300, -1, 9], [1, 1, 2], rows=[1, 0, 2]), Step([], 1)
_TREES = Step([3], 6, parents=[CHAIN]), Step([573], 6, parents=[BRANCHES]), Step([-1, 300], 3, parents=[STAR[:3]])
_SERVING = (
    Step([5] * 16, 4),
    Step([1000 + 4001 * request for request in range(16)], 4),
    Step([70000, 2047, -1], 1),
    Step([2040, 30000], [40, 24]),
    Step([], 4),
    Step([100000], 4),
)
GROUP.add("update", _replays, Setup(), *_CHANGING)
GROUP.add("update-trees", _replays, Setup(), *_TREES)
GROUP.add("graph", _replays, Setup(), *_CHANGING, graph=True)
GROUP.add("graph-trees", _replays, Setup(), *_TREES, graph=True)
for _name, _setup in {
    "glm-5": GLM_5,
    "deepseek-v3.2": DEEPSEEK,
    "deepseek-v3.2-tp-8-plain": replace(DEEPSEEK, heads=16, latent="plain"),
    "slot-table": replace(GLM_5, slot_table=True),
    "in-passes": replace(GLM_5, workspace_bytes=8 << 20),
}.items():
    GROUP.add(f"graph-{_name}", _replays, _setup, *_SERVING, size=Size.LARGE, graph=True)


def _replans(subject: Subject) -> None:
    """The update is part of the step, so only the engine's own tensors change. The table is read live."""
    steps = Step([3, 9], [1, 1], spare_tokens=3), Step([600, 300], [2, 3]), Step([-1, 500], [2, 1], spare_tokens=2)
    scene = Scene(subject, Setup(), *steps, Step([600, 600], 4))
    prefixes, new = subject.tensor(steps[0].prefixes), subject.tensor(steps[0].new)
    batch = Batch.extend(scene.table, prefixes, new, page_size=scene.page_size, num_tokens=5)
    batch = device_only(replace(batch, _new_lens=new))
    plan, static = scene.attn.plan(batch), scene.inputs(steps[0])

    def planned_layer() -> tuple[Tensor, Tensor]:
        plan.update(batch)
        return scene.layer(plan, static)

    replay = subject.replayable(planned_layer)
    for step in steps[1:]:
        scene.table.copy_(scene.table.flip(0))
        prefixes.copy_(subject.tensor(scene.lengthened(step).prefixes))
        new.copy_(subject.tensor(step.new))
        _fill(static, scene.inputs(step))
        before = scene.pool.snapshot()
        scene.check_layer(step, static, before, *replay())
    plan.check()


GROUP.add("update-from-tensors", _replans)
GROUP.add("graph-with-update", _replans, graph=True)


def in_parts(scene: Scene, parts: tuple[Batch, ...], inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The joined picks and output of the parts of a split, run one after another."""
    results = [scene.layer(scene.attn.plan(part), inputs.rows(part.token_slice)) for part in parts]
    return torch.cat([picks for picks, _ in results]), torch.cat([out for _, out in results])


def splits(subject: Subject, setup: Setup, step: Step, on_device: bool, cut: int) -> None:
    """The halves meet at `cut` and join to the right result: under batch invariance, to the whole's own bits."""
    scene = Scene(subject, setup, step)
    batch, inputs, before = scene.batch(step, on_device=on_device), scene.inputs(step), scene.pool.snapshot()
    if subject.graph:
        in_parts(scene, batch.split(), inputs)  # compiling may wait
    with subject.never_waiting():
        halves = batch.split()
        picks, out = in_parts(scene, halves, inputs)
    if (sizes := [half.num_tokens for half in halves]) != [cut, step.num_tokens - cut]:
        raise Mismatch(f"halves: got {sizes} tokens, expected a cut at {cut}")
    scene.check_layer(step, inputs, before, picks, out)
    if setup.batch_invariant:
        _same_results("of the halves", (picks, out), scene.layer(scene.attn.plan(batch), inputs))


def _same_results(what: str, got: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> None:
    checks.same_bits(f"picks {what}", got[0], expected[0])
    checks.same_bits(f"out {what}", got[1], expected[1])


GROUP.add("split-inside-request", splits, Setup(), Step([400, 7], [7, 1]), False, 4)
GROUP.add("split-on-device", splits, Setup(), Step([400, -1, 300], [1, 1, 4]), True, 3)
GROUP.add("split-trees", splits, Setup(), Step([400, 7], 3, parents=[STAR[:3]]), True, 3)
GROUP.add("split-invariant", splits, INVARIANT, Step([400, 7], [5, 1]), False, 3)
_setup, _step = replace(GLM_5, batch_invariant=True), Step([20000, 1900], [901, 300])
GROUP.add("split-invariant-prefill", splits, _setup, _step, False, 600, size=Size.LARGE)


@GROUP.case(size=Size.LARGE, graph=True)
def halves_on_two_streams(subject: Subject) -> None:
    """Plans share no scratch, so halves that run at once give the bits that they give in turn."""
    step = Step([9000 + 999 * request for request in range(8)], 4)
    scene = Scene(subject, GLM_5, step)
    halves, inputs = scene.batch(step, on_device=True).split(), scene.inputs(step)
    work = [(scene.attn.plan(half), inputs.rows(half.token_slice)) for half in halves]
    expected, streams = [scene.layer(*half) for half in work], [torch.cuda.Stream() for _ in work]

    def overlapped() -> list[tuple[Tensor, Tensor]]:
        main, results = torch.cuda.current_stream(), []
        for stream, half in zip(streams, work, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                results.append(scene.layer(*half))
        for stream in streams:
            main.wait_stream(stream)
        return results

    replay = subject.replayable(overlapped)
    for _ in range(10):
        for got, alone in zip(replay(), expected, strict=True):
            _same_results("on two streams", got, alone)


@GROUP.case(*SELECT, size=Size.LARGE)
def queued_passes(subject: Subject) -> None:
    """Eager calls of as many passes, on other caches, plans and streams, all queued before the first has run."""
    setup, calls = replace(GLM_5, latent=None, capacity=1 << 15, workspace_bytes=8 << 20), []
    for prefix in (30000, 2100, 17000, 9000):
        step = Step([prefix], [300])
        scene = Scene(subject, setup, step)
        inputs = scene.stored(step)
        calls.append(partial(scene.attn.select, scene.plan(step), scene.cache, inputs.index_q, inputs.index_weights))
        scene.check_picks(step, inputs, calls[-1]())
    expected, results = [call().cpu() for call in calls], []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 2:  # the first round makes what a stream needs
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            results += [call() for call in calls]
    torch.cuda.synchronize()
    for got, alone in zip(results, expected * 4, strict=True):
        checks.same_bits("picks of a queued call", got.cpu(), alone)


def _repeats(subject: Subject, setup: Setup, step: Step, times: int) -> None:
    scene = Scene(subject, setup, step)
    plan, inputs = scene.plan(step), scene.inputs(step)
    inputs.index_weights[0] = 0  # a row of ties
    expected = scene.layer(plan, inputs)
    for _ in range(times):
        _same_results("of a repeat", scene.layer(plan, inputs), expected)


GROUP.add("repeatable", _repeats, Setup(), BRIEF, 1)
for _name, _setup in (("glm-5", GLM_5), ("deepseek-v3.2", DEEPSEEK)):
    GROUP.add(f"repeatable-{_name}-one-request", _repeats, _setup, Step([100000], 4), 20, size=Size.LARGE)
    GROUP.add(f"repeatable-{_name}-verify", _repeats, _setup, Step([9000] * 48, 4), 20, size=Size.LARGE)


def invariant(subject: Subject, setup: Setup, step: Step) -> None:
    """The first request's first token and its last have the same bits in the batch, alone, and in a roomy plan."""
    scene = Scene(subject, replace(setup, batch_invariant=True), step)
    inputs, picks, out = scene.run_layer(step, scene.plan(step))
    _, prefix, new, _ = next(step.requests())
    for token, limit in ((0, 1), (new - 1, 300)):
        plan = scene.attn.plan(scene.batch(Step([prefix + token], 1)), max_requests=limit, max_tokens=limit)
        which = slice(token, token + 1)
        _same_results(f"of token {token} alone", scene.layer(plan, inputs.rows(which)), (picks[which], out[which]))


GROUP.add("invariant", invariant, Setup(), Step([600, 30, 300], [5, 1, 1]))
for _name, _setup in (("glm-5", GLM_5), ("deepseek-v3.2", DEEPSEEK)):
    GROUP.add(f"invariant-{_name}", invariant, _setup, Step([20000, 0, 3000], [403, 50, 1]), size=Size.LARGE)


@GROUP.case()
def nan_stays_in_its_request(subject: Subject) -> None:
    step = Step([400, 500, 300], 2)
    scene = Scene(subject, Setup(), step)
    inputs = scene.inputs(step)
    inputs.latent[0], inputs.index_k[0], inputs.index_weights[1, 3] = torch.nan, torch.nan, torch.inf
    inputs.q[4], inputs.index_q[4], inputs.index_weights[5] = torch.nan, torch.nan, torch.nan
    picks, out = scene.layer(scene.plan(step), inputs)
    checks.picks_form(picks, 6, scene.setup.topk)
    checks.equal("picks that a token sees", scene.facts(step).sees(slice(None), picks.long()), picks >= 0)
    healthy, which = Step([500], 2, rows=[1]), slice(2, 4)
    scene.check_picks(healthy, inputs.rows(which), picks[which])
    scene.check_output(healthy, inputs.q[which], picks[which], out[which])
