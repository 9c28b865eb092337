"""A layer's calls as torch operators, which serve only under `torch.compile`.

Each call has two halves here. Dynamo traces the public one, which reads nothing of a step and turns objects into
tensors. The operator turns them back when the graph runs, and makes the eager call, with all of its checks.

An operator takes the handles of the SparseAttention, the plan and the cache, and then the cache's tensors. Declaring
those mutated is what keeps `select` and `attend` after `store`.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..cache import Cache
from ..errors import InputError
from ..inputs import handles
from ..plan import Plan
from . import extended, pooling
from .prepared import Store, WholeLayer
from .validation import Rows

_Parts = list[Tensor | None]  # [whole rows or None], or [nope, rope]
_CACHE = "cache_latent", "cache_index"

# Declared in place of any cache tensor that is a part of a larger buffer. Inductor would copy such a tensor at each
# call, and with dynamic shapes it copies it back to the wrong offset.
with torch.inference_mode(False):
    _POOLS = torch.zeros(1, dtype=torch.int64, device="cpu")


def store(attn: Any, plan: Plan, cache: Cache, latent: Rows | None, index_k: Tensor | None) -> None:
    _store(*_tensors(attn, plan, cache), _parts("latent", latent), _optional("index_k", index_k))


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


def layer(attn: Any, plan: Plan, cache: Cache, *arguments: Any) -> Any:
    """One operator and not three, so that a refused call has stored nothing."""
    q, latent, index_q, index_k, index_weights, sink, out, lse = arguments
    queries, out = _queries(attn, q, out)
    index = _tensor("index_q", index_q), _optional("index_k", index_k), _tensor("index_weights", index_weights)
    options = _optional("sink", sink), _tensor("out", out), lse
    sums = _layer(*_tensors(attn, plan, cache), queries, _parts("latent", latent), *index, *options)
    return (out, sums) if lse else out


def commit(attn: Any, plan: Plan, cache: Cache, result: Any) -> None:
    if not hasattr(result, "path"):
        raise _wrong_type("result", "what accept returned", result)
    _commit(*_tensors(attn, plan, cache), _optional("result.path", result.path))


def pool(attn: Any, plan: Plan, state: Tensor, values: Tensor, gates: Tensor, bias: Tensor | None) -> Tensor:
    if not isinstance(plan, Plan):
        raise _wrong_type("plan", "a Plan", plan)
    inputs = _tensor("state", state), _tensor("values", values), _tensor("gates", gates), _optional("bias", bias)
    return _pool(attn._handle, plan._handle, *inputs, 1 + attn.config.overlap)


def _tensors(attn: Any, plan: Plan, cache: Cache) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    if not isinstance(plan, Plan):
        raise _wrong_type("plan", "a Plan", plan)
    if not isinstance(cache, Cache):
        raise _wrong_type("cache", "a Cache", cache)
    # Not the kernels' views: a graph that also reads `cache.latent` must see one input, and not two aliases.
    whole_latent, whole_index = cache._fills_storage
    latent = _optional("cache", cache.latent) if whole_latent else _POOLS
    index = _optional("cache", cache.index) if whole_index else _POOLS if whole_latent else None
    return attn._handle, plan._handle, cache._handle, latent, index


def _queries(attn: Any, q: Rows, out: Tensor | None) -> tuple[_Parts, Tensor]:
    """The parts of `q`, and where the result goes. The graph allocates that, so that Inductor can reuse its memory."""
    parts = _parts("q", q)
    nope = _tensor("q", parts[0])
    return parts, nope.new_empty((*nope.shape[:1], attn.config.heads, attn.config.latent_dim)) if out is None else out


def _parts(name: str, rows: Rows | None) -> _Parts:
    if not isinstance(rows, (tuple, list)):
        return [_optional(name, rows)]
    if len(rows) != 2:
        raise InputError(f"{name}: expected a tensor or a (nope, rope) pair, got {len(rows)} items")
    return [_tensor(f"{name}[0]", rows[0]), _optional(f"{name}[1]", rows[1])]


def _optional(name: str, value: object) -> Tensor | None:
    return None if value is None else _tensor(name, value)


def _tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise _wrong_type(name, "a tensor", value)
    return value.detach() if value.requires_grad else value  # `commit` knows a path by its identity


def _wrong_type(name: str, expected: str, value: object) -> InputError:
    return InputError(f"{name}: expected {expected}, got {type(value).__name__}")


def _operator(name: str, *mutated: str) -> Callable[[Callable[..., Any]], Any]:
    # Inductor's own CUDA graphs would replay the first plan's arrays, whose addresses it does not see.
    return torch.library.custom_op(f"portable_nsa::{name}", mutates_args=mutated, tags=(torch.Tag.cudagraph_unsafe,))


@_operator("store", *_CACHE)
def _store(
    attn: Tensor,
    plan: Tensor,
    cache: Tensor,
    cache_latent: Tensor | None,
    cache_index: Tensor | None,
    latent: _Parts,
    index_k: Tensor | None,
) -> None:
    owner, *step = _objects(attn, plan, cache, cache_latent, cache_index)
    owner._calls.run(Store, *step, _rows(latent), index_k)


@_operator("select", "out", "blocks_out")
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
    owner._select(*step, index_q, index_weights, out, within, blocks_out)


@_operator("attend", "out")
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
    result = owner._attend(*step, _rows(q), picks, sink, out, lse, beside)
    return result[1] if lse else _empty_lse(out, lse)


@_operator("layer", *_CACHE, "out")
def _layer(
    attn: Tensor,
    plan: Tensor,
    cache: Tensor,
    cache_latent: Tensor | None,
    cache_index: Tensor | None,
    q: _Parts,
    latent: _Parts,
    index_q: Tensor,
    index_k: Tensor | None,
    index_weights: Tensor,
    sink: Tensor | None,
    out: Tensor,
    lse: bool,
) -> Tensor:
    owner, *step = _objects(attn, plan, cache, cache_latent, cache_index)
    result = owner._calls.run(
        WholeLayer, *step, _rows(q), _rows(latent), index_q, index_k, index_weights, sink, out, lse
    )
    return result[1] if lse else _empty_lse(out, lse)


@_operator("commit", *_CACHE)
def _commit(
    attn: Tensor,
    plan: Tensor,
    cache: Tensor,
    cache_latent: Tensor | None,
    cache_index: Tensor | None,
    path: Tensor | None,
) -> None:
    owner, *step = _objects(attn, plan, cache, cache_latent, cache_index)
    owner._commit(*step, types.SimpleNamespace(path=path))


@_operator("pool", "state")
def _pool(
    attn: Tensor, plan: Tensor, state: Tensor, values: Tensor, gates: Tensor, bias: Tensor | None, halves: int
) -> Tensor:
    setting = handles.owner("attn", attn)._setting
    return extended.run(setting, pooling.Pool, handles.owner("plan", plan), state, values, gates, bias)


@_pool.register_fake
def _pooled(attn: Tensor, plan: Tensor, state: Tensor, values: Tensor, gates: Tensor, bias: Any, halves: int) -> Tensor:
    return values.new_empty(values.shape[0], values.shape[-1] // halves)


def _empty_lse(out: Tensor, lse: bool) -> Tensor:
    """An operator cannot return None in place of a tensor, so an lse that nobody wants has no elements."""
    return out.new_empty(out.shape[:2] if lse else (0,), dtype=torch.float32)


_attend.register_fake(lambda *arguments: _empty_lse(*arguments[-2:]))
_layer.register_fake(lambda *arguments: _empty_lse(*arguments[-2:]))


def _rows(parts: _Parts) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _objects(
    attn: Tensor, plan: Tensor, cache: Tensor, latent: Tensor | None, index: Tensor | None
) -> tuple[Any, Plan, Cache]:
    own = used = handles.owner("cache", cache)
    whole_latent, whole_index = own._fills_storage
    latent, index = latent if whole_latent else own.latent, index if whole_index else own.index
    if not (_same_memory(latent, own.latent) and _same_memory(index, own.index)):
        # Functionalization made clones, and will copy them back.
        own._check_unmoved()
        used = Cache(**own.__getstate__() | {"latent": latent, "index": index})
        used._commits = own._commits
    return handles.owner("attn", attn), handles.owner("plan", plan), used


def _same_memory(given: Tensor | None, own: Tensor) -> bool:
    return given is None or given is own or (given.data_ptr(), given.stride()) == (own.data_ptr(), own.stride())
