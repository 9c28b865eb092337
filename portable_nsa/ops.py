"""The kernel abstraction: the operations, their inputs, and the providers that serve them.

The interface validates a call before a kernel sees it. Outputs are allocated by the caller and wholly written by the
kernel, padding included. Float inputs have contiguous innermost rows that start on 16-byte boundaries wherever their
width allows it, and any other strides. No kernel is called with zero rows.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cache import Cache, Layout
from .config import Config
from .target import Target
from .tokens import Shape, Tokens

OPERATIONS = ("plan", "store", "score", "topk", "attend", "accept", "commit")


class PlanCall(NamedTuple):
    """Writes every array of `tokens` from a batch. Integer inputs are int32 or int64 with any strides."""

    tokens: Tokens
    prefix_lens: Tensor
    new_lens: Tensor | int  # an int is every request's
    rows: Tensor | int  # an int is the first of consecutive rows
    parents: Tensor | None  # [requests, nodes]
    skipped: int  # token t of the plan is token t + skipped of these requests
    num_tokens: int
    ends_early: bool  # if not, tokens past num_tokens raise Fault.NEW_LENS


class StoreCall(NamedTuple):
    """Writes the rows of the live tokens below `limit`. A slot past the cache raises `Fault.SLOT`."""

    tokens: Tokens
    cache: Cache
    limit: int
    nope: Tensor | None  # [rows, latent_dim]
    rope: Tensor | None  # [rows, rope_dim]; None with nope
    index_k: Tensor | None  # [rows, index_dim]


class TopkCall(NamedTuple):
    """Writes each row's best positions to `out`, ascending, then -1.

    Higher scores come first, then lower positions; -0.0 equals 0.0. NaN and -inf are never picked. Row `i` of `out`
    has the scores `scores[i, :lengths[i]]`, its length clamped to the row. Rows past `len(lengths)` are padding.

    With `tokens`, row `i` is token `first_token + i`. One that is not live is padding, and one that sees at most
    `out.shape[1]` positions gets them all, its scores unread. With `pass_index` too, `scores` is flat and packed by the
    schedule, and only that pass's rows are written.
    """

    scores: Tensor  # fp32, innermost stride 1, any alignment
    lengths: Tensor  # int32, contiguous
    out: Tensor  # int32 [rows, k], innermost stride 1
    tokens: Tokens | None = None
    cache_slots: int = 0
    first_token: int = 0
    pass_index: int | None = None


class ScoreCall(NamedTuple):
    """Scores the live tokens that see more than topk positions, with -inf for a position that is hidden.

    The kernel quantises the queries as the cache's keys were. It is a generator: it yields a `dense` or a `packed`
    TopkCall for each pass, and may reuse the scratch once resumed. Together they cover every row of `out`.
    """

    tokens: Tokens
    cache: Cache
    index_q: Tensor  # [rows, index_heads, index_dim]
    weights: Tensor  # [rows, index_heads], of any float dtype and strides
    out: Tensor  # int32 [rows, topk]

    @property
    def num_tokens(self) -> int:
        """The rows that can be live."""
        return min(self.out.shape[0], self.tokens.shape.max_tokens)

    @property
    def passes(self) -> int:
        """Those of the plan's schedule that can hold a row of `out`."""
        return self.tokens.shape.passes(self.out.shape[0])

    def dense(self, scores: Tensor, first: int) -> TopkCall:
        """For `scores` of shape [n, width], which belong to the tokens from `first` on."""
        rows = slice(first, first + scores.shape[0])
        return TopkCall(scores, self.tokens.visible[rows], self.out[rows], self.tokens, self.cache.num_slots, first)

    def packed(self, scratch: Tensor, pass_index: int) -> TopkCall:
        return TopkCall(scratch, self.tokens.visible, self.out, self.tokens, self.cache.num_slots, 0, pass_index)


class AttendCall(NamedTuple):
    """Attends each live token below `limit` to the picks that it sees. Other rows get 0, and an lse of -inf."""

    tokens: Tokens
    cache: Cache
    limit: int
    q_nope: Tensor  # [rows, heads, latent_dim]
    q_rope: Tensor  # [rows, heads, rope_dim]
    picks: Tensor  # int32 [at least limit, any width], innermost stride 1
    scale: float
    sink: Tensor | None  # fp32 [heads], contiguous
    out: Tensor  # [rows, heads, latent_dim], aligned like the inputs
    lse: Tensor | None  # fp32 [rows, heads], contiguous
    batch_invariant: bool


class AcceptCall(NamedTuple):
    """Walks each request's drafts and writes `tokens`, `counts` and `path`, by the rules of docs/speculation.md.

    Integer tensors are int32 or int64. All but `logits` and `draft_probs` are contiguous; those have contiguous rows of
    any alignment. A setting is one number for all requests, or a tensor [B]. Values on the device are unchecked.
    """

    drafts: Tensor  # [B, D]
    logits: Tensor  # [B, D, V]
    parents: Tensor | None  # node i of request b is entry b * D + i; None for chains
    slots: Tensor | None  # indexed like parents; a node with a negative slot, or past the end, was not stored
    temperature: Tensor | float  # fp32; greedy unless above 0
    top_k: Tensor | int  # off unless in 1..V - 1
    top_p: Tensor | float  # fp32; off unless below 1
    draft_probs: Tensor | None  # [B, D - 1, V]
    uniforms: Tensor | None  # fp32 [B, D]; None if every request is greedy
    stop_tokens: Tensor | None  # [1 or B, at least 1]
    max_new: Tensor | int
    tokens: Tensor  # [B, D]
    counts: Tensor  # [B]
    path: Tensor  # [B, D]
    plan: Tokens | None = None  # where a row without a distribution raises Fault.LOGITS


class CommitCall(NamedTuple):
    """Copies the rows of token `b * D + path[b, i]` to the slot of token `b * D + i`.

    It goes in order of i. An entry outside `i + 1 .. D - 1` is skipped, as is one whose tokens are not both live.
    """

    tokens: Tokens
    cache: Cache
    path: Tensor  # int32 or int64 [B, D], contiguous


class Relaunch(NamedTuple):
    """What `store`, `attend` or a Kernel's `select` may return, to serve calls that differ only in their addresses.

    `launch` takes the Tokens, the Cache, and then the address of each tensor in the call's order, with 0 for None. It
    may keep no tensor of the first call.
    """

    launch: Callable[..., None]


class Problem(NamedTuple):
    """What a kernel's support can depend on. It holds no tensor, so the choice is made once and remembered.

    Under `batch_invariant` no objection or preference may depend on the plan's limits.
    """

    target: Target
    config: Config | None = None
    plan: Shape | None = None
    cache: Layout | None = None
    dtype: torch.dtype | None = None  # of the float inputs
    batch_invariant: bool = False
    width: int = 0  # topk: k; attend: the picks of a token
    packed: bool = False  # topk: whether the scores are packed by the plan's schedule
    sink: bool = False
    lse: bool = False


def _no_objections(problem: Problem) -> list[str]:
    return []


def _always(problem: Problem) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One provider's way of doing one operation."""

    run: Callable[[Any], Any]
    objections: Callable[[Problem], list[str]] = _no_objections
    preferred: Callable[[Problem], bool] = _always  # if not, it serves only where no preferred kernel does
    packs: bool = False  # score: whether it yields packed scores
    rounds_queries: bool = False  # attend: whether it computes in fp8, for which docs/hardware.md gives a tolerance
    select: Callable[[ScoreCall], object] | None = None  # score, topk: runs in place of both, if both have this one


# A provider is a module with `load(target) -> Kernels`. Whatever `load` or the import raises is why it is unusable.
Kernels = Mapping[str, Kernel]
