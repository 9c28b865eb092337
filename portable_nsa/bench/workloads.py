"""The benchmark's rows: ten reference workloads, then variations that leave their round numbers."""

import dataclasses
import random
from collections.abc import Iterable

from ..config import Config
from ..errors import InputError

PAGE_SIZE = 64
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
    def pages(self) -> list[int]:
        return [-(-context // PAGE_SIZE) for context in self.contexts]


def _ragged(requests: int, shortest: int, longest: int) -> tuple[int, ...]:
    lengths = [round(shortest * (longest / shortest) ** (i / (requests - 1))) for i in range(requests)]
    random.Random(0).shuffle(lengths)
    return tuple(lengths)


_GLM, _V32 = Config.preset("glm-5", tp=8), Config.preset("deepseek-v3.2", tp=8)
_GLM_DP, _V32_DP = Config.preset("glm-5"), Config.preset("deepseek-v3.2")
_SCALING = (32, 80, 160, 320)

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
        Workload(f"prompt-{size}k-{name}", "GLM-5, TP 8", _GLM, (size * K,), size * K, latent_format)
        for name, latent_format in (("fp8", "fp8"), ("bf16", "plain"))
        for size in (1, 2, 4, 8)
    ],
    "scaling": [
        *(Workload(f"verify-{size}k", "GLM-5, TP 8", _GLM, (size * K,) * 8, 4) for size in _SCALING),
        *(Workload(f"prefill-{size}k", "GLM-5, TP 8", _GLM, (size * K,), 4096) for size in _SCALING),
    ],
}
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}


def named(names: Iterable[str]) -> list[Workload]:
    """The workloads with these names or in these groups, each once."""
    chosen: list[Workload] = []
    for name in names:
        if name not in GROUPS and name not in WORKLOADS:
            known = ", ".join([*GROUPS, *WORKLOADS])
            raise InputError(f"rows: expected one of {known}, accept, launches, cold or all, got {name!r}")
        chosen += GROUPS[name] if name in GROUPS else [WORKLOADS[name]]
    return list(dict.fromkeys(chosen))
