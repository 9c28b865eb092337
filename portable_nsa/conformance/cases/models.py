"""Models that extend DeepSeek-V3.2: pooled keys, forced picks, compressed rows, windows and candidate blocks."""

from dataclasses import replace
from typing import Any

import torch

from ...config import Config
from ...errors import CapacityError, InputError
from .. import checks
from ..case import LAYER, Group, Size
from ..spec import Step
from ..subject import Subject
from .model_scene import Inputs, Model, ModelScene, Results

GROUP = Group("models", LAYER)
_PLAN = ("plan",)  # a planner brings the small kernels, `pool` among them

# One of eight ranks. The first of each pair has the model's sizes, and the second is small enough for short contexts.
_GLM, _V4, _V41 = (Config.preset(name, tp=8) for name in ("glm-5.3-flash", "deepseek-v4", "deepseek-v4.1"))
_LATENT = Config.preset("glm-5", tp=8)
_LAYERS: dict[str, tuple[Config, dict[str, Any]]] = {
    "glm-5.3-flash": (_GLM, {"topk": 16}),
    "hy4-flash": (replace(_LATENT, index_heads=16, topk=511, pool=4, local=1), {"topk": 15}),
    "longcat": (replace(_LATENT, topk=1008, initial=16, local=1024), {"topk": 24, "local": 26}),
    "v4-ratio-4": (_V4, {"topk": 16, "window": 24}),
    "v4-ratio-128": (replace(_V4, topk=0, stride=128, overlap=False), {"window": 24}),
    "v4-window": (_V4.sliding, {"window": 24}),
    "v4.1-ratio-2": (replace(_V41, stride=2, blocks=0), {"topk": 32, "window": 24}),
    "v4.1-blocks": (_V41, {"topk": 32, "window": 24, "blocks": 8}),
}
REAL = {name: Model(config) for name, (config, _) in _LAYERS.items()}
SMALL = {name: Model(replace(config, **smaller)) for name, (config, smaller) in _LAYERS.items()}


def _mixed(subject: Subject, model: Model) -> None:
    """Across a page and a tile of keys, across the first length that is scored, from nothing, and padding."""
    step = Step([510, -1, 64, 0], [3, 1, 4, 4], rows=[2, 0, 0, 1], spare_tokens=1)
    ModelScene(subject, model, [64, 0, 510]).step(step, rows=step.num_tokens + 1)


def _rejects_drafts(subject: Subject, model: Model, prefixes: list[int]) -> None:
    """Each request keeps 1 to 4 of its drafts, and nothing is rolled back."""
    scene = ModelScene(subject, model, prefixes)
    for number in range(1, 4):
        scene.step(Step(prefixes, 4))
        prefixes = [prefix + 1 + (number + 3 * request) % 4 for request, prefix in enumerate(prefixes)]
    scene.step(Step(prefixes, 1))


def _prefills(subject: Subject, model: Model, prefix: int, *chunks: int) -> None:
    scene = ModelScene(subject, model, [prefix], room=sum(chunks))
    for new in chunks:
        scene.step(Step([prefix], [new]))
        prefix += new


def _in_parts(scene: ModelScene, step: Step, inputs: Inputs, *cuts: int) -> Results:
    """The step's results, from the parts that the cuts leave. Each cut counts from the one before."""
    rest, parts = scene.batches(step), []
    for cut in cuts:
        first, rest = map(list, zip(*(batch.split(at=cut) for batch in rest), strict=True))
        parts.append(first)
    results = [
        scene.run(scene.plans(batches), Inputs(*(each[batches[0].token_slice] for each in inputs)))
        for batches in (*parts, rest)
    ]
    return {name: torch.cat([each[name] for each in results]) for name in results[0]}


def _splits(subject: Subject, model: Model) -> None:
    """Inside a request, and inside a group. With batch invariance, the bits are those of the whole step."""
    scene, step = ModelScene(subject, replace(model, batch_invariant=True), [251, 70]), Step([251, 70], [7, 3])
    inputs, state = scene.inputs(step), None if scene.state is None else scene.state.clone()
    split = _in_parts(scene, step, inputs, 3, 5)
    scene.check(step, inputs, split)
    scene.state = state
    for name, whole in _in_parts(scene, step, inputs).items():
        checks.same_bits(name, split[name], whole)


def _replays(subject: Subject, model: Model) -> None:
    """One plan, and in a graph case one capture, made for padding and then serving other batches."""
    scene, idle = ModelScene(subject, model, [509, 62, 0]), Step([-1] * 3, 4)
    plans, static = scene.plans(scene.batches(idle)), scene.inputs(idle)
    replay = subject.replayable(lambda: scene.run(plans, static))
    for step in (Step([509, 62, -1], 4), Step([510, 66, 0], [2, 1, 9]), Step([512, -1, 9], 1)):
        batches, inputs = scene.batches(step, on_device=True), scene.inputs(step, idle.num_tokens)
        for buffer, values in zip(static, inputs, strict=True):
            buffer.copy_(values)
        with subject.never_waiting():
            for plan, batch in zip(plans, batches, strict=False):
                plan.update(batch)
            results = replay()
        scene.check(step, inputs, results)
    plans.main.check()


for _name, _model in SMALL.items():
    GROUP.add(f"{_name}-mixed", _mixed, _model)
    GROUP.add(f"{_name}-split", _splits, _model, size=Size.MEDIUM)
    GROUP.add(f"{_name}-drafts", _rejects_drafts, _model, [125, 249], size=Size.MEDIUM)
    GROUP.add(f"{_name}-replay", _replays, _model, graph=True)
for _name, _model in REAL.items():
    _context = 17021 if _model.config.blocks else 4093
    GROUP.add(f"{_name}-serving-drafts", _rejects_drafts, _model, [_context, 2046, 125], size=Size.LARGE)
    GROUP.add(f"{_name}-prefill", _prefills, _model, _context - 4093, 2301, 1, 1799, size=Size.LARGE)
for _name in ("glm-5.3-flash", "v4-ratio-4", "v4-ratio-128", "v4.1-blocks"):
    _whole = replace(REAL[_name], config=replace(REAL[_name].config, heads=64), latent="plain")
    GROUP.add(f"{_name}-64-heads", _prefills, _whole, 33001, 300, 1, 4, size=Size.LARGE)
_whole = replace(REAL["v4-ratio-4"], config=replace(_V4, heads=64), window_table=True)
GROUP.add("v4-ratio-4-64-heads-fp8", _prefills, _whole, 0, 20, 200, 2300, 24, size=Size.LARGE)
for _name in ("longcat", "v4.1-blocks"):
    GROUP.add(f"{_name}-passes", _mixed, replace(SMALL[_name], workspace_bytes=6 << 10))
    GROUP.add(f"{_name}-slot-table", _mixed, replace(SMALL[_name], slot_table=True), size=Size.MEDIUM)
for _name, _model in {
    "small-pages": replace(SMALL["glm-5.3-flash"], page_size=64, index="fp8_preshuffled", latent="fp8_raw"),
    "one-key-a-page": replace(SMALL["v4-ratio-4"], page_size=4),
    "window-table": replace(SMALL["v4-ratio-4"], window_table=True, sink=False, latent="plain", index="plain"),
    "pooled-and-forced": Model(replace(SMALL["hy4-flash"].config, initial=8, local=6)),
}.items():
    GROUP.add(_name, _mixed, _model, size=Size.MEDIUM)
GROUP.add("updated-plan", _replays, replace(SMALL["v4-ratio-4"], window_table=True), size=Size.MEDIUM)


def _pools(subject: Subject, model: Model) -> None:
    """A chunk that is longer than the ring, then drafts of which only the root is kept, with the shortest ring."""
    ratio = model.config.ratio
    prefix, chunk = (2 * ratio - 12, 9) if ratio > 16 else (1, 4 * ratio - 4)
    scene = ModelScene(subject, model, [prefix, 0])
    drafts = [Step([prefix + chunk + kept, -1], 4) for kept in range(4)]
    for step in (Step([prefix, 0], [chunk, 5]), *drafts):
        plan, inputs = scene.plans(scene.batches(step)).main, scene.inputs(step)
        scene.check(step, inputs, scene.pool(plan, inputs))
        plan.check()


for _name, _width in {"glm-5.3-flash": 128, "v4-ratio-4": 1024, "v4-ratio-128": 40, "v4.1-ratio-2": 512}.items():
    GROUP.add(f"{_name}-pool", _pools, replace(SMALL[_name], pooled=_width), operations=_PLAN)
GROUP.add("ratio-3-pool", _pools, Model(replace(_GLM, pool=3, overlap=True), page_size=48, pooled=14), operations=_PLAN)


@GROUP.case(*_PLAN)
def stale_ring(subject: Subject) -> None:
    """More tokens are taken back than the ring was made for. The other request is still right."""
    scene = ModelScene(subject, SMALL["v4-ratio-4"], [10, 20])
    step = Step([10, 15], [2, 1])
    plan, inputs = scene.plans(scene.batches(step)).main, scene.inputs(step)
    pooled = scene.pool(plan, inputs)["pooled"]
    with checks.raises(InputError, "state: it lacks earlier tokens of a group of the request in row 1"):
        plan.check()
    checks.equal("whether the lost group is NaN", pooled[2].isnan().all(), True)
    scene.check(Step([10], [2]), Inputs(*(each[:2] for each in inputs)), {"pooled": pooled[:2]})


@GROUP.case()
def page_outside_the_cache(subject: Subject) -> None:
    """Of the compressed rows, for a token that finishes no group and so stores none."""
    scene, step = ModelScene(subject, replace(SMALL["v4-ratio-4"], window_table=True), [256]), Step([256], 1)
    scene.tables[0][0, 1] = 2
    plans = scene.plans(scene.batches(step))
    scene.run(plans, scene.inputs(step))
    with checks.raises(CapacityError, "row 0 uses an entry that is outside the cache"):
        plans.main.check()
