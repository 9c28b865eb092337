"""`attend` is within 1% of exact attention over the same cache bytes."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from ...errors import CapacityError, UnsupportedError
from .. import checks
from ..case import Group, Size
from ..scene import Scene
from ..spec import BRIEF, FNUZ, LAYOUTS, STEPS, WIDEST_TREE, Setup, Step
from ..subject import Subject, is_objection
from .neighbours import GROUP as NEIGHBOURS
from .picks import GROUP as PICKS

GROUP = Group("attend", ("attend",), refits=True)
_SETUP = Setup(index=None)
_V32_SCALE = 0.1352338


def attends(subject: Subject, setup: Setup, step: Step = BRIEF, sink: bool = False, lse: bool = False) -> None:
    scene = Scene(subject, replace(setup, index=None), step)
    q, picks, plan = scene.stored(step).q, scene.random_picks(step), scene.plan(step)
    sinks, sums, before = None, None, scene.pool.snapshot()
    if sink:
        sinks = 6 + 3 * subject.normal(scene.setup.heads)  # around the lse, so that they matter
        sinks[0], sinks[-1] = -torch.inf, 200
    if lse:
        out, sums = scene.attn.attend(plan, scene.cache, q, picks, sink=sinks, return_lse=True)
    else:
        out = scene.attn.attend(plan, scene.cache, q, picks, sink=sinks)
    scene.check_output(step, q, picks, out, sums, sinks)
    scene.pool.expect(before)
    plan.check()


for _name, _step in STEPS.items():
    GROUP.add(_name, attends, _SETUP, _step)
for _name, _setup in {
    "raw": Setup(latent="fp8_raw"),
    **LAYOUTS,
    "fnuz-raw": Setup(fp8=FNUZ, latent="fp8_raw"),
    "fp16-raw-12-heads": Setup(dtype=torch.float16, latent="fp8_raw", heads=12),
    "free-scales": Setup(free_scales=True),
    "free-scales-64-heads": Setup(free_scales=True, heads=64),
    "int64-table": Setup(table_dtype=torch.int64),
    "1-head": Setup(heads=1),
    "5-heads": Setup(heads=5),
    "24-heads": Setup(heads=24),
    "32-heads": Setup(heads=32),
    "96-heads": Setup(heads=96),
    "no-rope": Setup(rope_dim=0),
    "small-geometry": Setup(heads=4, latent="plain", latent_dim=48, rope_dim=8, topk=16),
    "1-pick": Setup(topk=1),
    "77-picks": Setup(topk=77),
    "batch-invariant": Setup(batch_invariant=True),
}.items():
    GROUP.add(_name, attends, _setup)
for _format in ("fp8", "plain"):
    for _heads in (8, 16, 64, 128):
        _setup = Setup(latent=_format, heads=_heads, scale=_V32_SCALE if _heads in (16, 128) else 0.0625)
        GROUP.add(f"{_format}-{_heads}-heads", attends, _setup)
        _real = replace(_setup, topk=2048)
        for _name, _step in (
            ("one-request", Step([9000], 4)),
            ("verify", Step([1000 + 211 * request for request in range(32)], 4)),
            ("prefill", Step([8000, 0, -1], [301, 130, 2])),
        ):
            GROUP.add(f"serving-{_name}-{_format}-{_heads}-heads", attends, _real, _step, size=Size.LARGE)
    for _heads in (8, 64):
        _setup, _name = Setup(latent=_format, heads=_heads), f"{_format}-{_heads}-heads"
        for _values in ("peaked", "wide", "huge", "tiny"):
            GROUP.add(f"{_values}-{_name}", attends, replace(_setup, values=_values))
        for _values in ("peaked", "wide"):
            _real = replace(_setup, values=_values, topk=2048)
            GROUP.add(f"serving-{_values}-{_name}", attends, _real, Step([5000] * 8, 4), True, True, size=Size.LARGE)
        GROUP.add(f"sink-and-lse-{_name}", attends, _setup, Step([573, -1, 0], 1), True, True)
    for _heads in (8, 16):
        _setup = Setup(latent=_format, heads=_heads, batch_invariant=True)
        GROUP.add(f"invariant-{_format}-{_heads}-heads", attends, _setup, Step([573, -1, 70], 1), True, True)
    # Under batch invariance few tokens take the kernel for many, which is how a sanitizer gets to see it.
    _setup = Setup(latent=_format, heads=72, batch_invariant=True)
    GROUP.add(f"invariant-{_format}-72-heads", attends, _setup, Step([573, -1, 70], 1), True, True)
_setup = Setup(heads=64, batch_invariant=True, free_scales=True, values="peaked")
GROUP.add("invariant-peaked-free-scales", attends, _setup, Step([573], 1))
for _values in ("wide", "huge", "tiny"):
    GROUP.add(f"invariant-{_values}", attends, Setup(heads=64, batch_invariant=True, values=_values), Step([573], 1))
# A batch too small to fill a GPU, whose picks a kernel may split. Some tokens have too few for every split.
for _name, _setup in {
    "fp8": Setup(values="peaked"),
    "plain": Setup(latent="plain", values="wide"),
    "free-scales": Setup(free_scales=True, rope_dim=0),
    "raw": Setup(latent="fp8_raw"),
    "fp16": Setup(dtype=torch.float16, values="peaked"),
    "fp16-raw": Setup(dtype=torch.float16, latent="fp8_raw"),
}.items():
    _setup = replace(_setup, heads=72, topk=460)
    GROUP.add(f"split-{_name}-72-heads", attends, _setup, Step([573, -1, 70, 0], 3), True, True)
GROUP.add("split-fp8-128-heads", attends, Setup(heads=128, topk=460), Step([573, -1, 70], 2), True, True)
GROUP.add("invariant-raw-72-heads", attends, Setup(latent="fp8_raw", heads=72, batch_invariant=True))
GROUP.add("sink", attends, _SETUP, BRIEF, True, False)
GROUP.add("lse", attends, _SETUP, BRIEF, False, True)
GROUP.add("real-k", attends, Setup(topk=2048), Step([3000, 100], 1))
GROUP.add("wider-than-real-k", attends, Setup(topk=4100), Step([5000], 2), size=Size.MEDIUM)
GROUP.add("sink-and-lse-many-tokens", attends, _SETUP, Step([500, -1], [600, 3]), True, True, size=Size.LARGE)


def _with_spare_rows(subject: Subject, setup: Setup, rows: int) -> None:
    """Kernels are chosen by the count of rows, so padding shows a sanitizer those for large batches, cheaply."""
    scene = Scene(subject, setup, BRIEF)
    q, picks = scene.stored(BRIEF, rows).q, scene.random_picks(BRIEF)
    scene.check_output(BRIEF, q, picks, scene.attn.attend(scene.plan(BRIEF), scene.cache, q, picks))


for _format, _heads, _rows in itertools.product(("fp8", "plain"), (8, 16), (70, 140)):
    _setup = replace(_SETUP, latent=_format, heads=_heads)
    GROUP.add(f"{_rows}-rows-{_format}-{_heads}-heads", _with_spare_rows, _setup, _rows)
for _heads, _rows in ((8, 1060), (16, 1060), *itertools.product((32, 48, 64), (24, 140)), (128, 70)):
    GROUP.add(f"{_rows}-rows-fp8-{_heads}-heads", _with_spare_rows, replace(_SETUP, heads=_heads), _rows)
for _rows in (24, 140):
    GROUP.add(f"{_rows}-rows-plain-64-heads", _with_spare_rows, Setup(latent="plain", heads=64), _rows)
    GROUP.add(f"{_rows}-rows-fp16-64-heads", _with_spare_rows, Setup(dtype=torch.float16, heads=64), _rows)


def _check_with_any_lse(scene: Scene, step: Step, q: Tensor, picks: Tensor) -> None:
    """A provider that gives no lse is still held to its output."""
    plan = scene.plan(step)
    try:
        out, lse = scene.attn.attend(plan, scene.cache, q, picks.clone(), return_lse=True)
    except UnsupportedError as error:
        if not is_objection(error):
            raise
        out, lse = scene.attn.attend(plan, scene.cache, q, picks.clone()), None
    scene.check_output(step, q, picks, out, lse)
    plan.check()


def _ignores(subject: Subject, setup: Setup, step: Step) -> None:
    """Picks that are negative or unseen, anywhere in the row; whole blocks of them; and rows with nothing else."""
    scene = Scene(subject, setup, step)
    inputs, picks, capacity = scene.inputs(step), scene.random_picks(step), scene.table.shape[1] * scene.page_size
    inputs.latent.mul_(3)  # among thousands of picks, a node that is wrongly seen must still show
    scene.write(step, inputs)
    junk = subject.tensor([-1, -2, -(2**31), 2**31 - 1, capacity - 1, capacity, 2**20])
    junk = junk[subject.integers(0, len(junk), *picks.shape)]
    picks = torch.where(subject.uniform(*picks.shape) < 0.3, junk, picks)
    # Every node of the request, of which each token sees only some.
    nodes = scene.facts(step).prefixes[:, None] + torch.arange(min(64, picks.shape[1]), device=subject.device)
    picks = torch.where(picks >= nodes[:, :1], junk, picks)
    picks[:, -64:] = nodes
    picks[0, :192], picks[1] = -1, junk[1]
    _check_with_any_lse(scene, step, inputs.q, picks)


GROUP.add("ignored-picks", _ignores, _SETUP, Step([573, 20], 3))
GROUP.add("ignored-picks-64-heads", _ignores, Setup(index=None, heads=64), Step([573, 20], 3))
GROUP.add("ignored-picks-invariant", _ignores, Setup(index=None, heads=64, batch_invariant=True), Step([573, 20], 3))
GROUP.add("ignored-picks-plain", _ignores, Setup(index=None, latent="plain"), Step([573, 20], 3))
GROUP.add("ignored-picks-tree", _ignores, _SETUP, STEPS["tree"])
GROUP.add("ignored-picks-tree-of-64", _ignores, _SETUP, Step([9], 64, parents=[WIDEST_TREE]), size=Size.MEDIUM)


GROUP.cases += PICKS.cases + NEIGHBOURS.cases


def _extreme_logits(subject: Subject, setup: Setup) -> None:
    """All far below zero, all far above, all equal, and a maximum that rises to the last pick."""
    step = Step([255], 4)
    scene = Scene(subject, setup, step)
    q, positions = scene.stored(step).q, torch.arange(scene.setup.topk, device=subject.device)
    slots = scene.facts(step).locate(subject.tensor([0]), positions)
    rows = scene.pool.decode_latent(scene.pool.latent_bytes(slots))
    rows[:, -2], rows[:, -1] = 64, positions * 256 / len(positions)
    scene.pool.put_latent_bytes(slots, scene.pool.encode_latent(rows.bfloat16()))
    q[..., -2:] = 0
    q[0, :, -2], q[1, :, -2], q[2], q[3, :, -1] = -64, 64, 0, 16
    _check_with_any_lse(scene, step, q, positions.int().repeat(4, 1))


def _empty_parts(subject: Subject, setup: Setup) -> None:
    """Parts of rows that are zero with a scale next to nothing, and queries with only latent or only rotary values."""
    step = Step([255], 3)
    scene = Scene(subject, setup, step)
    q, positions = scene.stored(step).q, torch.arange(setup.topk, device=subject.device)
    slots = scene.facts(step).locate(subject.tensor([0]), positions)
    rows = scene.pool.latent_bytes(slots)
    empty = (positions[:, None] >> torch.arange(4, device=subject.device) & 1).bool()
    rows[:, :512].masked_fill_(empty.repeat_interleave(128, dim=1), 0)
    rows.view(torch.float32)[:, 128:132].masked_fill_(empty, 2.0**-120)
    scene.pool.put_latent_bytes(slots, rows)
    q[0, :, :512], q[1, :, 512:] = 0, 0
    _check_with_any_lse(scene, step, q, positions.int().repeat(3, 1))


_MANY_HEADS = replace(_SETUP, heads=64, batch_invariant=True)
GROUP.add("extreme-logits", _extreme_logits, _SETUP)
GROUP.add("extreme-logits-invariant", _extreme_logits, _MANY_HEADS)
GROUP.add("empty-parts-invariant", _empty_parts, replace(_MANY_HEADS, free_scales=True), refits=False)


def _large_logits_on_free_scales(subject: Subject, setup: Setup) -> None:
    """Logits near 900 that differ by little, so rounding a scale or a scaled key shows. Token i draws on scale i."""
    step = Step([448], 4)
    scene = Scene(subject, setup, step)
    q, positions = scene.stored(step).q, torch.arange(448, device=subject.device)
    slots = scene.facts(step).locate(subject.tensor([0]), positions)
    rows = scene.pool.decode_latent(scene.pool.latent_bytes(slots))
    # Three parts of each row share a value that any scale holds exactly. The fourth has the largest scale.
    rows[:, 0:512:128] = 28
    rows[positions, positions % 4 * 128], rows[positions, positions % 4 * 128 + 1] = 0, 30 + 25 * subject.uniform(448)
    q[..., 0:512:128] = 512 * torch.eye(4, device=subject.device)[:, None]
    q[..., 1:512:128] = 0
    # A kernel may treat a run of picks by its kinds of scale: all free, none, or just one.
    free = (positions < 128) | (positions == 255) | (positions == 320)
    own, other = (scene.pool.encode_latent(rows.bfloat16(), free_scales) for free_scales in (False, True))
    other.view(torch.float32)[:, 128:132] *= 1 + subject.uniform(448, 4) / 256  # or that of 28 would be 2^-4
    scene.pool.put_latent_bytes(slots, torch.where(free[:, None], other, own))
    picks = positions.int().repeat(4, 1)
    out, lse = scene.attn.attend(scene.plan(step), scene.cache, q, picks, return_lse=True)
    scene.check_output(step, q, picks, out, lse)


# Batch invariance brings in the kernel for many tokens. It also rules out FlashMLA, which rounds such rows.
for _heads, _rope_dim in ((8, 64), (16, 64), (64, 64), (64, 0)):
    _setup = replace(_SETUP, heads=_heads, rope_dim=_rope_dim, batch_invariant=True, free_scales=True)
    _name = f"large-logits-free-scales-{_heads}-heads{'' if _rope_dim else '-no-rope'}"
    GROUP.add(_name, _large_logits_on_free_scales, _setup, refits=False)


@GROUP.case()
def paired_and_strided(subject: Subject) -> None:
    """Heads first, as a batched matmul leaves them; picks and the output cut from wider tensors; spare rows."""
    scene = Scene(subject, _SETUP, BRIEF)
    q, picks = scene.stored(BRIEF, BRIEF.num_tokens + 2).q, scene.random_picks(BRIEF)
    (rows, heads, width), dim = q.shape, scene.setup.latent_dim
    nope, rope = q[..., :dim].transpose(0, 1).contiguous().transpose(0, 1), torch.cat([q, q], dim=2)[..., dim:width]
    whole = torch.full((heads, rows, dim + 16), 7.0, dtype=q.dtype, device=subject.device).transpose(0, 1)
    strided_picks = torch.cat([picks[:, :1], picks], dim=1)[:, 1:]
    scene.attn.attend(scene.plan(BRIEF), scene.cache, (nope, rope), strided_picks, out=whole[..., 8:-8])
    scene.check_output(BRIEF, q, picks, whole[..., 8:-8])
    beside = torch.cat([whole[..., :8], whole[..., -8:]], dim=2)
    checks.equal("the columns beside out", beside, torch.full_like(beside, 7.0))


@GROUP.case()
def plan_larger_than_batch(subject: Subject) -> None:
    scene = Scene(subject, _SETUP, BRIEF)
    q, picks = scene.stored(BRIEF).q, scene.random_picks(BRIEF)
    plan = scene.attn.plan(scene.batch(BRIEF), max_requests=16, max_tokens=64)
    scene.check_output(BRIEF, q, picks, scene.attn.attend(plan, scene.cache, q, picks))


@GROUP.case()
def pages_outside_cache(subject: Subject) -> None:
    """Such a page hides its positions, and makes padding of a token that would be stored there."""
    step = Step([700, 639], 2)
    scene = Scene(subject, _SETUP, step)
    q, picks = scene.stored(step).q, scene.random_picks(step)
    scene.lose_pages(step)
    plan = scene.plan(step)
    scene.check_output(step, q, picks, scene.attn.attend(plan, scene.cache, q, picks))
    with checks.raises(CapacityError, "outside the cache"):
        plan.check()
