"""How a case describes its model, its cache and its steps."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..attention import SparseAttention
from ..config import Config
from ..runtime.dispatch import Choice


@dataclasses.dataclass(frozen=True)
class Setup:
    """The defaults are one of GLM-5's eight ranks, with a top-k small enough for short contexts to test selection."""

    heads: int = 8
    index_heads: int = 32
    topk: int = 256
    latent_dim: int = 512
    rope_dim: int = 64
    index_dim: int = 128
    scale: float = 0.0625
    dtype: torch.dtype = torch.bfloat16
    latent: str | None = "fp8"  # the formats; None leaves that tensor out
    index: str | None = "fp8"
    hadamard: bool = True
    fp8: torch.dtype | None = None
    page_size: int = 64
    page_gap: int = 0  # bytes between one page and the next
    first_page: int = 0  # the cache's pages before this one are never touched
    free_scales: bool = False  # whether the cached scales are amax / fp8_max, as some engines write them
    slot_table: bool = False
    table_dtype: torch.dtype = torch.int32
    capacity: int | None = None  # the positions in a row of the table; by default, what the steps need and some more
    values: str = "normal"  # of attention's inputs: "normal", "peaked", "wide", "huge" or "tiny"
    batch_invariant: bool = False
    workspace_bytes: int = 256 << 20

    @property
    def config(self) -> Config:
        return Config(
            self.heads, self.index_heads, self.scale, self.topk, self.latent_dim, self.rope_dim, self.index_dim
        )

    def attention(self, device: torch.device, kernels: Choice) -> SparseAttention:
        options: dict[str, Any] = {"batch_invariant": self.batch_invariant, "workspace_bytes": self.workspace_bytes}
        return SparseAttention(self.config, device=device, kernels=kernels, **options)


class Request(NamedTuple):
    row: int
    prefix: int
    new: int
    parents: Sequence[int] | None


@dataclasses.dataclass(frozen=True)
class Step:
    """An int `new` is a decode or verify batch. `parents` holds one tree for all requests, or one for each."""

    prefixes: Sequence[int]
    new: int | Sequence[int]
    parents: Sequence[Sequence[int]] | None = None
    rows: Sequence[int] | None = None
    spare_tokens: int = 0  # by how much an extend batch's num_tokens exceeds the sum of `new`

    @property
    def num_tokens(self) -> int:
        return sum(max(request.new, 0) for request in self.requests()) + self.spare_tokens

    def requests(self) -> Iterator[Request]:
        for number, prefix in enumerate(self.prefixes):
            yield Request(
                number if self.rows is None else self.rows[number],
                prefix,
                self.new if isinstance(self.new, int) else self.new[number],
                None if self.parents is None else self.parents[number % len(self.parents)],
            )


FNUZ = torch.float8_e4m3fnuz
# The dtypes and the ways of paging that storing, selection and attention must all serve.
LAYOUTS = {
    "fp16": Setup(dtype=torch.float16),
    "fp16-plain": Setup(dtype=torch.float16, latent="plain", index="plain"),
    "fnuz": Setup(fp8=FNUZ),
    "slot-table": Setup(slot_table=True),
    "page-size-7": Setup(page_size=7),
    "page-stride": Setup(page_gap=272),
    "page-stride-unaligned": Setup(page_gap=4),
}

BRANCHES = (-1, 0, 0, 1, 2, 2)
STAR = (-1, 0, 0, 0, 0, 0)
CHAIN = (-1, 0, 1, 2, 3, 4)
# Nodes 62 and 63 need the top bits of a 64-bit mask.
WIDEST_TREE = (-1, *(node // 2 for node in range(61)), 61, 62)

# Every kind of batch, with contexts on both sides of the default top-k and of page boundaries.
STEPS = {
    "decode": Step([700, 0, 255, 256, 383], 1),
    "verify": Step([637, 254, 9], 4),
    "extend": Step([500, 0, 250], [3, 2, 11]),
    "mixed": Step([600, -1, 320, 40, 511], [1, 2, 0, 1, 5], rows=[4, 0, 3, 6, 1], spare_tokens=2),
    "tree": Step([573, 253], 6, parents=[BRANCHES, STAR]),
}
# Two requests' drafts: the cheapest step that scores, for cases that vary something else.
BRIEF = Step([573, 61], 2)
