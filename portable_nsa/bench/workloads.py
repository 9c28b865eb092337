"""The benchmark's rows: ten reference workloads, then other shapes, formats, data and models."""

import dataclasses
import random
from collections.abc import Iterable
from typing import Any

import torch

from ..config import Config
from ..errors import InputError

PAGE_SIZE = 64  # index keys
K = 1024


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    title: str
    config: Config
    contexts: tuple[int, ...]  # of each request, its new tokens included
    new: int  # tokens of each request
    latent_format: str = "fp8"
    capacity: int | None = None  # positions in a row of the table; by default the longest context
    slot_table: bool = False  # whether the table has an entry for each position
    shared_picks: bool = False  # whether a request's tokens have nearly the same index query
    keys: str = "gaussian"  # or "neighbours", whose tokens share about half their picks, or "plateau", mostly zeros
    index_format: str = "fp8"
    dtype: torch.dtype = torch.bfloat16
    batch_invariant: bool = False
    blocks: str | None = None  # "blocks_out" or "within": the argument by which `select` gets candidate blocks
    head_dims: tuple[int, int] = (256, 256)  # of the model's keys and values, where dense attention expands them

    @property
    def tokens(self) -> int:
        return len(self.contexts) * self.new

    @property
    def prefill(self) -> bool:
        return self.new > 64

    @property
    def copies(self) -> int:
        """The calls in one graph. Short ones need several to hide the graph's own launch."""
        return 1 if self.prefill else 8

    @property
    def page_size(self) -> int:
        """In tokens."""
        return PAGE_SIZE * self.config.ratio

    @property
    def pages(self) -> list[int]:
        """What each request takes of the pool, whose own pages are of PAGE_SIZE tokens."""
        return [-(-context // self.page_size) * self.config.ratio for context in self.contexts]

    @property
    def selects(self) -> bool:
        """Whether any token has more keys than it may pick."""
        return max(self.contexts) // self.config.ratio > self.config.topk

    def changed(self, *fields: str) -> dict[str, Any]:
        """Those of these fields that are not at their defaults."""
        return {name: value for name in fields if (value := getattr(self, name)) != getattr(Workload, name)}

    def for_peers(self) -> "Workload":
        """The same step in the formats and the mode that the peers have."""
        latent_format = "fp8" if self.latent_format == "fp8_raw" else self.latent_format
        return dataclasses.replace(
            self, latent_format=latent_format, index_format="fp8", dtype=torch.bfloat16, batch_invariant=False
        )


def _ragged(requests: int, shortest: int, longest: int) -> tuple[int, ...]:
    lengths = [round(shortest * (longest / shortest) ** (i / (requests - 1))) for i in range(requests)]
    random.Random(0).shuffle(lengths)
    return tuple(lengths)


_GLM, _V32 = Config.preset("glm-5", tp=8), Config.preset("deepseek-v3.2", tp=8)
_GLM_DP, _V32_DP = Config.preset("glm-5"), Config.preset("deepseek-v3.2")
_SCALING = (32, 80, 160, 320)
_V32_DIMS = (192, 128)
_MODELS = {
    "flash": ("GLM-5.3-Flash, TP 8", Config.preset("glm-5.3-flash", tp=8)),
    "v4": ("V4, TP 8", Config.preset("deepseek-v4", tp=8)),
    "v4.1": ("V4.1, TP 8", Config.preset("deepseek-v4.1", tp=8)),
}
_STEPS = {"decode": ((32 * K,) * 32, 1), "verify": ((32 * K,) * 32, 4), "prefill": ((32 * K,), 4096)}
# By heads: requests, new tokens, context and cache. Each number of heads meets small, middling and large steps.
_SWEEP = {
    8: [(1, 1, 1_000_003, "fp8"), (3, 5, 2_300, "plain"), (13, 2, 301_000, "fp8"), (47, 8, 11_500, "plain"),
        (97, 3, 1_100, "fp8"), (256, 1, 19_000, "plain")],
    12: [(2, 7, 45_000, "fp8"), (29, 1, 5_100, "plain"), (150, 4, 27_000, "fp8")],
    16: [(1, 3, 7_700, "fp8"), (5, 1, 530_000, "plain"), (21, 6, 90_000, "fp8"), (70, 1, 3_300, "fp8"),
         (201, 2, 13_000, "plain")],
    24: [(1, 8, 150_000, "plain"), (11, 3, 23_000, "fp8"), (110, 1, 61_000, "plain")],
    32: [(1, 1, 37_000, "plain"), (2, 4, 910_000, "fp8"), (17, 1, 9_900, "fp8"), (53, 5, 1_500, "plain"),
         (230, 3, 6_100, "fp8")],
    48: [(3, 2, 4_300, "fp8"), (19, 7, 41_000, "plain"), (83, 1, 77_000, "fp8")],
    64: [(1, 2, 210_000, "fp8"), (7, 1, 1_900, "plain"), (9, 8, 17_000, "fp8"), (37, 3, 110_000, "plain"),
         (60, 1, 50_000, "fp8"), (250, 4, 2_900, "fp8")],
    96: [(4, 1, 29_000, "fp8"), (14, 5, 8_500, "plain"), (140, 2, 35_000, "fp8")],
    128: [(1, 1, 12_500, "fp8"), (1, 6, 700_000, "plain"), (10, 2, 66_000, "fp8"), (26, 1, 170_000, "plain"),
          (43, 4, 1_050, "fp8"), (180, 8, 21_000, "plain")],
}  # fmt: skip


def _prompt(size: int, suffix: str, title: str, config: Config, latent_format: str = "fp8") -> Workload:
    dims = _V32_DIMS if config.scale == _V32.scale else Workload.head_dims
    return Workload(f"prompt-{size}k-{suffix}", title, config, (size * K,), size * K, latent_format, head_dims=dims)


def _cell(heads: int, requests: int, new: int, context: int, latent_format: str) -> Workload:
    config = dataclasses.replace(_V32 if heads in (16, 32, 128) else _GLM, heads=heads)
    return Workload(f"h{heads}-{requests}x{new}", "Sweep", config, (context,) * requests, new, latent_format)


def _like(base: Workload, name: str, **changes: Any) -> Workload:
    return dataclasses.replace(base, name=name, **changes)


GROUPS = {
    "main": [
        Workload("1", "GLM-5, TP 8", _GLM, (128 * K,), 4),
        Workload("2", "GLM-5, TP 8", _GLM, (32 * K,) * 8, 4),
        Workload("3", "GLM-5, TP 8", _GLM, (32 * K,) * 32, 4),
        Workload("4", "GLM-5, TP 8", _GLM, (128 * K,) * 32, 4),
        Workload("5", "V3.2, TP 8", _V32, (32 * K,) * 32, 1),
        Workload("6", "V3.2, TP 8", _V32, (32 * K,) * 32, 4, "plain"),
        Workload("7", "GLM-5, TP 8", _GLM, (32 * K,), 4096),
        Workload("8", "GLM-5, DP", _GLM_DP, (8 * K,) * 128, 1),
        Workload("9", "V3.2, DP", _V32_DP, (32 * K,) * 128, 2),
        Workload("10", "V3.2, DP", _V32_DP, (32 * K,), 4096, "plain"),
    ],
    "extra": [
        Workload("ragged", "GLM-5, TP 8", _GLM, _ragged(32, K, 128 * K), 4),
        Workload("drafts-3", "GLM-5, TP 8", _GLM, (32 * K,) * 32, 3),
        Workload("drafts-6", "GLM-5, TP 8", _GLM, (32 * K,) * 32, 6),
        Workload("slot-table", "GLM-5, TP 8", _GLM, (32 * K,) * 32, 4, slot_table=True),
        Workload("shared-picks", "GLM-5, TP 8", _GLM, (32 * K,) * 32, 4, shared_picks=True),
        Workload("prefill-h16", "V3.2, TP 8", _V32, (32 * K,), 4096),
        Workload("prefill-h64", "GLM-5, DP", _GLM_DP, (32 * K,), 4096),
        Workload("narrow-decode", "GLM-5, TP 8", _GLM, (8 * K,) * 32, 1),
        Workload("wide-decode", "GLM-5, TP 8", _GLM, (8 * K,) * 32, 1, capacity=1 << 20),
        Workload("narrow-verify", "GLM-5, TP 8", _GLM, (8 * K,) * 32, 4),
        Workload("wide-verify", "GLM-5, TP 8", _GLM, (8 * K,) * 32, 4, capacity=1 << 20),
        Workload("narrow-prefill", "GLM-5, TP 8", _GLM, (8 * K,), 4096),
        Workload("wide-prefill", "GLM-5, TP 8", _GLM, (8 * K,), 4096, capacity=1 << 20),
    ],
    "prompts": [
        _prompt(size, *kind)
        for kind in (
            ("fp8", "GLM-5, TP 8", _GLM),
            ("bf16", "GLM-5, TP 8", _GLM, "plain"),
            ("h16", "V3.2, TP 8", _V32, "plain"),
            ("h64", "GLM-5, DP", _GLM_DP),
            ("h128", "V3.2, DP", _V32_DP),
        )
        for size in (1, 2, 4, 8, 16)
    ],
    "scaling": [
        *(Workload(f"verify-{size}k", "GLM-5, TP 8", _GLM, (size * K,) * 8, 4) for size in _SCALING),
        *(Workload(f"prefill-{size}k", "GLM-5, TP 8", _GLM, (size * K,), 4096) for size in _SCALING),
    ],
    "models": [
        *(Workload(f"{name}-{step}", *_MODELS[name], *_STEPS[step]) for name in _MODELS for step in _STEPS),
        Workload("v4.1-blocks", *_MODELS["v4.1"], *_STEPS["verify"], blocks="blocks_out"),
        Workload("v4.1-within", *_MODELS["v4.1"], *_STEPS["verify"], blocks="within"),
    ],
    "sweep": [_cell(heads, *cell) for heads, cells in _SWEEP.items() for cell in cells],
}
_ROWS = {workload.name: workload for group in GROUPS.values() for workload in group}
_ONE_USER = Workload("one-user", "GLM-5, TP 8", _GLM, (16 * K,), 1)
_LONGEST = _like(_ROWS["1"], "gaussian-1m", contexts=(K * K,))
GROUPS["neighbours"] = [
    _like(_ROWS[name], f"near-{name}", keys="neighbours") for name in ("3", "6", "7", "9", "10", "prompt-8k-fp8")
]
GROUPS["hard"] = [
    *(_ROWS[name] for name in ("prompt-2k-fp8", "prompt-2k-h128", "prompt-8k-h16", "prefill-h64")),
    Workload("tp-4", "V3.2, TP 4", Config.preset("deepseek-v3.2", tp=4), (60 * K,) * 24, 4, "plain"),
    Workload("small-dp", "GLM-5, DP", _GLM_DP, (70 * K,) * 6, 4),
    _ROWS["3"],
    _like(_ROWS["3"], "raw-rows", latent_format="fp8_raw"),
    _like(_ROWS["3"], "plain-keys", index_format="plain"),
    _like(_ROWS["3"], "fp16-inputs", dtype=torch.float16),
    _ROWS["6"],
    _like(_ROWS["6"], "fp16-rows", dtype=torch.float16),
    _ONE_USER,
    _like(_ONE_USER, "invariant", batch_invariant=True),
    _ROWS["1"],
    _like(_ROWS["1"], "plateau-128k", keys="plateau"),
    _LONGEST,
    _like(_LONGEST, "plateau-1m", keys="plateau"),
]
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}
# Rows that change one thing about another: that row, and the stage that shows the change.
BASELINES = {
    "raw-rows": ("3", "attend"),
    "plain-keys": ("3", "score"),
    "fp16-inputs": ("3", "total"),
    "fp16-rows": ("6", "total"),
    "invariant": ("one-user", "total"),
    "plateau-128k": ("1", "topk"),
    "plateau-1m": ("gaussian-1m", "topk"),
}


def named(names: Iterable[str]) -> list[Workload]:
    """The workloads with these names or in these groups, each once."""
    chosen: list[Workload] = []
    for name in names:
        if name not in GROUPS and name not in WORKLOADS:
            known = ", ".join([*GROUPS, *WORKLOADS])
            raise InputError(f"rows: expected one of {known}, accept, launches, cold or all, got {name!r}")
        chosen += GROUPS[name] if name in GROUPS else [WORKLOADS[name]]
    return list(dict.fromkeys(chosen))
