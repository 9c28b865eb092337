"""The kernel abstraction: the operations, their inputs, and the providers that serve them.

The interface validates a call before a kernel sees it. Outputs are allocated by the caller and wholly written by the
kernel, padding included. Float inputs have contiguous innermost rows that start on 16-byte boundaries wherever their
width allows it, and any other strides. No kernel is called with zero rows.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .cache import Cache, Placement
from .config import Config
from .contract.derived import Keys
from .contract.faults import Fault as Fault  # providers report faults with these two
from .contract.faults import word as word
from .contract.formats import Layout
from .contract.schedule import PlanLimits
from .contract.tokens import Tokens
from .devices.target import Target

OPERATIONS = ("plan", "store", "score", "topk", "attend", "accept", "commit")
_USE_LATENT, _USE_INDEX = ("store", "attend", "commit"), ("store", "score", "commit")
_Run = TypeVar("_Run", bound=Callable[..., Any])


@dataclasses.dataclass(kw_only=True, slots=True)
class PlanCall:
    """Writes every array of `tokens` from a batch. Integer inputs are int32 or int64 with any strides."""

    tokens: Tokens
    prefix_lens: Tensor
    new_lens: Tensor | int  # an int is every request's
    rows: Tensor | int  # an int is the first of consecutive rows
    parents: Tensor | None  # [requests, nodes]
    skipped: int  # token t of the plan is token t + skipped of these requests
    num_tokens: int
    ends_early: bool  # if not, tokens past num_tokens raise Fault.NEW_LENS


@dataclasses.dataclass(kw_only=True, slots=True)
class StoreCall:
    """Writes the rows of the live tokens below `limit`. A slot past the cache raises `Fault.SLOT`."""

    tokens: Tokens
    cache: Cache
    limit: int
    nope: Tensor | None  # [rows, latent_dim]
    rope: Tensor | None  # [rows, rope_dim]; None with nope
    index_k: Tensor | None  # [rows, index_dim]


@dataclasses.dataclass(kw_only=True, slots=True)
class TopkCall:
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


@dataclasses.dataclass(kw_only=True, slots=True)
class ScoreCall:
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
        return min(self.out.shape[0], self.tokens.limits.max_tokens)

    @property
    def passes(self) -> int:
        """Those of the plan's schedule that can hold a row of `out`."""
        return self.tokens.limits.passes(self.out.shape[0])

    def dense(self, scores: Tensor, first: int) -> TopkCall:
        """For `scores` of shape [n, width], which belong to the tokens from `first` on."""
        rows = slice(first, first + scores.shape[0])
        return self._picking(scores=scores, lengths=self.tokens.visible[rows], out=self.out[rows], first_token=first)

    def packed(self, scratch: Tensor, pass_index: int) -> TopkCall:
        return self._picking(scores=scratch, lengths=self.tokens.visible, out=self.out, pass_index=pass_index)

    def _picking(self, **fields: Any) -> TopkCall:
        return TopkCall(tokens=self.tokens, cache_slots=self.cache.num_slots, **fields)


class Window(NamedTuple):
    """Each token's last `size` positions in a second cache, whose layout differs at most in its even page size."""

    size: int
    tokens: Tokens  # with a table of the same dtype
    cache: Cache
    step: Tokens  # a token whose slot here is past `step_slots` raises `Fault.SLOT`, as in JoinCall
    step_slots: int


@dataclasses.dataclass(kw_only=True, slots=True)
class AttendCall:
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
    window: Window | None = None  # joins the same softmax. A kernel that does not say it `reads` this gets two calls
    # For a kernel that `reads` it: whether it may set `out` to a new tensor of that form, in place of filling it.
    may_replace_out: bool = False


@dataclasses.dataclass(kw_only=True, slots=True)
class AcceptCall:
    """Walks each request's drafts and writes `tokens`, `counts` and `path`, by the rules of docs/speculation.md.

    Integer tensors are int32 or int64. All but `logits` and `draft_probs` are contiguous; those have contiguous rows of
    any alignment. A setting is one number for all requests, or a tensor [B]. Values on the device are unchecked.

    `min_p`, `seeds` and `new_lens` keep their defaults unless the kernel says that it `reads` them. With `new_lens`,
    `logits` is [T, V], and it and `slots` are packed as the plan's tokens are: a request's nodes are its first tokens.
    """

    drafts: Tensor  # [B, D]
    logits: Tensor  # [B, D, V]
    parents: Tensor | None  # node i of request b is entry b * D + i; None for chains
    slots: Tensor | None  # indexed like parents; a node with a negative slot, or past the end, was not stored
    temperature: Tensor | float  # fp32; greedy unless above 0
    top_k: Tensor | int  # off unless in 1..V - 1
    top_p: Tensor | float  # fp32; off unless below 1
    draft_probs: Tensor | None  # [B, D - 1, V]
    uniforms: Tensor | None  # fp32 [B, D]; None if every request is greedy, and with seeds
    stop_tokens: Tensor | None  # [1 or B, at least 1]
    max_new: Tensor | int
    tokens: Tensor  # [B, D]
    counts: Tensor  # [B]
    path: Tensor  # [B, D]
    plan: Tokens | None = None  # where a row without a distribution raises Fault.LOGITS
    min_p: Tensor | float = 0.0  # fp32; off unless above 0
    seeds: Tensor | None = None  # [B]; the uniforms follow from these and from the plan's positions
    new_lens: Tensor | None = None  # [at most B]; the requests past it are padding


@dataclasses.dataclass(kw_only=True, slots=True)
class CommitCall:
    """Copies the rows of token `b * D + path[b, i]` to the slot of token `b * D + i`.

    It goes in order of i. An entry outside `i + 1 .. D - 1` is skipped, as is one whose tokens are not both live.
    """

    tokens: Tokens
    cache: Cache
    path: Tensor  # int32 or int64 [B, D], contiguous


@dataclasses.dataclass(kw_only=True, slots=True)
class PoolCall:
    """Gives each token below `limit` that finishes a group that group's pooled value, and every other row 0.

    Earlier tokens of the span come from `state`, which then takes the step's own. One that it lacks makes the value
    NaN, and raises `Fault.STATE`. Here a token is live if its slot is not negative.
    """

    tokens: Tokens
    limit: int
    ratio: int
    overlap: bool
    state: Tensor  # as contract/derived.py lays it out, with a row for each of the table's
    values: Tensor  # [rows, dim], or with overlap [rows, 2 * dim]
    gates: Tensor  # the same, of any float dtype
    bias: Tensor | None  # [ratio, the same width], contiguous
    out: Tensor  # [rows, dim], contiguous


@dataclasses.dataclass(kw_only=True, slots=True)
class ExpandCall:
    """Writes each token's first `initial` rows, the `pool` rows of each scored key, and the rows after those, then -1.

    The last are those from `max(visible - local, 0) // pool * pool` on. If no more than `initial + topk * pool` rows
    come before them, the token gets every row that it sees.
    """

    tokens: Tokens
    cache_slots: int
    scored: Tensor | None  # int32 [rows, topk]: keys, then -1. None is a topk of 0
    pool: int
    initial: int
    local: int
    out: Tensor  # int32 [rows, initial + topk * pool + local + pool - 1], innermost stride 1


@dataclasses.dataclass(kw_only=True, slots=True)
class MaskCall:
    """Sets to -inf the scores of the keys below `first`, and of those outside the token's candidate blocks."""

    picking: TopkCall
    first: int
    within: Tensor | None  # int32 [tokens, any width]: blocks, ascending, then -1. Innermost stride 1
    block_size: int


@dataclasses.dataclass(kw_only=True, slots=True)
class RankCall:
    """Puts each block's best score, kept below +inf, at the start of its row. The newest block gets +inf."""

    picking: TopkCall
    block_size: int


@dataclasses.dataclass(kw_only=True, slots=True)
class JoinCall:
    """Makes `out` the attention over its own rows and `other`'s. A token's slot past the cache raises `Fault.SLOT`."""

    tokens: Tokens
    cache_slots: int
    out: Tensor  # as in AttendCall, and computed without a sink
    out_lse: Tensor
    other: Tensor  # the same, contiguous
    other_lse: Tensor
    sink: Tensor | None
    lse: Tensor | None


class Extensions(NamedTuple):
    """The small kernels that a planner brings for models which extend DeepSeek-V3.2's rules.

    They go around the kernels of `store`, `score`, `topk` and `attend`, which see only the usual calls.
    """

    plan: Callable[[PlanCall, Keys], None]  # plans the same batch again, counted in keys
    pool: Callable[[PoolCall], None]
    expand: Callable[[ExpandCall], None]
    mask: Callable[[MaskCall], None]
    rank: Callable[[RankCall], None]
    join: Callable[[JoinCall], None]


class Relaunch(NamedTuple):
    """What `store`, `attend` or a Kernel's `select` may return, to serve calls that differ only in their addresses.

    `launch` takes the Tokens, the Cache, and then the address of each tensor in the call's order, with 0 for None. It
    may keep no tensor of the first call.
    """

    launch: Callable[..., None]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Problem(NamedTuple):
    """What a kernel's support can depend on. It holds no tensor, so the choice is made once and remembered.

    Under `batch_invariant` no objection or preference may depend on the plan's limits.
    """

    target: Target
    config: Config | None = None
    plan: PlanLimits | None = None
    cache: Layout | None = None
    dtype: torch.dtype | None = None  # of the float inputs
    batch_invariant: bool = False
    width: int = 0  # topk: k; attend: the picks of a token
    packed: bool = False  # topk: whether the scores are packed by the plan's schedule
    sink: bool = False
    lse: bool = False
    placement: Placement | None = None  # with `cache`
    power_of_two_scales: bool = False  # whether the cache promises them in its latent rows
    # The fields of the call that are in use, of those that a kernel must say it `reads`. "derived" stands for Tokens
    # that count keys, as contract/derived.py describes them.
    optional: tuple[str, ...] = ()


def reads(*fields: str) -> Callable[[_Run], _Run]:
    """Declares the optional fields of its call that a kernel's function honours. It gets no call that uses another.

    The function carries this, so a Kernel that is copied with another `run` does not inherit it.
    """

    def declare(run: _Run) -> _Run:
        vars(run)["reads"] = fields
        return run

    return declare


def read_by(run: Callable[..., Any]) -> tuple[str, ...]:
    return getattr(getattr(run, "func", run), "reads", ())  # through functools.partial too


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One provider's way of doing one operation."""

    run: Callable[[Any], Any]
    objections: Callable[[Problem], list[str]] = lambda problem: []
    preferred: Callable[[Problem], bool] = lambda problem: True  # if not, it serves only when named
    packs: bool = False  # score: whether it yields packed scores
    rounds_queries: bool = False  # attend: whether it computes in fp8, for which docs/providers.md gives a tolerance
    select: Callable[[ScoreCall], object] | None = None  # score, topk: runs in place of both, if both have this one
    # What it reads and writes. A format that the library gains is refused until a kernel lists it.
    latent_formats: tuple[str, ...] = ("plain", "fp8", "fp8_raw")
    index_formats: tuple[str, ...] = ("plain", "fp8", "fp8_preshuffled")
    extensions: Extensions | None = None  # plan

    def reads(self, field: str) -> bool:
        return field in read_by(self.run)

    def refusals(self, operation: str, problem: Problem) -> list[str]:
        """Why it cannot serve: a format that it does not list, a field that it would ignore, or its objections."""
        if problem.config and (rules := problem.config._extensions()) and not self.extensions:
            return [f"does not serve {', '.join(rules)}"]
        found = []
        for what, stored, listed, operations in (
            ("latent rows", problem.cache and problem.cache.latent_format, self.latent_formats, _USE_LATENT),
            ("index keys", problem.cache and problem.cache.index_format, self.index_formats, _USE_INDEX),
        ):
            if stored and operation in operations and stored not in listed:
                found.append(f"takes {' or '.join(map(repr, listed))} {what}, not '{stored}'")
        found += [f"does not read {field}" for field in problem.optional if not self.reads(field)]
        return found or self.objections(problem)


# A provider is a module with `load(target) -> Kernels`. Whatever `load` or the import raises is why it is unusable.
Kernels = Mapping[str, Kernel]
