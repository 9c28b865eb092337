"""`attend` uses each pick once, and only a token's own."""

from dataclasses import replace

import torch

from ..case import Group, Size
from ..scene import Scene
from ..spec import Setup, Step
from ..subject import Subject

GROUP = Group("attend", ("attend",))
_SETUP = Setup(index=None)
# Losing one of this many equal picks changes the output by 128^-1/2, which is 8.8% and past either tolerance.
_SHARE = 128
_MARK, _MARKED_LOGIT = 2, 12


def _every_pick(subject: Subject, setup: Setup, shorter: bool = False, copies: int = 1, alone: bool = False) -> None:
    """One of 2048 ordinary picks weighs less than the tolerance. So each token here attends to a share of its picks.

    Token t of n puts nearly all its weight, evenly, on the columns that equal t modulo n: their rows carry a mark in
    one value, to which its queries point. With `shorter`, other requests' rows end early, on either side of a tile.
    """
    k = subject.geometry.config.topk if subject.geometry else setup.topk
    counts = [k, *(count for count in (k - 1, 65, 64, 1) if shorter and 0 < count < k)]
    shares = [-(-count // _SHARE) for count in counts]
    step = Step([setup.topk + 40] * len(counts), [share * copies for share in shares])
    scene = Scene(subject, setup, step)
    q, facts, setup = scene.stored(step).q, scene.facts(step), scene.setup
    width, prefix = q.shape[2], int(facts.prefixes[0])
    q *= 0.25 / (setup.scale * width**0.5)
    picks = torch.full((len(q), k), -1, dtype=torch.int32, device=subject.device)
    for row, (count, share) in enumerate(zip(counts, shares, strict=True)):
        tokens, positions = facts.rows == row, subject.permutation(prefix + 1)[:count]
        marks = torch.eye(share, device=subject.device)
        rows = subject.normal(count, width)
        rows[:, -share:] = _MARK * marks.repeat(_SHARE, 1)[:count]
        slots = facts.locate(subject.tensor([row]), positions)
        scene.pool.put_latent_bytes(slots, scene.pool.encode_latent(rows.to(setup.dtype)))
        q[tokens, :, -share:] = (marks.repeat(copies, 1)[:, None] * _MARKED_LOGIT / (_MARK * setup.scale)).to(q.dtype)
        picks[tokens, :count] = positions.int()
    if alone:  # a kernel splits a lone token's picks in other places
        step = Step([step.prefixes[0]], 1)
    plan = scene.plan(step)
    for own_q, own_picks in zip(q.split(step.num_tokens), picks.split(step.num_tokens), strict=True):
        scene.check_output(step, own_q, own_picks, scene.attn.attend(plan, scene.cache, own_q, own_picks.clone()))


_REAL = replace(_SETUP, topk=2048)
GROUP.add("every-pick", _every_pick, _SETUP, True)
GROUP.add("every-pick-real-k", _every_pick, _REAL)
GROUP.add("every-pick-of-a-lone-token", _every_pick, _REAL, False, 1, True, size=Size.MEDIUM)
for _format in ("fp8", "plain"):
    for _heads in (8, 16, 64, 128):
        _setup = replace(_REAL, latent=_format, heads=_heads)
        GROUP.add(f"every-pick-{_format}-{_heads}-heads", _every_pick, _setup, True, size=Size.LARGE)
        GROUP.add(f"every-pick-prefill-{_format}-{_heads}-heads", _every_pick, _setup, True, 40, size=Size.LARGE)


def _short_prompts(subject: Subject, setup: Setup, step: Step) -> None:
    """Within the top-k a token picks all that it sees, so a kernel may let neighbours share rows. Two things forbid it.

    A row of NaN must not reach the tokens before it, as it would through a weight of zero. And the picks are the
    caller's: one token lacks a pick that its neighbours have.
    """
    scene = Scene(subject, setup, step)
    inputs, facts = scene.inputs(step), scene.facts(step)
    positions = torch.arange(scene.setup.topk, device=subject.device)
    picks = torch.where(facts.sees(slice(None), positions), positions, -1).int()
    first_length = int((facts.rows == 0).sum())
    spoilt, odd = first_length * 7 // 8 | 1, first_length + 21  # neither is the first of a group of tokens
    inputs.latent[spoilt] = torch.nan
    inputs.latent[first_length + 9] *= 8  # so that this is a row whose absence shows
    picks[odd, :-1] = picks[odd, positions != 9].clone()
    scene.write(step, inputs)
    out = scene.attn.attend(scene.plan(step), scene.cache, inputs.q, picks.clone())
    out[spoilt:first_length], picks[spoilt:first_length] = 0, -1  # these attend to the NaN
    scene.check_output(step, inputs.q, picks, out)


_PROMPTS = Step([0, 0, 30, 0], [163, 45, 93, 3])
GROUP.add("short-prompts", _short_prompts, _SETUP, _PROMPTS)
for _format in ("fp8", "plain"):
    for _heads in (8, 16, 64):
        _setup, _step = replace(_REAL, latent=_format, heads=_heads), Step([0, 0, 100, 0], [2048, 301, 1203, 3])
        GROUP.add(f"short-prompts-{_format}-{_heads}-heads", _short_prompts, _setup, _step, size=Size.LARGE)
