"""A layer's calls, each prepared in one place: validated and given its kernels before anything is written.

A step's later layers differ from its first only in addresses. All else that preparing can depend on is a call's
*signature*. If the kernels return a `Relaunch`, and were given the caller's own memory and no converted copy, a later
call of that signature skips the preparing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..cache import Cache
from ..devices.target import current
from ..inputs.overlaps import share_storage
from ..ops import Relaunch, address
from ..plan import Plan
from .validation import Layer, Rows, Setting

Repeat = Callable[..., Any]  # takes the plan, the cache and the arguments of the call that it stands for
_MOST_SIGNATURES = 1024  # an eager server's steps take ever new ones


class PreparedCalls:
    """Holds no tensor."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._repeats: dict[object, Repeat] = {}

    def __reduce__(self) -> tuple[type, tuple[Setting]]:
        return PreparedCalls, (self._setting,)  # loaded kernels cannot be copied

    def clear(self) -> None:
        self._repeats.clear()

    def run(self, kind: "Kind", plan: Plan, cache: Cache, *arguments: Any) -> Any:
        with current(self._setting.device):
            if self._repeats and (repeat := self._repeats.get(_signature(kind, plan, cache, arguments))):
                return repeat(plan, cache, *arguments)
            result, repeat = kind(Layer(self._setting, plan, cache), *arguments).run()
            if repeat and (signature := _signature(kind, plan, cache, arguments)):
                if len(self._repeats) >= _MOST_SIGNATURES:
                    self.clear()
                self._repeats[signature] = repeat
            return result


class Store:
    OUT = 0  # where `out` is among the arguments, from the end

    def __init__(self, layer: Layer, latent: Rows | None, index_k: Tensor | None) -> None:
        self.call = call = layer.store(latent, index_k)
        rows = call.index_k if call.nope is None else call.nope
        self.kernel = None if rows is None else layer.kernel("store", rows.dtype)
        self.copied = not _same_parts(latent, call.nope, call.rope) or call.index_k is not index_k

    def run(self) -> tuple[None, Repeat | None]:
        relaunch = self.kernel.run(self.call) if self.kernel and self.call.limit else None
        self.call.cache._commits.stored()
        if self.copied or not isinstance(relaunch, Relaunch):
            return None, None
        launch, nope_bytes = relaunch.launch, _row_bytes(self.call.nope)

        def repeat(plan: Plan, cache: Cache, latent: Rows | None, index_k: Tensor | None) -> None:
            launch(plan._tokens, cache, *_parts(latent, nope_bytes), address(index_k))
            cache._commits.stored()

        return None, repeat


class Select:
    OUT = -1

    def __init__(self, layer: Layer, index_q: Tensor, index_weights: Tensor, out: Tensor | None) -> None:
        self.call, self.out = layer.score(index_q, index_weights, out), out
        self.score = layer.kernel("score", index_q.dtype)
        self.topk = layer.kernel("topk", index_q.dtype, width=layer.config.topk, packed=self.score.packs)
        self.copied = self.call.index_q is not index_q or (out is not None and self.call.out is not out)

    def run(self) -> tuple[Tensor, Repeat | None]:
        call, relaunch = self.call, None
        if not call.num_tokens:
            _fill(call.out, -1)
        elif self.score.select and self.score.select is self.topk.select:
            relaunch = self.score.select(call)
        else:
            for scores in self.score.run(call):
                self.topk.run(scores)
        if self.copied or not isinstance(relaunch, Relaunch):
            return _deliver(call.out, self.out), None
        launch, sizes = relaunch.launch, tuple(call.out.shape)

        def repeat(plan: Plan, cache: Cache, index_q: Tensor, index_weights: Tensor, out: Tensor | None) -> Tensor:
            picks = plan._tokens.slots.new_empty(*sizes) if out is None else out
            launch(plan._tokens, cache, index_q.data_ptr(), index_weights.data_ptr(), picks.data_ptr())
            return picks

        return call.out, repeat


class Attend:
    OUT = -2

    def __init__(
        self, layer: Layer, q: Rows, picks: Tensor, sink: Tensor | None, out: Tensor | None, lse: bool
    ) -> None:
        self.call = call = layer.attend(q, picks, sink, out, lse)
        self.kernel = layer.kernel("attend", call.out.dtype, width=call.picks.shape[1], sink=sink is not None, lse=lse)
        call.may_replace_out = out is None and self.kernel.reads("may_replace_out")
        own_inputs = _same_parts(q, call.q_nope, call.q_rope) and call.picks is picks and call.sink is sink
        self.out, self.copied = out, not own_inputs or (out is not None and call.out is not out)

    def run(self) -> tuple[Tensor | tuple[Tensor, Tensor], Repeat | None]:
        call, relaunch = self.call, None
        if call.limit and call.picks.shape[1]:
            relaunch = self.kernel.run(call)
        else:
            _fill(call.out, 0)
            _fill(call.lse, -torch.inf)
        out = _deliver(call.out, self.out)
        result = out if call.lse is None else (out, call.lse)
        if self.copied or not isinstance(relaunch, Relaunch):
            return result, None
        launch, nope_bytes, sizes = relaunch.launch, _row_bytes(call.q_nope), tuple(out.shape)

        def repeat(
            plan: Plan, cache: Cache, q: Rows, picks: Tensor, sink: Tensor | None, out: Tensor | None, with_lse: bool
        ) -> Any:
            if out is None:
                out = (q if isinstance(q, Tensor) else q[0]).new_empty(*sizes)
            lse = out.new_empty(sizes[:2], dtype=torch.float32) if with_lse else None
            addresses = picks.data_ptr(), address(sink), out.data_ptr(), address(lse)
            launch(plan._tokens, cache, *_parts(q, nope_bytes), *addresses)
            return out if lse is None else (out, lse)

        return result, repeat


class WholeLayer:
    OUT = -2

    def __init__(self, layer: Layer, *arguments: Any) -> None:
        q, latent, index_q, index_k, index_weights, *options = arguments
        self.store, self.select = Store(layer, latent, index_k), Select(layer, index_q, index_weights, None)
        self.attend = Attend(layer, q, self.select.call.out, *options)

    def run(self) -> tuple[Any, Repeat | None]:
        (_, store), (_, select), (result, attend) = self.store.run(), self.select.run(), self.attend.run()
        if not (store and select and attend):
            return result, None

        def repeat(plan: Plan, cache: Cache, *arguments: Any) -> Any:
            q, latent, index_q, index_k, index_weights, *options = arguments
            store(plan, cache, latent, index_k)
            return attend(plan, cache, q, select(plan, cache, index_q, index_weights, None), *options)

        return result, repeat


Kind = type[Store | Select | Attend | WholeLayer]


def _signature(kind: Kind, plan: Plan, cache: Cache, arguments: tuple[Any, ...]) -> object:
    try:
        plan._check_table_unmoved()
        cache._check_unmoved()
        facts = [kind, plan._signature, plan._batch.num_tokens, cache._signature]
        facts += [_facts(argument, cache) for argument in arguments]
        if kind.OUT and (out := arguments[kind.OUT]) is not None:
            facts.append(_distances((plan._table, cache.latent_pages, cache.index_pages, *arguments), out))
        return tuple(facts)
    except (AttributeError, RuntimeError, TypeError):
        return None  # preparing names the bad argument


def _facts(value: Any, cache: Cache) -> object:
    if value is None or type(value) is bool:
        return value
    if type(value) in (tuple, list):
        return tuple([_facts(each, cache) for each in value])
    start, (first, stop, second, end) = value.data_ptr(), cache._spans
    inside = (first <= start < stop or second <= start < end) and _distances((cache.latent, cache.index), value)
    return value.shape, value.stride(), value.dtype, value.device, start % 16, inside


def _distances(value: Any, other: Tensor) -> object:
    """Whether a tensor overlaps the other follows from their distance, where they share a storage."""
    if type(value) in (tuple, list):
        return tuple([_distances(each, other) for each in value])
    return value.data_ptr() - other.data_ptr() if isinstance(value, Tensor) and share_storage(value, other) else None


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


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """The result in the caller's `out`, which a kernel wrote directly unless its strides were unusual."""
    if out is None or out is result:
        return result
    with torch.inference_mode():
        return out.copy_(result)


def _fill(out: Tensor | None, value: float) -> None:
    if out is not None:
        with torch.inference_mode():  # as a kernel does, write whatever autograd knows of the tensor
            out.fill_(value)
