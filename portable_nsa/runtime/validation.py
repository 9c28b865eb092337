"""Turns a layer's arguments into validated kernel calls. Nothing here writes to a caller's tensor."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cache import Cache
from ..config import Config
from ..errors import InputError
from ..inputs import arguments, overlaps
from ..ops import AttendCall, Kernel, Problem, ScoreCall, StoreCall
from ..plan import Plan
from . import dispatch

# Whole rows, or their (nope, rope) parts.
Rows = Tensor | tuple[Tensor, Tensor | None]
PLAN_FIELDS = ("topk", "index_heads", "stride", "pool", "initial", "local", "window", "blocks", "block_size")


class Setting(NamedTuple):
    """What a `SparseAttention` fixes."""

    config: Config
    device: torch.device
    problem: Problem  # with the target, the config and `batch_invariant`
    choices: tuple[str, ...]

    def choose(self, operation: str, problem: Problem) -> Kernel:
        return dispatch.choose(operation, self.choices, problem)[1]


class Layer:
    """One layer of one step: a plan and a cache that were checked against each other."""

    def __init__(self, setting: Setting, plan: Plan, cache: Cache, any_plan: bool = False) -> None:
        self.setting, config, device = setting, setting.config, setting.device
        arguments.instance("plan", plan, Plan)
        arguments.instance("cache", cache, Cache)
        plan._check_table_unmoved()
        cache._check_unmoved()
        self.config, self.device, self.cache, self.tokens = config, device, cache, plan._tokens
        self.num_tokens = plan._batch.num_tokens
        self.dtypes: Collection[torch.dtype] = (cache.layout.dtype,) if cache.layout.dtype else arguments.FLOAT_DTYPES
        if plan._device != device or cache.device != device:
            name, place = ("plan", plan._device) if plan._device != device else ("cache", cache.device)
            raise InputError(f"{name}: expected one on {device}, got one on {place}")
        if plan._problem.config is not config and not any_plan:
            _check_same("plan", config, plan._problem.config, PLAN_FIELDS)
        if cache.config is not config:
            _check_same("cache", config, cache.config, ("latent_dim", "rope_dim", "index_dim", "stride", "pool"))
        if self.tokens.limits.page_size not in (1, cache.page_size):
            raise InputError(
                f"page_size: expected a batch with the cache's {cache.page_size}, or 1, "
                f"got {self.tokens.limits.page_size}"
            )
        if setting.problem.batch_invariant and not plan._problem.batch_invariant:
            raise InputError("plan: expected one made with batch_invariant=True, like this SparseAttention")

    def problem(self, dtype: torch.dtype | None, **facts: Any) -> Problem:
        base, cache = self.setting.problem, self.cache
        given = base.target, self.config, self.tokens.limits, cache.layout, dtype, base.batch_invariant
        return Problem(*given, placement=cache.placement, power_of_two_scales=cache.power_of_two_scales, **facts)

    def kernel(self, operation: str, dtype: torch.dtype | None, **facts: Any) -> Kernel:
        return self.setting.choose(operation, self.problem(dtype, **facts))

    def store(self, latent: Rows | None, index_k: Tensor | None) -> StoreCall:
        nope = rope = None
        limit = 0 if latent is None and index_k is None else self.tokens.limits.max_tokens
        if latent is not None:
            self._need("latent", "latent")
            nope, rope, rows = self.parts("latent", latent, ())
            limit = min(limit, rows)
        if index_k is not None:
            self._need("index_k", "index")
            dtypes = self.dtypes if nope is None else (nope.dtype,)
            index_k, rows = self._rows("index_k", index_k, (self.config.index_dim,), dtypes)
            limit = min(limit, rows)
        nope, rope, index_k = map(self._outside_cache, (nope, rope, index_k))
        return StoreCall(tokens=self.tokens, cache=self.cache, limit=limit, nope=nope, rope=rope, index_k=index_k)

    def score(self, index_q: Tensor, index_weights: Tensor, out: Tensor | None) -> ScoreCall:
        config = self.config
        self._need("index_q", "index")
        index_q, rows = self._rows("index_q", index_q, (config.index_heads, config.index_dim), self.dtypes)
        arguments.tensor(
            "index_weights", index_weights, (rows, config.index_heads), arguments.FLOAT_DTYPES, self.device
        )
        if out is not None:
            self._check_out(out, (rows, config.topk), torch.int32, index_q=index_q, index_weights=index_weights)
        if out is None or out.stride(1) != 1:
            out = self.tokens.slots.new_empty(rows, config.topk)
        return ScoreCall(tokens=self.tokens, cache=self.cache, index_q=index_q, weights=index_weights, out=out)

    def _picks(self, picks: Tensor) -> Tensor:
        """A caller's picks, as `attend` takes them."""
        topk = self.config.topk
        width = topk if isinstance(picks, Tensor) and picks.dim() and picks.shape[-1] == topk else None
        picks, _ = self._rows("picks", picks, (width,), arguments.INTEGER_DTYPES, aligned=False)
        if picks.dtype != torch.int32:
            picks = picks.clamp(-1, 2**31 - 1).int()
        return picks if picks.stride(1) == 1 else picks.contiguous()

    def attend(self, q: Rows, picks: Tensor, sink: Tensor | None, out: Tensor | None, lse: bool) -> AttendCall:
        config, device, picks = self.config, self.device, self._picks(picks)
        self._need("q", "latent")
        nope, rope, rows = self.parts("q", q, (config.heads,))
        if sink is not None:
            sink = arguments.tensor("sink", sink, (config.heads,), (torch.float32,), device).contiguous()
        if out is not None:
            # A head's query is read before its output is written, so the one may lie exactly on the other.
            in_place = isinstance(out, Tensor) and (out.data_ptr(), out.stride()) == (nope.data_ptr(), nope.stride())
            queries = {"q": None if in_place else nope, "q's rotary part": rope}
            self._check_out(out, nope.shape, nope.dtype, **queries, picks=picks, sink=sink)
        if out is None or not arguments.is_vector_aligned(out):
            out = nope.new_empty(rows, config.heads, config.latent_dim)
        sums = torch.empty(rows, config.heads, dtype=torch.float32, device=device) if lse else None
        return AttendCall(
            tokens=self.tokens,
            cache=self.cache,
            limit=min(self.tokens.limits.max_tokens, rows, picks.shape[0]),
            q_nope=nope,
            q_rope=rope,
            picks=picks,
            scale=config.scale,
            sink=sink,
            out=out,
            lse=sums,
            batch_invariant=self.setting.problem.batch_invariant,
        )

    def parts(self, name: str, value: Rows, heads: tuple[int, ...]) -> tuple[Tensor, Tensor, int]:
        """The nope and rope parts, and the count of their rows."""
        latent_dim, rope_dim = widths = self.config.latent_dim, self.config.rope_dim
        if not isinstance(value, (tuple, list)):
            whole, rows = self._rows(name, value, (*heads, latent_dim + rope_dim), self.dtypes)
            nope, rope = whole.split_with_sizes(widths, -1)
            return nope, rope, rows
        if len(value) != 2:
            raise InputError(f"{name}: expected a tensor or a (nope, rope) pair, got {len(value)} items")
        nope, rows = self._rows(f"{name}[0]", value[0], (*heads, latent_dim), self.dtypes)
        if value[1] is None and not rope_dim:
            return nope, nope[..., :0], rows
        rope = arguments.tensor(f"{name}[1]", value[1], (rows, *heads, rope_dim), (nope.dtype,), self.device)
        return nope, _aligned(rope), rows

    def _need(self, name: str, field: str) -> None:
        if getattr(self.cache, field) is None:
            raise InputError(f"{name}: needs cache.{field}, but that is None")

    def _check_out(self, out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, **inputs: Tensor | None) -> None:
        arguments.tensor("out", out, shape, (dtype,), self.device)
        if overlaps.with_itself(out):
            raise InputError(f"out: expected elements that do not overlap, got strides {list(out.stride())}")
        others = inputs | {"cache.latent": self.cache.latent_pages, "cache.index": self.cache.index_pages}
        for name, other in (others | {"table": self.tokens.table}).items():
            if other is not None and overlaps.between(out, other):
                raise InputError(f"out: expected memory of its own, got some that {name} uses")

    def _outside_cache(self, rows: Tensor | None) -> Tensor | None:
        """Rows to be stored may be the cache's own, which the kernel would overwrite as it read them."""
        for pages in (self.cache.latent_pages, self.cache.index_pages):
            if rows is not None and pages is not None and overlaps.between(rows, pages):
                return rows.clone(memory_format=torch.contiguous_format)
        return rows

    def _rows(
        self, name: str, value: Any, row: tuple[int | None, ...], dtypes: Collection[torch.dtype], aligned: bool = True
    ) -> tuple[Tensor, int]:
        """`value` and the count of its rows."""
        sizes = tuple(value.shape) if isinstance(value, Tensor) else ()  # a tuple slices faster than a Size
        if sizes[1:] != row or value.dtype not in dtypes or value.device != self.device:
            arguments.tensor(name, value, (None, *row), dtypes, self.device)  # the general check costs more
        if sizes[0] < self.num_tokens:
            raise InputError(f"{name}: expected a row for each of {self.num_tokens} tokens, got {sizes[0]} rows")
        return _aligned(value) if aligned else value, sizes[0]


def _aligned(rows: Tensor) -> Tensor:
    return rows if arguments.is_vector_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)


def _check_same(name: str, config: Config, other: Config | None, fields: tuple[str, ...]) -> None:
    for field in fields:
        if getattr(other, field) != getattr(config, field):
            raise InputError(
                f"{name}: expected one made for {field}={getattr(config, field)}, got {getattr(other, field)}"
            )
