"""A large batch whose neighbouring tokens pick many of the same rows, which a kernel may then read once for all."""

from dataclasses import replace

import torch

from ...errors import CapacityError
from .. import checks
from ..case import Group, Size
from ..scene import Scene
from ..spec import BRANCHES, Setup, Step
from ..subject import Subject

GROUP = Group("attend", ("attend",))
_SETUP = Setup(index=None, topk=512, values="peaked")


def _overlapping(subject: Subject, setup: Setup, step: Step, twist: str = "") -> None:
    scene = Scene(subject, setup, step)
    rows = step.num_tokens + 3
    q, picks = scene.stored(step, rows).q, scene.random_picks(step)
    picks = torch.cat([picks, picks.new_zeros(rows - len(picks), picks.shape[1])])
    if twist == "repeats":  # a row that is picked twice counts twice
        picks[5::37, 1:60] = picks[5::37, :1]
    if twist == "holes":
        picks[::3, ::2], picks[1::50], picks[2::3, 7] = -1, -1, 1 << 20
    sink = subject.normal(scene.setup.heads)
    if twist == "lost-pages":
        scene.lose_pages(step)
    plan = scene.plan(step)
    out, lse = scene.attn.attend(plan, scene.cache, q, picks.clone(), sink=sink, return_lse=True)
    scene.check_output(step, q, picks, out, lse, sink=sink)
    if twist == "lost-pages":
        with checks.raises(CapacityError, "outside the cache"):
            plan.check()


_CHUNKS = Step([300, -1, 0, 0, 900, 5], [601, 13, 2, 203, 230, 1], spare_tokens=5)
# So many tokens for their table that a kernel may first make a copy of the contexts.
_PROMPTS = Step([70, -1, 0, 200], [601, 13, 403, 230], rows=[0, 2, 3, 1], spare_tokens=5)
# So many that a kernel may deal its last tokens out in another way.
_LONG_PROMPTS = Step([70, -1, 0], [1501, 13, 703], spare_tokens=5)
_MANY_HEADS = replace(_SETUP, heads=72)
for _name, _setup, _step, _twist in (
    ("prompts", _SETUP, _PROMPTS, ""),
    ("prompts-repeats", replace(_SETUP, heads=16, rope_dim=0, slot_table=True), _PROMPTS, "repeats"),
    ("raw", replace(_SETUP, latent="fp8_raw"), _CHUNKS, ""),
    ("fp16", replace(_SETUP, dtype=torch.float16), _PROMPTS, "repeats"),
    ("fp16-plain", replace(_SETUP, dtype=torch.float16, latent="plain", heads=16), _CHUNKS, ""),
    ("prompts-raw", replace(_SETUP, latent="fp8_raw"), _PROMPTS, ""),
    ("prompts-24-heads", replace(_SETUP, heads=24), _PROMPTS, "repeats"),
    ("prompts-lost-pages", _SETUP, _PROMPTS, "lost-pages"),
    ("prompts-72-heads", replace(_MANY_HEADS, page_gap=272), _PROMPTS, "holes"),
    ("prompts-72-heads-lost-pages", _MANY_HEADS, _PROMPTS, "lost-pages"),
    ("prompts-72-heads-free-scales", replace(_MANY_HEADS, free_scales=True), _PROMPTS, ""),
    ("long-prompts-72-heads", _MANY_HEADS, _LONG_PROMPTS, "holes"),
    ("long-prompts-72-heads-free-scales", replace(_MANY_HEADS, free_scales=True), _LONG_PROMPTS, ""),
    ("fp8", _SETUP, _CHUNKS, ""),
    ("plain", replace(_SETUP, latent="plain"), _CHUNKS, ""),
    ("repeats", _SETUP, _CHUNKS, "repeats"),
    ("holes", _SETUP, _CHUNKS, "holes"),
    ("free-scales", replace(_SETUP, free_scales=True), _CHUNKS, ""),
    ("slot-table", replace(_SETUP, slot_table=True, table_dtype=torch.int64), _CHUNKS, ""),
    ("3-heads-no-rope", replace(_SETUP, heads=3, rope_dim=0), _CHUNKS, ""),
    ("12-heads", replace(_SETUP, heads=12), _CHUNKS, ""),
    ("32-heads", replace(_SETUP, heads=32, latent="plain"), _CHUNKS, ""),
    ("trees", _SETUP, Step([200, 530, -1, 3] * 44, len(BRANCHES), [BRANCHES]), ""),
    ("long-lists", replace(_SETUP, topk=2048, latent="plain"), Step([11000, 16000], [528, 528]), ""),
):
    GROUP.add(f"neighbours-{_name}", _overlapping, _setup, _step, _twist, size=Size.LARGE)
