"""Turns a layer's arguments into validated kernel calls. Nothing here writes to a caller's tensor."""

from collections.abc import Collection

import torch
from torch import Tensor

from . import arguments
from .cache import Cache
from .config import Config
from .errors import InputError
from .ops import AttendCall, ScoreCall, StoreCall
from .plan import Plan

# Whole rows, or their (nope, rope) parts.
Rows = Tensor | tuple[Tensor, Tensor | None]


class Layer:
    """One layer of one step: a plan and a cache that were checked against each other."""

    def __init__(self, config: Config, device: torch.device, plan: Plan, cache: Cache) -> None:
        arguments.instance("plan", plan, Plan)
        arguments.instance("cache", cache, Cache)
        self.config, self.device, self.cache, self.tokens = config, device, cache, plan._tokens
        self.num_tokens = plan._batch.num_tokens
        self.dtypes: Collection[torch.dtype] = (cache._layout.dtype,) if cache._layout.dtype else arguments.FLOAT_DTYPES
        for name, place in (("plan", self.tokens.table.device), ("cache", cache.device)):
            if place != device:
                raise InputError(f"{name}: expected one on {device}, got one on {place}")
        if plan._problem.config is not config:
            _check_same("plan", config, plan._problem.config, ("topk", "index_heads"))
        if cache.config is not config:
            _check_same("cache", config, cache.config, ("latent_dim", "rope_dim", "index_dim"))
        if self.tokens.shape.page_size not in (1, cache.page_size):
            raise InputError(
                f"page_size: expected a batch with the cache's {cache.page_size}, or 1, "
                f"got {self.tokens.shape.page_size}"
            )

    def store(self, latent: Rows | None, index_k: Tensor | None) -> StoreCall:
        nope = rope = None
        if latent is not None:
            self._need("latent", "latent", self.cache.latent)
            nope, rope = self.parts("latent", latent, ())
        if index_k is not None:
            self._need("index_k", "index", self.cache.index)
            dtypes = self.dtypes if nope is None else (nope.dtype,)
            index_k = _aligned(self._rows("index_k", index_k, (self.config.index_dim,), dtypes))
        given = [rows.shape[0] for rows in (nope, index_k) if rows is not None]
        limit = min(self.tokens.shape.max_tokens, *given) if given else 0
        return StoreCall(self.tokens, self.cache, limit, nope, rope, index_k)

    def score(self, index_q: Tensor, index_weights: Tensor, out: Tensor | None) -> ScoreCall:
        config = self.config
        self._need("index_q", "index", self.cache.index)
        index_q = self._rows("index_q", index_q, (config.index_heads, config.index_dim), self.dtypes)
        rows = index_q.shape[0]
        arguments.tensor(
            "index_weights", index_weights, (rows, config.index_heads), arguments.FLOAT_DTYPES, self.device
        )
        if out is not None:
            _check_out(out, (rows, config.topk), torch.int32, self.device)
        if out is None or out.stride(1) != 1:
            out = self.tokens.slots.new_empty(rows, config.topk)
        return ScoreCall(self.tokens, self.cache, _aligned(index_q), index_weights, out)

    def attend(
        self, q: Rows, picks: Tensor, sink: Tensor | None, out: Tensor | None, lse: bool, batch_invariant: bool
    ) -> AttendCall:
        config, device = self.config, self.device
        self._need("q", "latent", self.cache.latent)
        nope, rope = self.parts("q", q, (config.heads,))
        width = config.topk if isinstance(picks, Tensor) and picks.dim() and picks.shape[-1] == config.topk else None
        picks = self._rows("picks", picks, (width,), arguments.INTEGER_DTYPES)
        if picks.dtype != torch.int32:
            picks = picks.clamp(-1, 2**31 - 1).int()
        if picks.stride(1) != 1:
            picks = picks.contiguous()
        if sink is not None:
            sink = arguments.tensor("sink", sink, (config.heads,), (torch.float32,), device).contiguous()
        if out is not None:
            _check_out(out, nope.shape, nope.dtype, device)
        rows = nope.shape[0]
        if out is None or not arguments.is_vector_aligned(out):
            out = nope.new_empty(rows, config.heads, config.latent_dim)
        sums = torch.empty(rows, config.heads, dtype=torch.float32, device=device) if lse else None
        limit = min(self.tokens.shape.max_tokens, rows, picks.shape[0])
        return AttendCall(
            self.tokens, self.cache, limit, nope, rope, picks, config.scale, sink, out, sums, batch_invariant
        )

    def _need(self, name: str, field: str, tensor: Tensor | None) -> None:
        if tensor is None:
            raise InputError(f"{name}: needs cache.{field}, but that is None")

    def _rows(self, name: str, value: object, row: tuple[int | None, ...], dtypes: Collection[torch.dtype]) -> Tensor:
        if isinstance(value, Tensor):  # the usual case, without the general check's cost
            sizes = tuple(value.shape)  # slices faster than a Size
            if (
                sizes[1:] == row
                and sizes[0] >= self.num_tokens
                and value.dtype in dtypes
                and value.device == self.device
            ):
                return value
        rows = arguments.tensor(name, value, (None, *row), dtypes, self.device)
        if rows.shape[0] < self.num_tokens:
            raise InputError(f"{name}: expected a row for each of {self.num_tokens} tokens, got {rows.shape[0]} rows")
        return rows

    def parts(self, name: str, value: Rows, heads: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        widths = self.config.latent_dim, self.config.rope_dim
        if not isinstance(value, tuple | list):
            whole = _aligned(self._rows(name, value, (*heads, sum(widths)), self.dtypes))
            nope, rope = whole.split_with_sizes(widths, -1)
            return nope, rope
        if len(value) != 2:
            raise InputError(f"{name}: expected a tensor or a (nope, rope) pair, got {len(value)} items")
        nope = _aligned(self._rows(f"{name}[0]", value[0], (*heads, widths[0]), self.dtypes))
        if value[1] is None and not widths[1]:
            return nope, nope[..., :0]
        shape = (nope.shape[0], *heads, widths[1])
        return nope, _aligned(arguments.tensor(f"{name}[1]", value[1], shape, (nope.dtype,), self.device))


def _aligned(rows: Tensor) -> Tensor:
    return rows if arguments.is_vector_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)


def _check_out(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    arguments.tensor("out", out, shape, (dtype,), device)
    if out.numel() and any(stride == 0 and size > 1 for size, stride in zip(shape, out.stride(), strict=True)):
        raise InputError(f"out: expected elements that do not overlap, got strides {list(out.stride())}")


def _check_same(name: str, config: Config, other: Config | None, fields: tuple[str, ...]) -> None:
    for field in fields:
        if getattr(other, field) != getattr(config, field):
            raise InputError(
                f"{name}: expected one made for {field}={getattr(config, field)}, got {getattr(other, field)}"
            )
