"""`accept` emits tokens with exactly the target's distribution."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...batch import Batch
from ...reference.compare import Mismatch
from ...speculation import accept
from .. import checks
from ..case import Group, Size
from ..drafts import Drafts, Sampling, Verdict, check_verdicts, coin
from ..scene import Scene
from ..spec import BRANCHES, CHAIN, STAR, WIDEST_TREE, Setup, Step
from ..subject import Subject

GROUP = Group("accept", ("accept",))
_GREEDY, _SAMPLED = Sampling(), Sampling(temperature=[0.8])
_MIXED = Sampling(temperature=[1.0, 0.0, 0.6], top_k=[0, 3, 40, 1, -1], top_p=[0.7, 1.0, 0.9, 0.3])
_TREES = [BRANCHES, STAR, CHAIN]


def _accepts(subject: Subject, sampling: Sampling) -> None:
    drafts = Drafts(subject, sampling)
    before = drafts.arguments["target_logits"].clone()
    check_verdicts(accept(**drafts.arguments, kernels=subject.kernels), drafts.verdicts)
    checks.same_bits("target_logits, which are only to be read", drafts.arguments["target_logits"], before)


for _name, _sampling in {
    "greedy": _GREEDY,
    "greedy-bf16-int32": Sampling(dtype=torch.bfloat16, token_dtype=torch.int32),
    "greedy-trees": Sampling(nodes=6, trees=_TREES),
    "sampled": _SAMPLED,
    "sampled-fp16": replace(_SAMPLED, dtype=torch.float16),
    "sampled-trees": replace(_SAMPLED, nodes=6, trees=_TREES),
    "draft-probs": replace(_SAMPLED, draft_probs=True),
    "top-k": replace(_SAMPLED, requests=4, top_k=[3]),
    "top-p": replace(_SAMPLED, requests=4, top_p=[0.7]),
    "min-p": replace(_SAMPLED, requests=4, min_p=[0.2]),
    "min-p-applies-last": replace(_MIXED, min_p=[0.3, 0.5, 0.0, 1.0, 0.1, 0.002]),
    "settings-by-request": _MIXED,
    "root-only": replace(_SAMPLED, nodes=1),
    "tiny-vocabulary": replace(_SAMPLED, vocabulary=3),
}.items():
    GROUP.add(_name, _accepts, _sampling)
GROUP.add("tree-of-64", _accepts, replace(_SAMPLED, requests=2, nodes=64, trees=[WIDEST_TREE]), size=Size.MEDIUM)
GROUP.add("real-vocabulary", _accepts, replace(_MIXED, requests=2, vocabulary=154880), size=Size.MEDIUM)
for _name, _sampling in {
    "greedy": _GREEDY,
    "draft-probs": replace(_SAMPLED, draft_probs=True),
    "settings-by-request": _MIXED,
    "min-p": replace(_MIXED, min_p=[0.05, 0.0, 0.3, 1.0, 0.01, 0.1, 0.2]),
    "trees-bf16": replace(_MIXED, nodes=6, trees=_TREES, dtype=torch.bfloat16),
}.items():
    GROUP.add(f"serving-{_name}", _accepts, replace(_sampling, requests=24, vocabulary=129280), size=Size.LARGE)


def _logits(subject: Subject, probabilities: Any) -> Tensor:
    return subject.tensor(probabilities, torch.float32).log()


def _literal(subject: Subject, target: list[float], draft: int, uniforms: list[float], emitted: list[int]) -> None:
    logits = _logits(subject, [[target, target]])
    result = accept([[0, draft]], logits, temperature=1.0, uniforms=[uniforms], kernels=subject.kernels)
    check_verdicts(result, [Verdict(emitted, list(range(len(emitted))))])


GROUP.add("temperature-is-used", _literal, [0.6, 0.4], 0, [0.1, 0.7], [1])  # sglang 37134
GROUP.add("probability-0-is-rejected", _literal, [0, 1], 0, [0.0, 0.0], [1])  # sglang 35771
GROUP.add("probability-0-is-not-drawn-first", _literal, [0, 0, 1, 0], 2, [0.0, 0.0], [2, 2])
GROUP.add("probability-0-is-not-drawn-last", _literal, [0.3, 0.3, 0.4, 0], 3, [1 - 2**-24, 0.0], [2])


@GROUP.case()
def greedy_ties(subject: Subject) -> None:
    logits = torch.zeros(2, 2, 20000, device=subject.device)
    logits[:, 0, [19999, 9000, 130]] = 4.0
    result = accept([[0, 130], [0, 9000]], logits, kernels=subject.kernels)
    check_verdicts(result, [Verdict([130, 0], [0, 1]), Verdict([130], [0])])


@GROUP.case(size=Size.LARGE)
def distribution(subject: Subject) -> None:
    """With its own random numbers, the first token's frequencies are the target's, within five standard errors."""
    draws, target, draft = 20000, [0.6, 0.3, 0.1, 0.0], [0.1, 0.2, 0.3, 0.4]
    logits = _logits(subject, [[target, target]]).repeat(draws, 1, 1)
    probs = subject.tensor([[draft]], torch.float32).repeat(draws, 1, 1)
    drawn = torch.multinomial(probs[:, 0], 1, generator=subject.generator).expand(draws, 2)
    for drafts, draft_probs in ((torch.zeros_like(drawn), None), (drawn, probs)):
        options: dict[str, Any] = {"draft_probs": draft_probs, "generator": subject.generator}
        emitted = accept(drafts, logits, temperature=1.0, kernels=subject.kernels, **options).tokens[:, 0]
        for token, share in enumerate(target):
            got = int((emitted == token).sum()) / draws
            if abs(got - share) > 5 * math.sqrt(share * (1 - share) / draws):
                raise Mismatch(f"token {token}: got it in {got:.2%} of {draws} draws, expected {share:.2%}")


def _certain(subject: Subject, requests: int) -> tuple[Tensor, Tensor]:
    """Drafts 0, 1, 2, 3 and logits that accept them all, then emit 4."""
    logits = torch.eye(8, device=subject.device)[1:5].repeat(requests, 1, 1)
    return subject.tensor([[0, 1, 2, 3]] * requests, torch.int64), logits


def _first(*counts: int) -> list[Verdict]:
    return [Verdict([1, 2, 3, 4][:count], [0, 1, 2, 3][:count]) for count in counts]


@GROUP.case()
def stops_and_budgets(subject: Subject) -> None:
    drafts, logits = _certain(subject, 5)
    stops, budgets = [[3, 2], [4, 7], [0, 7], [7, 1], [3, 3]], [9, 4, 3, 4, 0]
    result = accept(drafts, logits, stop_tokens=stops, max_new=budgets, kernels=subject.kernels)
    check_verdicts(result, _first(2, 4, 3, 1, 0))
    check_verdicts(accept(drafts, logits, stop_tokens=[3], max_new=4, kernels=subject.kernels), _first(*[3] * 5))


@GROUP.case()
def drafts_outside_vocabulary(subject: Subject) -> None:
    drafts, logits = _certain(subject, 3)
    drafts[0, 1], drafts[1, 2], drafts[2, 3] = -1, 8, 2**32 + 3
    check_verdicts(accept(drafts, logits, kernels=subject.kernels), _first(1, 2, 3))


@GROUP.case()
def with_plan(subject: Subject) -> None:
    """Padding requests emit nothing, and a node that did not fit the table is not accepted."""
    step = Step([5, -1, 62, 64], 4)
    scene = Scene(subject, Setup(latent=None, capacity=64), step)
    drafts, logits = _certain(subject, 5)
    logits[[1, 4]] = torch.nan
    plan = scene.attn.plan(scene.batch(step, on_device=True))
    check_verdicts(accept(drafts, logits, plan=plan, kernels=subject.kernels), _first(4, 0, 2, 0, 0))


@GROUP.case()
def strided_logits(subject: Subject) -> None:
    """A vocabulary cut from a padded one, whose other columns would win."""
    drafts = Drafts(subject, _SAMPLED)
    padded = torch.nn.functional.pad(drafts.arguments["target_logits"], (1, 6), value=99.0)
    drafts.arguments["target_logits"] = padded.transpose(0, 1).contiguous().transpose(0, 1)[..., 1:-6]
    check_verdicts(accept(**drafts.arguments, kernels=subject.kernels), drafts.verdicts)


def _follows_plan(subject: Subject) -> None:
    """The plan supplies the trees, and one capture serves new drafts and new trees."""
    sampling = replace(_MIXED, requests=3, nodes=6, trees=_TREES)
    step = Step([5, 9, 300], 6, parents=_TREES)
    scene = Scene(subject, Setup(latent=None), step)
    plan, static = scene.plan(step), Drafts(subject, sampling).arguments
    del static["parents"]
    replay = subject.replayable(lambda: accept(**static, plan=plan, kernels=subject.kernels))
    drafts = Drafts(subject, replace(sampling, trees=_TREES[::-1]))
    for name in ("draft_tokens", "target_logits", "uniforms"):
        static[name].copy_(drafts.arguments[name])
    plan.update(scene.batch(replace(step, parents=_TREES[::-1])))
    check_verdicts(replay(), drafts.verdicts)


GROUP.add("trees-from-plan", _follows_plan)
GROUP.add("graph", _follows_plan, graph=True)


def _seeded(subject: Subject) -> None:
    """Among equal logits a token spells out its coin. One capture serves new seeds, and new positions."""
    vocabulary, seeds = 4096, [0, -1, 2**63 - 1, 2**32 + 7]
    step = Step([5, 9, 300, 9], 3)
    scene = Scene(subject, Setup(latent=None), step)
    plan, given = scene.plan(replace(step, prefixes=[1] * 4)), subject.tensor([3] * 4, torch.int64)
    logits, drafts = torch.zeros(4, 3, vocabulary, device=subject.device), subject.tensor([[0, 1, 1]] * 4)
    probs = torch.full_like(logits[:, 1:], 1 / vocabulary)
    probs[:, :, 1] *= 1.5  # so a draft stands if its coin is under 2/3, and its rejection leaves token 2 alone
    probs[:, :, 2] /= 2
    options: dict[str, Any] = {"plan": plan, "temperature": 1.0, "draft_probs": probs, "seeds": given}
    replay = subject.replayable(lambda: accept(drafts, logits, kernels=subject.kernels, **options))
    given.copy_(subject.tensor(seeds, torch.int64))
    plan.update(scene.batch(step))
    verdicts = []
    for seed, prefix in zip(seeds, step.prefixes, strict=True):
        passed = [*(coin(seed, node, prefix + node) < 2 / 3 for node in (1, 2)), False].index(False)
        last = int(coin(seed, 0, prefix) * vocabulary) if passed == 2 else 2
        verdicts.append(Verdict([1] * passed + [last], list(range(passed + 1))))
    check_verdicts(replay(), verdicts)


GROUP.add("seeds", _seeded)
GROUP.add("seeds-graph", _seeded, graph=True)


def _packed(subject: Subject, sampling: Sampling) -> None:
    """Chains of different lengths, an empty one and a padding request. One capture serves other lengths."""
    lengths = [2, 4, 0, 3, 1, 4]
    step = Step([5, 62, 9, -1, 300, 0], lengths, spare_tokens=2)
    scene = Scene(subject, Setup(latent=None), step)
    drafts = Drafts(subject, replace(sampling, lengths=lengths))
    rows = [logits[:length] for logits, length in zip(drafts.arguments["target_logits"], lengths, strict=True)]
    packed = torch.nn.functional.pad(torch.cat(rows), (0, 0, 0, 2), value=torch.nan)
    new_lens = subject.tensor(lengths[::-1])
    prefixes = subject.tensor([0] * len(lengths))
    batch = Batch.extend(scene.table, prefixes, new_lens, page_size=scene.page_size, num_tokens=step.num_tokens)
    plan, given = scene.attn.plan(batch), drafts.arguments
    given["target_logits"] = packed
    replay = subject.replayable(lambda: accept(**given, plan=plan, kernels=subject.kernels))
    new_lens.copy_(subject.tensor(lengths))
    plan.update(scene.batch(step))
    check_verdicts(replay(), [*drafts.verdicts[:3], Verdict([], []), *drafts.verdicts[4:]])
    plan.check()


GROUP.add("packed-greedy", _packed, _GREEDY)
GROUP.add("packed-draft-probs", _packed, replace(_SAMPLED, draft_probs=True))
GROUP.add("packed-settings-by-request", _packed, replace(_MIXED, min_p=[0.0, 0.1]))
GROUP.add("packed-graph", _packed, replace(_MIXED, min_p=[0.0, 0.1]), graph=True)
GROUP.add("packed-real-vocabulary", _packed, replace(_MIXED, min_p=[0.0, 0.1], vocabulary=154880), size=Size.LARGE)
