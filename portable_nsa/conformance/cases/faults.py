"""Faults that users of other sparse-attention stacks have reported, each as an input with its right result."""

import array
from dataclasses import replace

import torch

from ...attention import topk
from ...batch import Batch, table_width
from ...errors import CapacityError
from ...ops import ScoreCall
from ...reference.compare import Mismatch
from .. import checks
from ..case import LAYER, SELECT, Group, Size
from ..scene import Scene
from ..spec import FNUZ, Setup, Step
from ..subject import Subject
from .attend import attends
from .layer import GLM_5, INVARIANT, invariant, runs, splits
from .select import check_select, selects
from .store import stores

GROUP = Group("faults", LAYER, refits=True)
_LIMIT = 202752  # GLM-5's context
_AT_LIMIT = Step([_LIMIT - 2], 4)


def _verify_past_context_limit(subject: Subject) -> None:
    """sglang 18980: a graph's table was sized for the context limit, and verify needed two positions more."""
    capacity, short = table_width(_LIMIT, num_draft_tokens=4) * 64, Step([5], 4)
    scene = Scene(subject, replace(GLM_5, capacity=capacity), _AT_LIMIT)
    plan, inputs = scene.plan(short), scene.inputs(_AT_LIMIT)
    replay = subject.replayable(lambda: scene.layer(plan, inputs))
    batch, before = scene.batch(_AT_LIMIT, on_device=True), scene.pool.snapshot()
    with subject.never_waiting():
        plan.update(batch)
        picks, out = replay()
    scene.check_layer(_AT_LIMIT, inputs, before, picks, out)
    plan.check()
    fresh_picks, fresh_out = scene.layer(scene.plan(_AT_LIMIT), inputs)
    checks.same_bits("picks, against a fresh plan's", picks, fresh_picks)
    checks.same_bits("out, against a fresh plan's", out, fresh_out)


GROUP.add("verify-past-context-limit", _verify_past_context_limit, size=Size.MEDIUM)
GROUP.add("verify-past-context-limit-graph", _verify_past_context_limit, size=Size.MEDIUM, graph=True)


@GROUP.case(size=Size.MEDIUM, refits=False)
def verify_past_table(subject: Subject) -> None:
    """The same step with a table of exactly the context limit."""
    scene = Scene(subject, replace(GLM_5, capacity=_LIMIT), _AT_LIMIT)
    plan = scene.plan(Step([5], 4))
    with checks.raises(CapacityError, "202754 positions, a width of 3169"):
        plan.update(scene.batch(_AT_LIMIT))
    plan.update(scene.batch(_AT_LIMIT, on_device=True))
    scene.run_layer(_AT_LIMIT, plan)
    checks.equal("positions", plan.positions, [202750, 202751, 0, 0])
    with checks.raises(CapacityError, "row 0 needs 202754 positions"):
        plan.check()


@GROUP.case()
def lengths_in_any_container(subject: Subject) -> None:
    """Draft-extend handed its ragged lengths over as a list."""
    new = [1, 4, 2]
    step = Step([300, 20, 3], new)
    scene = Scene(subject, Setup(), step)
    inputs, _, out = scene.run_layer(step, scene.plan(step))
    for lengths in (tuple(new), array.array("q", new), subject.tensor(new), subject.tensor(new, torch.int64)):
        prefixes = scene.lengthened(step).prefixes
        plan = scene.attn.plan(Batch.extend(scene.table, prefixes, lengths, page_size=scene.page_size, num_tokens=7))
        checks.same_bits(f"out, from {lengths!r}", scene.layer(plan, inputs)[1], out)


# sglang 24319: the split read a host copy of the lengths that did not exist.
GROUP.add("split-without-host-lengths", splits, INVARIANT, Step([300, 20, 61], 4), True, 4)
GROUP.add("split-without-waiting", splits, INVARIANT, Step([300, 20, 61], 4), True, 4, graph=True)
# sglang 30238 and 8144.
for _new, _cut in ([1], 0), ([3, 4], 3), ([], 0):
    _step = Step([300] * len(_new), _new)
    GROUP.add(f"split-{'-'.join(map(str, _new)) or 'nothing'}", splits, Setup(), _step, False, _cut)
for _new, _cut in ([100, 1, 1], 51), ([42], 21), ([42, 999], 520), ([999, 42], 520), ([498, 502], 498):
    _step, _size = Step([0] * len(_new), _new), Size.MEDIUM if _cut < 100 else Size.LARGE
    GROUP.add(f"split-{'-'.join(map(str, _new))}", splits, INVARIANT, _step, False, _cut, size=_size)


def _picks(subject: Subject, scores: list[float], expected: list[int]) -> None:
    for _ in range(3):
        picks = topk(subject.tensor([scores], torch.float32), [len(scores)], len(expected), kernels=subject.kernels)
        checks.same_picks(picks, [expected])


for _name, _scores, _expected in (
    ("close-scores", [1 + i * 2**-20 for i in range(8192)], list(range(6144, 8192))),  # sglang 36807
    ("all-tied", [0.0] * 8192, list(range(2048))),  # sglang 31115
    ("some-tied", [0, 0, 5, 0, 0, 2, 0, 0], [0, 1, 2, 5]),
    ("nan-scores", [torch.nan, 3, torch.nan, 1, torch.nan, torch.nan], [1, 3, -1, -1]),  # vllm 50201
):
    GROUP.add(_name, _picks, _scores, _expected, operations=("topk",), refits=False)

# FlashMLA 212.
GROUP.add("bits-depend-on-neighbours", invariant, GLM_5, Step([3000] + [700] * 31, 1), size=Size.MEDIUM)
# sglang 30378.
GROUP.add("negative-padding-length", runs, Setup(), Step([-5, 300], [6, 1]))
# sglang 17076: the queries were padded, and the lengths were not.
GROUP.add("queries-padded", runs, Setup(), Step([300, 9, 3], 1), 4)
# DeepGEMM 353.
GROUP.add("only-padding", runs, Setup(), Step([-1] * 32, 1))
# sglang 36003. Every case's padding rows hold NaN.
GROUP.add("padding-writes-slot-0", stores, Setup(), Step([5, -1], 1), operations=("store",))
# flashinfer 941. Every case's unused bytes are 0xFF.
GROUP.add("unused-cache-is-nan", runs, Setup(), Step([12], 1))


@GROUP.case()
def idle_after_decode(subject: Subject) -> None:
    """sglang 15227: an idle rank reused the last step's metadata."""
    busy, idle = Step([5, 9, 3], 1), Step([], 1)
    scene = Scene(subject, Setup(), busy)
    plan = scene.plan(busy)
    scene.run_layer(busy, plan)
    plan.update(scene.batch(idle))
    scene.run_layer(idle, plan, rows=2)


@GROUP.case("attend")
def minus_one_is_not_slot_0(subject: Subject) -> None:
    """vllm 45324."""
    step = Step([5], 1)
    scene = Scene(subject, Setup(index=None), step)
    width = scene.setup.topk if subject.geometry else 3
    q, picks = scene.stored(step).q, subject.tensor([[0, 1] + [-1] * (width - 2)])
    out = scene.attn.attend(scene.plan(step), scene.cache, q, picks.clone())  # a kernel might clamp them in place
    scene.check_output(step, q, picks, out)


# sglang 34725: index page 254201 starts past byte 2^31. The latent pages here start past 2^32.
_FAR_INDEX = Setup(latent=None, first_page=254200)
_FAR_LATENT = Setup(index=None, first_page=2**32 // (64 * 656))
_FAR_PLAIN = Setup(index=None, latent="plain", first_page=2**32 // (64 * 1152))
GROUP.add("far-index-page-store", stores, _FAR_INDEX, operations=("store",), size=Size.MEDIUM)
GROUP.add("far-index-page-select", selects, _FAR_INDEX, operations=SELECT, size=Size.MEDIUM)
for _name, _setup in (("fp8", _FAR_LATENT), ("plain", _FAR_PLAIN)):
    GROUP.add(f"far-{_name}-page-store", stores, _setup, operations=("store",), size=Size.MEDIUM)
    GROUP.add(f"far-{_name}-page-attend", attends, _setup, operations=("attend",), size=Size.MEDIUM)


def _far_scores(subject: Subject, context: int) -> None:
    """aiter 4244 and 5114: row 512 of scores 2^20 wide starts at byte 2^31."""
    one = Step([context - 1], 1)
    scene = Scene(subject, replace(GLM_5, latent=None, capacity=1 << 20, workspace_bytes=4 << 30), one)
    inputs = scene.stored(one)
    plan = scene.plan(Step([context - 1] * 513, 1, rows=[0] * 513))
    picks = scene.attn.select(plan, scene.cache, inputs.index_q.repeat(513, 1, 1), inputs.index_weights.repeat(513, 1))
    scene.check_picks(one, inputs, picks[:1])
    checks.same_picks(picks, checks.in_order(picks[:1]).expand(513, -1))


GROUP.add("far-scores", _far_scores, 2200, operations=SELECT, size=Size.MEDIUM)
GROUP.add("far-scores-full-table", _far_scores, 1 << 20, operations=SELECT, size=Size.LARGE)


@GROUP.case(*SELECT, size=Size.MEDIUM, refits=False)
def scores_in_little_memory(subject: Subject) -> None:
    """sglang 35201: 64 queries and 1024 keys in 16 KiB."""
    step = Step([960], [64])
    scene = Scene(subject, Setup(latent=None, capacity=1024, workspace_bytes=16 << 10), step)
    inputs = scene.stored(step)
    picks, unlimited = check_select(scene, step, inputs), Setup().attention(subject.device, subject.kernels)
    expected = unlimited.select(unlimited.plan(scene.batch(step)), scene.cache, inputs.index_q, inputs.index_weights)
    checks.same_picks(picks, checks.in_order(expected))
    plan = scene.plan(step)
    scorer = scene.attn._setting.choose("score", scene.attn._problems(plan, scene.cache)["score"])
    queries = {"index_q": inputs.index_q, "weights": inputs.index_weights}
    for each in scorer.run(ScoreCall(tokens=plan._tokens, cache=scene.cache, out=picks, **queries)):
        if each.scores.nbytes > 16 << 10:
            raise Mismatch(f"a pass holds {each.scores.nbytes} bytes of scores, but workspace_bytes is {16 << 10}")


def _reads_flavour(subject: Subject, fp8: torch.dtype, value: float) -> None:
    """sglang 28455: the byte 0x38."""
    step = Step([0], 1)
    scene = Scene(subject, Setup(latent="fp8_raw", index=None, fp8=fp8), step)
    scene.pool.put_latent_bytes(scene.facts(step).slots, subject.tensor([[0x38] * 576], torch.uint8))
    out = scene.attn.attend(scene.plan(step), scene.cache, scene.inputs(step).q, subject.tensor([[0] + [-1] * 255]))
    checks.attention(out, torch.full(out.shape, value, dtype=torch.float64, device=subject.device))


def _writes_flavour(subject: Subject, fp8: torch.dtype, tiny: int, code: int, scale: float) -> None:
    """sglang 29479: 0x80 is -0 in one flavour and NaN in the other. vllm 49435: the scale of a tile with amax 768."""
    step = Step([0], 1)
    scene = Scene(subject, Setup(index=None, fp8=fp8), step)
    latent = torch.zeros(1, 576, dtype=torch.bfloat16, device=subject.device)
    latent[0, 0], latent[0, 128], latent[0, 129] = 768, torch.finfo(fp8).max, -1e-6
    scene.attn.store(scene.plan(step), scene.cache, latent, None)
    row = scene.pool.latent_bytes(scene.facts(step).slots)
    checks.equal("the scales", row[0, 512:520].view(torch.float32), [scale, 1.0])
    checks.equal("the bytes of 768 and -1e-6", row[0, [0, 129]], [code, tiny])
    checks.equal("768, read back", scene.pool.decode_latent(row)[0, :1], [768.0])


GROUP.add("reads-e4m3fn", _reads_flavour, torch.float8_e4m3fn, 1.0, operations=("attend",), refits=False)
GROUP.add("reads-fnuz", _reads_flavour, FNUZ, 0.5, operations=("attend",), refits=False)
GROUP.add("writes-e4m3fn", _writes_flavour, torch.float8_e4m3fn, 0x80, 0x7C, 2.0, operations=("store",), refits=False)
GROUP.add("writes-fnuz", _writes_flavour, FNUZ, 0x00, 0x7C, 4.0, operations=("store",), refits=False)

# vllm 40763 and sglang 32738: kernels refused shapes that engines use. Every other case has 8 heads.
GROUP.add("16-index-heads", runs, Setup(index_heads=16))
for _page_size in (1, 16, 256):
    GROUP.add(f"page-size-{_page_size}", runs, Setup(page_size=_page_size))


@GROUP.case(*SELECT, refits=False)
def relu_on_each_head(subject: Subject) -> None:
    """transformers 44364: with dots (3, -5) and (1, 1), the first key wins only if each head is clipped."""
    step = Step([0], [2])
    scene = Scene(subject, Setup(latent=None, topk=1, hadamard=False), step)
    inputs = scene.inputs(step)
    for tensor in inputs:
        tensor.zero_()
    inputs.index_k[:, :2] = subject.tensor([[3, -5], [1, 1]])
    inputs.index_q[:, 0, 0] = inputs.index_q[:, 1, 1] = inputs.index_weights[:, :2] = 1
    scene.write(step, inputs)
    checks.same_picks(check_select(scene, step, inputs), [[0], [0]])
