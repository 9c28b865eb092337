"""Lets a step's later layers skip the checks and choices of its first, where they differ from it only in addresses.

A call's *form* is all else that those can depend on. A call of a new form takes the ordinary path, whose kernel may
return a `Relaunch`. That is kept only if the kernel was given the caller's own memory, and no converted copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .arguments import address
from .cache import Cache
from .calls import Rows
from .ops import AttendCall, Relaunch, ScoreCall, StoreCall
from .plan import Plan

Repeat = Callable[..., Any]  # takes the plan, the cache and the tensors of the method that it stands for
_MOST_FORMS = 1024  # an eager server's steps take ever new ones


class Repeats:
    """Holds no tensor. `what` names the method and its options."""

    def __init__(self) -> None:
        self._known: dict[object, Repeat] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Repeats, ()  # loaded kernels cannot be copied

    def clear(self) -> None:
        self._known.clear()

    def find(self, what: object, *arguments: Any) -> Repeat | None:
        return self._known.get(_key(what, *arguments)) if self._known else None

    def keep(self, repeat: Repeat | None, what: object, *arguments: Any) -> None:
        if repeat and (key := _key(what, *arguments)):
            if len(self._known) >= _MOST_FORMS:
                self.clear()
            self._known[key] = repeat


def store(relaunch: object, call: StoreCall, latent: Rows | None, index_k: Tensor | None) -> Repeat | None:
    if not isinstance(relaunch, Relaunch):
        return None
    launch, nope_bytes = relaunch.launch, _row_bytes(call.nope)
    if not _same_parts(latent, call.nope, call.rope) or call.index_k is not index_k:
        return None

    def repeat(plan: Plan, cache: Cache, latent: Rows | None, index_k: Tensor | None) -> None:
        launch(plan._tokens, cache, *_parts(latent, nope_bytes), address(index_k))

    return repeat


def select(relaunch: object, call: ScoreCall, index_q: Tensor, out: Tensor | None) -> Repeat | None:
    if not isinstance(relaunch, Relaunch) or call.index_q is not index_q or not (out is None or call.out is out):
        return None
    launch, sizes = relaunch.launch, tuple(call.out.shape)

    def repeat(plan: Plan, cache: Cache, index_q: Tensor, index_weights: Tensor, out: Tensor | None) -> Tensor:
        picks = plan._tokens.slots.new_empty(*sizes) if out is None else out
        launch(plan._tokens, cache, index_q.data_ptr(), index_weights.data_ptr(), picks.data_ptr())
        return picks

    return repeat


def attend(
    relaunch: object, call: AttendCall, q: Rows, picks: Tensor, sink: Tensor | None, out: Tensor | None
) -> Repeat | None:
    if not isinstance(relaunch, Relaunch) or not _same_parts(q, call.q_nope, call.q_rope):
        return None
    if call.picks is not picks or call.sink is not sink or not (out is None or call.out is out):
        return None
    launch, nope_bytes, sizes, with_lse = relaunch.launch, _row_bytes(call.q_nope), call.out.shape, call.lse is not None

    def repeat(plan: Plan, cache: Cache, q: Rows, picks: Tensor, sink: Tensor | None, out: Tensor | None) -> Any:
        if out is None:
            out = (q if isinstance(q, Tensor) else q[0]).new_empty(*sizes)
        lse = out.new_empty(sizes[:2], dtype=torch.float32) if with_lse else None
        addresses = picks.data_ptr(), address(sink), out.data_ptr(), address(lse)
        launch(plan._tokens, cache, *_parts(q, nope_bytes), *addresses)
        return out if lse is None else (out, lse)

    return repeat


def layer(store: Repeat | None, select: Repeat | None, attend: Repeat | None) -> Repeat | None:
    if not (store and select and attend):
        return None

    def repeat(plan: Plan, cache: Cache, *tensors: Any) -> Any:
        q, latent, index_q, index_k, index_weights, sink, out = tensors
        store(plan, cache, latent, index_k)
        return attend(plan, cache, q, select(plan, cache, index_q, index_weights, None), sink, out)

    return repeat


def _key(what: object, plan: Plan, cache: Cache, *tensors: Any) -> object:
    try:
        plan._check_table_unmoved()
        cache._check_unmoved()
        # Each storage's first address. A tensor in a storage that has been seen is described by its distance from that.
        starts: dict[object, int] = {
            view.untyped_storage(): view.data_ptr() for view in (cache._latent, cache._index) if view is not None
        }
        starts[plan._table.untyped_storage()] = plan._table_address
        return what, plan._form, plan._batch.num_tokens, cache._form, *(_form(each, starts) for each in tensors)
    except (AttributeError, RuntimeError, TypeError):
        return None  # the ordinary path names the bad argument


def _form(value: Any, starts: dict[object, int]) -> object:
    if value is None:
        return None
    if isinstance(value, (tuple, list)):
        return tuple(_form(each, starts) for each in value)
    start, storage = value.data_ptr(), value.untyped_storage()
    shared = (list(starts).index(storage), start - starts[storage]) if storage in starts else None
    starts.setdefault(storage, start)
    return value.shape, value.stride(), value.dtype, value.device, start % 16, shared


def _row_bytes(nope: Tensor | None) -> int:
    return 0 if nope is None else nope.shape[-1] * nope.itemsize


def _parts(rows: Rows | None, nope_bytes: int) -> tuple[int, int]:
    """The addresses of the nope and the rope part."""
    if isinstance(rows, Tensor):
        return (start := rows.data_ptr()), start + nope_bytes
    return (0, 0) if rows is None else (rows[0].data_ptr(), address(rows[1]))


def _same_parts(rows: Rows | None, nope: Tensor | None, rope: Tensor | None) -> bool:
    own_nope, own_rope = _parts(rows, _row_bytes(nope))
    return own_nope == address(nope) and (rope is None or not rope.numel() or own_rope == rope.data_ptr())
