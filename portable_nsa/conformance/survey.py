"""Asks a provider what it accepts, and `auto` what it chooses, without running a kernel of theirs."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..batch import Batch
from ..cache import Cache
from ..config import Config
from ..contract.formats import INDEX_FORMATS, LATENT_FORMATS
from ..devices import target
from ..errors import InputError
from ..ops import OPERATIONS
from ..runtime import dispatch, providers
from .geometry import Geometry
from .report import Survey
from .spec import Setup

_STAGES = ("store", "score", "topk", "attend")
_PAGE_SIZES = (64, 1, 16, 32, 128, 256)
# By their heads, since cases with fewer cost less.
_RANKS = sorted(
    [(model, tp, Config.preset(model, tp)) for model in ("glm-5", "deepseek-v3.2") for tp in (8, 4, 2, 1)],
    key=lambda rank: rank[2].heads,
)
_STEPS = {"decode": (32, 1), "verify": (8, 4), "prefill": (1, 2048)}  # requests, and the new tokens of each
_WATCHED = (("glm-5", 8), ("deepseek-v3.2", 8), ("deepseek-v3.2", 1))
_CONTEXT = 1 << 15


class _Offer(NamedTuple):
    providers: list[str]  # those that could serve a stage, in the order of dispatch
    measured: bool  # whether the card's table gave that order


@functools.cache
def survey(kernels: str, device: torch.device) -> Survey:
    operations = list(dispatch.operations(kernels, target.of(device)))
    offers: dict[str, _Offer] = {}
    for (model, tp), step in itertools.product(_WATCHED if kernels in providers.MIXES else (), _STEPS):
        served = _served(kernels, device, Geometry(model, tp, Config.preset(model, tp)).refit(Setup()), step)
        offers |= {f"{model}-tp-{tp}-{step}/{stage}": offer for stage, offer in served.items()}
    choices = {stage: offer.providers for stage, offer in offers.items()}
    return Survey(operations, choices=choices, measured=[stage for stage, offer in offers.items() if offer.measured])


@functools.cache
def accepted_geometry(kernels: str, device: torch.device) -> Geometry | None:
    """The first common one that most of the provider's stages accept, if that is more than accept the cases' own."""
    stages = [stage for stage in _STAGES if stage in dispatch.operations(kernels, target.of(device))]

    def accepting(setup: Setup) -> int:
        found: set[str] = set()
        for step in _STEPS:
            if len(found) < len(stages):
                found |= {stage for stage, offer in _served(kernels, device, setup, step).items() if offer.providers}
        return len(found)

    best, most = None, accepting(Setup())
    for geometry in _common(stages):
        if most == len(stages):
            break
        if (count := accepting(geometry.refit(Setup()))) > most:
            best, most = geometry, count
    return best


def _common(stages: list[str]) -> Iterator[Geometry]:
    """A format is varied only for a provider that reads or writes it."""
    latents = dict.fromkeys(["fp8", *(LATENT_FORMATS if {"store", "attend"} & {*stages} else ())])
    indexes = dict.fromkeys(["fp8", *(INDEX_FORMATS if {"store", "score"} & {*stages} else ())])
    for page_size, latent, index, (model, tp, config) in itertools.product(_PAGE_SIZES, latents, indexes, _RANKS):
        try:
            yield Geometry(model, tp, config, latent, index, page_size)
        except InputError:  # no cache has this layout
            continue


def _served(kernels: str, device: torch.device, setup: Setup, step: str) -> dict[str, _Offer]:
    """For each stage that the provider has, what `explain` says of such a step."""
    stages = [stage for stage in _STAGES if stage in dispatch.operations(kernels, target.of(device))]
    attn = setup.attention(device, dict.fromkeys(OPERATIONS, "reference") | dict.fromkeys(stages, kernels))
    (requests, new), size = _STEPS[step], setup.page_size
    table = torch.zeros(requests, _CONTEXT // size, dtype=torch.int32, device=device)
    plan = attn.plan(Batch.extend(table, [], [], page_size=size), max_requests=requests, max_tokens=requests * new)
    assert setup.latent and setup.index
    cache = Cache.allocate(
        setup.config, 2, page_size=size, latent_format=setup.latent, index_format=setup.index, device=device
    )
    offers = {}
    for stage, chosen, details in re.findall(r"^(\w+): (.*)((?:\n  .*)*)", attn.explain(plan, cache), re.MULTILINE):
        outranked = re.findall(r"^  not (\S+): \S+ comes first$", details, re.MULTILINE)
        offers[stage] = _Offer([] if chosen == "none" else [chosen, *outranked], "\n  tuned by " in details)
    return {stage: offers[stage] for stage in stages}
