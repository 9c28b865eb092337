"""Drafts to verify, with uniforms chosen clear of every threshold, and so with exactly one right verdict."""

import dataclasses
import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks
from .subject import Subject

_LIKELY_TOKENS = 5
_MARGIN = 0.02  # of a threshold; far above fp32's rounding
_LEAST_DRAWN = 1e-3  # the probability of a token that a uniform is aimed at
_SETTINGS = {"temperature": torch.float32, "top_k": torch.int32, "top_p": torch.float32, "min_p": torch.float32}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Each sequence gives the requests their values in turn."""

    requests: int = 6
    nodes: int = 4
    vocabulary: int = 1003
    trees: Sequence[Sequence[int]] | None = None
    lengths: Sequence[int] | None = None  # of chains that are shorter than `nodes`
    temperature: Sequence[float] = (0.0,)
    top_k: Sequence[int] = (0,)
    top_p: Sequence[float] = (1.0,)
    min_p: Sequence[float] = (0.0,)
    draft_probs: bool = False
    dtype: torch.dtype = torch.float32
    token_dtype: torch.dtype = torch.int64


class Verdict(NamedTuple):
    tokens: list[int]
    path: list[int]


class Drafts:
    """`arguments` for `accept`, and the `verdicts` that they must give."""

    def __init__(self, subject: Subject, sampling: Sampling) -> None:
        self._random = random.Random(int(subject.integers(0, 2**31, 1)))
        requests, nodes, vocabulary = shape = sampling.requests, sampling.nodes, sampling.vocabulary
        likely = subject.integers(0, vocabulary, requests, nodes, _LIKELY_TOKENS)
        likely[0, :, 0], likely[-1, :, 0] = 0, vocabulary - 1
        # A few likely tokens, over a tail that still holds a fair share of the mass.
        bonus = subject.normal(*likely.shape).cpu() + math.log(vocabulary)
        logits = subject.normal(*shape).cpu().scatter_(2, likely.cpu(), bonus).to(sampling.dtype)
        probs = (logits[:, :-1] + subject.normal(requests, nodes - 1, vocabulary).cpu()).softmax(2)
        rows = []
        for request in range(requests):
            parents = _turn(sampling.trees or [range(-1, nodes - 1)], request)
            settings = [_turn(getattr(sampling, name), request) for name in _SETTINGS]
            drafts = [7 % vocabulary, *(self._propose(logits[request, parent]) for parent in parents[1:])]
            own_probs = probs[request].double() if sampling.draft_probs else None
            length = _turn(sampling.lengths or [nodes], request)
            verdict, uniforms = self._walk(drafts[:length], parents, logits[request], own_probs, settings)
            rows.append((drafts, list(parents), verdict, uniforms + [0.0] * (nodes - length)))
        all_drafts, trees, self.verdicts, all_uniforms = zip(*rows, strict=True)
        self.arguments: dict[str, Any] = {
            "draft_tokens": subject.tensor(all_drafts, sampling.token_dtype),
            "target_logits": logits.to(subject.device),
            "uniforms": subject.tensor(all_uniforms, torch.float32),
            "parents": subject.tensor(trees) if sampling.trees else None,
            "draft_probs": probs.to(subject.device) if sampling.draft_probs else None,
        }
        for name, dtype in _SETTINGS.items():
            values = getattr(sampling, name)
            each = [_turn(values, request) for request in range(requests)]
            self.arguments[name] = values[0] if len(values) == 1 else subject.tensor(each, dtype)

    def _propose(self, logits: Tensor) -> int:
        ranked = logits.float().topk(min(len(logits), _LIKELY_TOKENS + 1)).indices.tolist()
        return int(ranked[0] if self._random.random() < 0.65 else self._random.choice(ranked))

    def _walk(
        self, drafts: list[int], parents: Sequence[int], logits: Tensor, probs: Tensor | None, settings: list[Any]
    ) -> tuple[Verdict, list[float]]:
        if not drafts:
            return Verdict([], []), []
        verdict, uniforms = Verdict([], [0]), [0.5] * len(drafts)
        p = target_distribution(logits[0], *settings)
        for node, token in enumerate(drafts):
            if parents[node] != verdict.path[-1]:
                continue
            q = (torch.arange(len(p)) == token).double() if probs is None else probs[node - 1]
            ratio = float(p[token] / q[token])
            if ratio > 0 and (ratio > 0.9 or self._random.random() < 0.6):
                uniforms[node] = min(ratio, 1) * (1 - _MARGIN)
                verdict.tokens.append(token)
                verdict.path.append(node)
                p = target_distribution(logits[node], *settings)
            else:
                uniforms[node] = ratio * (1 + _MARGIN)
                p = (p - q).clamp(min=0)
                p = p / p.sum()
        last = self._random.choice((p >= min(_LEAST_DRAWN, float(p.max()))).nonzero().flatten().tolist())
        uniforms[0] = float(p[:last].sum() + p[last] / 2)
        verdict.tokens.append(last)
        return verdict, uniforms


def target_distribution(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float = 0.0) -> Tensor:
    """fp64. A token that ties with the last one kept is kept."""
    values = logits.double()
    if temperature == 0 or top_k == 1:
        return (torch.arange(len(values)) == values.argmax()).double()
    p = (values / temperature).softmax(0)
    if 0 < top_k < len(p):
        p = p * (values >= values.topk(top_k).values[-1])
    if top_p < 1:
        ranked = p.sort(descending=True).values
        p = p * (p >= ranked[(ranked.cumsum(0) < top_p * ranked.sum()).sum()])
    p = p * (p >= min_p * p.max())
    return p / p.sum()


def coin(seed: int, node: int, position: int) -> float:
    """The uniform that a seed gives a node, as the manual defines it."""

    def mix(bits: int) -> int:
        bits %= 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    return (mix(mix(seed) + 0x9E3779B97F4A7C15 * ((position << 32) + node + 1)) >> 40) / 2**24


def check_verdicts(result: Any, verdicts: Sequence[Verdict]) -> None:
    nodes = result.tokens.shape[1]
    checks.equal("path", result.path, [path + [-1] * (nodes - len(path)) for _, path in verdicts])
    checks.equal("tokens", result.tokens, [tokens + [-1] * (nodes - len(tokens)) for tokens, _ in verdicts])
    checks.equal("counts", result.counts, [len(tokens) for tokens, _ in verdicts])


def _turn(values: Sequence[Any], request: int) -> Any:
    return values[request % len(values)]
