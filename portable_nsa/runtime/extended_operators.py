"""The calls that only extended models make, as torch operators. operators.py explains how these work."""

from typing import Any

import torch
from torch import Tensor

from ..cache import Cache
from ..inputs import handles
from ..plan import Plan
from . import extended, pooling
from .operators import (
    _empty_lse,
    _objects,
    _operator,
    _optional,
    _Parts,
    _queries,
    _rows,
    _tensor,
    _tensors,
    _wrong_type,
)
from .validation import Rows


def pool(attn: Any, plan: Plan, state: Tensor, values: Tensor, gates: Tensor, bias: Tensor | None) -> Tensor:
    if not isinstance(plan, Plan):
        raise _wrong_type("plan", "a Plan", plan)
    inputs = _tensor("state", state), _tensor("values", values), _tensor("gates", gates), _optional("bias", bias)
    return _pool(attn._handle, plan._handle, *inputs, 1 + attn.config.overlap)


def select(attn: Any, plan: Plan, cache: Cache, *given: Any) -> Tensor:
    index_q, index_weights, out, within, blocks_out = given
    index_q, index_weights = _tensor("index_q", index_q), _tensor("index_weights", index_weights)
    if out is None:
        out = index_q.new_empty((*index_q.shape[:1], attn.config.max_picks), dtype=torch.int32)
    blocks = _optional("within", within), _optional("blocks_out", blocks_out)
    _select(*_tensors(attn, plan, cache), index_q, index_weights, _tensor("out", out), *blocks)
    return out


def attend(attn: Any, plan: Plan, cache: Cache, q: Rows, *given: Any) -> Any:
    picks, sink, out, lse, window = given
    queries, out = _queries(attn, q, out)
    own_plan, own_cache = window if isinstance(window, tuple) and len(window) == 2 else (plan, window)
    if window is not None and not (isinstance(own_plan, Plan) and isinstance(own_cache, Cache)):
        raise _wrong_type("window", "a Cache, or a (Plan, Cache) pair", window)
    beside = [] if window is None else list(_tensors(attn, own_plan, own_cache))
    options = _optional("picks", picks), beside, _optional("sink", sink), _tensor("out", out), lse
    sums = _attend(*_tensors(attn, plan, cache), queries, *options)
    return (out, sums) if lse else out


@_operator("pool", "state")
def _pool(
    attn: Tensor, plan: Tensor, state: Tensor, values: Tensor, gates: Tensor, bias: Tensor | None, halves: int
) -> Tensor:
    setting = handles.owner("attn", attn)._setting
    return extended.run(setting, pooling.Pool, handles.owner("plan", plan), state, values, gates, bias)


@_pool.register_fake
def _pooled(attn: Tensor, plan: Tensor, state: Tensor, values: Tensor, gates: Tensor, bias: Any, halves: int) -> Tensor:
    return values.new_empty(values.shape[0], values.shape[-1] // halves)


@_operator("select_extended", "out", "blocks_out")
def _select(
    attn: Tensor,
    plan: Tensor,
    cache: Tensor,
    cache_latent: Tensor | None,
    cache_index: Tensor | None,
    index_q: Tensor,
    index_weights: Tensor,
    out: Tensor,
    within: Tensor | None,
    blocks_out: Tensor | None,
) -> None:
    owner, *step = _objects(attn, plan, cache, cache_latent, cache_index)
    extended.run(owner._setting, extended.Select, *step, index_q, index_weights, out, within, blocks_out)


@_operator("attend_extended", "out")
def _attend(
    attn: Tensor,
    plan: Tensor,
    cache: Tensor,
    cache_latent: Tensor | None,
    cache_index: Tensor | None,
    q: _Parts,
    picks: Tensor | None,
    window: _Parts,  # the five tensors above, for the window, or none
    sink: Tensor | None,
    out: Tensor,
    lse: bool,
) -> Tensor:
    owner, *step = _objects(attn, plan, cache, cache_latent, cache_index)
    beside = _objects(*window)[1:] if window else None  # type: ignore[arg-type]
    result = extended.run(owner._setting, extended.Attend, *step, _rows(q), picks, sink, out, lse, beside)
    return result[1] if lse else _empty_lse(out, lse)


_attend.register_fake(lambda *arguments: _empty_lse(*arguments[-2:]))
