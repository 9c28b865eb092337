"""The interface: plan once a step, then store, select and attend once a layer."""

import types
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol, overload

import torch
from torch import Tensor

from . import arguments, dispatch, repeats, target
from .batch import Batch
from .cache import Cache
from .calls import Layer, Rows
from .config import Config
from .errors import CapacityError, InputError, UnsupportedError
from .faults import FaultRecord, capturing
from .ops import AttendCall, CommitCall, Kernel, Problem, ScoreCall, StoreCall, TopkCall
from .plan import Plan, current

# An operation, the plan's shape, the cache's layout, the inputs' dtype, and then its `_FACTS`, fields of a Problem.
_Key = tuple[Any, ...]
_FACTS = {"store": (), "score": (), "topk": ("width", "packed"), "attend": ("width", "sink", "lse")}


class _Accepted(Protocol):
    @property
    def path(self) -> Tensor: ...


class SparseAttention(arguments.Fixed):
    """DeepSeek Sparse Attention on one device. It holds nothing of a step, so one object serves all layers.

    `kernels` is "auto", "native", "portable", "reference", a provider's name, or a dict of those by operation.
    With `batch_invariant`, a token's bits do not depend on the rest of its batch.
    `workspace_bytes` bounds the scratch that holds scores.
    """

    def __init__(
        self,
        config: Config,
        *,
        device: torch.device | str | None = None,
        kernels: dispatch.Choice = "auto",
        batch_invariant: bool = False,
        workspace_bytes: int = 256 << 20,
    ) -> None:
        arguments.instance("config", config, Config)
        arguments.one_of("batch_invariant", batch_invariant, (True, False))
        self.config, self.device = config, arguments.resolve_device(device)
        self._choices = dispatch.normalise(kernels)
        self._workspace_bytes = arguments.integer("workspace_bytes", workspace_bytes, 1)
        self._base = Problem(target.of(self.device), config, batch_invariant=batch_invariant)
        self._chosen: dict[_Key, Kernel] = {}
        self._repeats = repeats.Repeats()
        with current(self.device):
            self._faults = FaultRecord(self.device)
            dispatch.set_up(self._choices, self._base.target, config)

    def plan(self, batch: Batch, *, max_requests: int | None = None, max_tokens: int | None = None) -> Plan:
        """The metadata of `batch`, for all layers. The limits bound later updates, and default to this batch's.

        It first raises, without waiting, any fault that the device has reported for an earlier plan.
        """
        arguments.instance("batch", batch, Batch)
        if batch._table.device != self.device:
            raise InputError(f"table: expected a tensor on {self.device}, got {arguments.describe(batch._table)}")
        requests = batch.num_requests if max_requests is None else arguments.size("max_requests", max_requests, 0)
        tokens = batch.num_tokens if max_tokens is None else arguments.integer("max_tokens", max_tokens, 0)
        return Plan(batch, self._base, self._choices, requests, tokens, self._workspace_bytes, self._faults)

    def store(self, plan: Plan, cache: Cache, latent: Rows | None, index_k: Tensor | None) -> None:
        """Writes the step's latent rows ([T, 576], or a (nope, rope) pair) and index keys. Either may be None."""
        with current(self.device):
            given = plan, cache, latent, index_k
            if repeat := self._repeats.find("store", *given):
                repeat(*given)
            else:
                call = self._layer(plan, cache).store(latent, index_k)
                self._repeats.keep(repeats.store(self._storer(call)(call), call, latent, index_k), "store", *given)
            cache._commits.stored()

    def select(
        self, plan: Plan, cache: Cache, index_q: Tensor, index_weights: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        """int32 [T, topk]: each token's best positions in its request, valid ones first, then -1."""
        with current(self.device):
            given = plan, cache, index_q, index_weights, out
            if repeat := self._repeats.find("select", *given):
                return repeat(*given)
            call = self._layer(plan, cache).score(index_q, index_weights, out)
            self._repeats.keep(repeats.select(self._selector(call)(call), call, index_q, out), "select", *given)
            return _deliver(call.out, out)

    @overload
    def attend(
        self,
        plan: Plan,
        cache: Cache,
        q: Rows,
        picks: Tensor,
        *,
        sink: Tensor | None = None,
        out: Tensor | None = None,
        return_lse: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def attend(
        self,
        plan: Plan,
        cache: Cache,
        q: Rows,
        picks: Tensor,
        *,
        sink: Tensor | None = None,
        out: Tensor | None = None,
        return_lse: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...

    def attend(
        self,
        plan: Plan,
        cache: Cache,
        q: Rows,
        picks: Tensor,
        *,
        sink: Tensor | None = None,
        out: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """[T, H, 512]: attention of `q` ([T, H, 576], or a pair) over the picks that each token may see.

        `sink` (fp32 [H]) adds `exp(sink)` to the denominator. The lse is fp32 [T, H], natural log, without the sink.
        """
        with current(self.device):
            what, given = ("attend", bool(return_lse)), (plan, cache, q, picks, sink, out)
            if repeat := self._repeats.find(what, *given):
                return repeat(*given)
            layer = self._layer(plan, cache)
            call = layer.attend(q, layer.picks(picks), sink, out, return_lse, self._base.batch_invariant)
            self._repeats.keep(repeats.attend(self._attender(call)(call), call, q, picks, sink, out), what, *given)
            return _attention_result(call, out)

    def __call__(
        self,
        plan: Plan,
        cache: Cache,
        q: Rows,
        latent: Rows | None,
        index_q: Tensor,
        index_k: Tensor | None,
        index_weights: Tensor,
        *,
        sink: Tensor | None = None,
        out: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """`store`, `select` and `attend`, returning what `attend` does."""
        with current(self.device):
            what = "layer", bool(return_lse)
            given = plan, cache, q, latent, index_q, index_k, index_weights, sink, out
            if repeat := self._repeats.find(what, *given):
                cache._commits.stored()
                return repeat(*given)
            layer = self._layer(plan, cache)
            store, score = layer.store(latent, index_k), layer.score(index_q, index_weights, None)
            attend = layer.attend(q, score.out, sink, out, return_lse, self._base.batch_invariant)
            # Every call is validated, and has its kernel, before any of them writes.
            storer, selector, attender = self._storer(store), self._selector(score), self._attender(attend)
            stored = repeats.store(storer(store), store, latent, index_k)
            cache._commits.stored()
            selected = repeats.select(selector(score), score, index_q, None)
            attended = repeats.attend(attender(attend), attend, q, score.out, sink, out)
            self._repeats.keep(repeats.layer(stored, selected, attended), what, *given)
            return _attention_result(attend, out)

    def commit(self, plan: Plan, cache: Cache, result: _Accepted) -> None:
        """Moves the rows of a tree's accepted path to prefix, prefix + 1, ... A chain's are already there."""
        tokens = self._layer(plan, cache).tokens
        if not hasattr(result, "path"):
            raise InputError(f"result: expected what accept returned, got {arguments.describe(result)}")
        if not tokens.shape.trees:
            return
        shape = None, plan._batch._drafts
        path = arguments.tensor("result.path", result.path, shape, arguments.INTEGER_DTYPES, self.device)
        if path.shape[0] < plan._batch.num_requests:
            raise InputError(f"result: expected the plan's {plan._batch.num_requests} requests, got {path.shape[0]}")
        plan._batch._refuse_whole_step("result", path.numel(), tokens.shape.max_tokens)
        kernel = self._kernel("commit", self._base._replace(plan=tokens.shape, cache=cache._layout))
        if path.numel() and tokens.shape.max_tokens:
            with current(self.device):
                if plan._batch.num_tokens:
                    cache._commits.admit(path, plan._updated_at, bool(plan._captured), capturing(self.device))
                kernel.run(CommitCall(tokens, cache, path.contiguous()))

    def warm(
        self,
        plan: Plan,
        cache: Cache,
        q: Rows,
        latent: Rows | None,
        index_q: Tensor | None,
        index_k: Tensor | None,
        index_weights: Tensor | None,
        *,
        sink: Tensor | None = None,
        return_lse: bool = False,
    ) -> None:
        """Compiles and loads each kernel that a layer can need with inputs like these, for any number of their rows.

        It writes to neither the plan nor the cache. `index_q` is None for a layer that reuses a selection.
        """
        shape = self._layer(plan, cache).tokens.shape
        # All of an empty batch is padding.
        idle = self.plan(plan._batch.split(at=0)[0], max_requests=shape.max_requests, max_tokens=shape.max_tokens)
        rows = self._layer(idle, cache).parts("q", q, (self.config.heads,))[2]
        picks = torch.full((rows, self.config.topk), -1, dtype=torch.int32, device=self.device)
        while rows:
            if index_q is not None or index_weights is not None:
                self.select(idle, cache, _first(index_q, rows), _first(index_weights, rows))
            self.store(idle, cache, _first(latent, rows), _first(index_k, rows))
            self.attend(idle, cache, _first(q, rows), picks, sink=sink, return_lse=return_lse)  # type: ignore[call-overload]
            rows = rows * 7 // 8  # finer than any kernel's buckets
        for dtype in arguments.INTEGER_DTYPES if shape.trees else ():
            path = torch.full((1, plan._batch._drafts or 1), -1, dtype=dtype, device=self.device)
            self.commit(idle, cache, types.SimpleNamespace(path=path))

    def explain(self, plan: Plan, cache: Cache) -> str:
        """Which provider serves each operation, and why each other one does not."""
        with current(self.device):
            problems = self._problems(plan, cache).items()
            return "\n".join(dispatch.explain(operation, self._choices, problem) for operation, problem in problems)

    def _problems(self, plan: Plan, cache: Cache) -> dict[str, Problem]:
        """The operations that this plan and cache can need, for inputs of the cache's dtype."""
        shape = self._layer(plan, cache).tokens.shape
        stored = self._base._replace(plan=shape, cache=cache._layout)
        typed = stored._replace(dtype=cache._layout.dtype or torch.bfloat16)
        problems = {"plan": plan._problem, "store": typed}
        if cache.index is not None:
            try:
                packed = self._kernel("score", typed).packs
            except UnsupportedError:
                packed = False
            problems.update(score=typed, topk=typed._replace(width=self.config.topk, packed=packed))
        if cache.latent is not None:
            problems["attend"] = typed._replace(width=self.config.topk)
        return problems | ({"commit": stored} if shape.trees else {})

    def _layer(self, plan: Plan, cache: Cache) -> Layer:
        layer = Layer(self.config, self.device, plan, cache)
        if self._base.batch_invariant and not plan._problem.batch_invariant:
            raise InputError("plan: expected one made with batch_invariant=True, like this SparseAttention")
        return layer

    def _kernel(self, operation: str, problem: Problem) -> Kernel:
        return dispatch.choose(operation, self._choices, problem)[1]

    def _remember(self, key: _Key) -> Kernel:
        """A layer looks its kernels up in `_chosen`, since building a Problem takes as long as a launch."""
        operation, plan, cache, dtype, *facts = key
        if len(self._chosen) > 4096:  # an eager server's plans take ever new shapes
            self._chosen.clear()
        problem = self._base._replace(plan=plan, cache=cache, dtype=dtype)
        problem = problem._replace(**dict(zip(_FACTS[operation], facts, strict=True)))
        kernel = self._chosen[key] = self._kernel(operation, problem)
        return kernel

    def _storer(self, call: StoreCall) -> Callable[[StoreCall], object]:
        rows = call.index_k if call.nope is None else call.nope
        if rows is None:
            return _store_nothing
        key = "store", call.tokens.shape, call.cache._layout, rows.dtype
        kernel = self._chosen.get(key) or self._remember(key)
        return kernel.run if call.limit else _store_nothing

    def _selector(self, call: ScoreCall) -> Callable[[ScoreCall], object]:
        key: _Key = ("score", call.tokens.shape, call.cache._layout, call.index_q.dtype)
        score = self._chosen.get(key) or self._remember(key)
        key = "topk", *key[1:], self.config.topk, score.packs
        pick = self._chosen.get(key) or self._remember(key)
        if not call.num_tokens:
            return _select_nothing
        return score.select if score.select and score.select is pick.select else partial(_select, score, pick)

    def _attender(self, call: AttendCall) -> Callable[[AttendCall], object]:
        width, sink, lse = call.picks.shape[1], call.sink is not None, call.lse is not None
        key = "attend", call.tokens.shape, call.cache._layout, call.q_nope.dtype, width, sink, lse
        kernel = self._chosen.get(key) or self._remember(key)
        return kernel.run if call.limit and width else _attend_to_nothing


def topk(scores: Tensor, lengths: arguments.Integers, k: int, *, kernels: dispatch.Choice = "auto") -> Tensor:
    """int32 [rows, k]: the positions of the `k` best of `scores[i, :lengths[i]]`, then -1.

    Exact: higher scores first, and between equal ones the lower position. NaN and -inf are never selected.
    """
    arguments.instance("scores", scores, Tensor)
    device = arguments.resolve_device(scores.device)
    rows, width = arguments.tensor("scores", scores, (None, None), arguments.FLOAT_DTYPES, device).shape
    counts = arguments.integers("lengths", lengths, length=rows)
    if counts.is_cpu and rows and (longest := int(counts.max())) > width:
        raise CapacityError(f"lengths: a row needs {longest} scores, but scores has {width} columns")
    k = arguments.size("k", k, 1)
    with current(device):
        kernel = dispatch.choose("topk", dispatch.normalise(kernels), Problem(target.of(device), width=k))[1]
        out = torch.empty((rows, k), dtype=torch.int32, device=device)
        if not rows or not width:
            return out.fill_(-1)
        if counts.dtype != torch.int32:
            counts = counts.clamp(0, width).int()
        scores = scores.detach().float()  # a cast may reorder the strides
        scores = scores if scores.stride(1) == 1 else scores.contiguous()
        kernel.run(TopkCall(scores, arguments.on_device("lengths", counts, device).contiguous(), out))
        return out


def _first(value: Any, rows: int) -> Any:
    """The first rows of a tensor, or of each of a pair. Anything else is left for the call to refuse."""
    if isinstance(value, tuple | list):
        return tuple(_first(part, rows) for part in value)
    return value[:rows] if isinstance(value, Tensor) and value.dim() else value


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """The result in the caller's `out`, which a kernel wrote directly unless its strides were unusual."""
    if out is None or out is result:
        return result
    with torch.inference_mode():
        return out.copy_(result)


def _select(score: Kernel, pick: Kernel, call: ScoreCall) -> None:
    for scores in score.run(call):
        pick.run(scores)


def _store_nothing(call: StoreCall) -> None:
    pass


def _select_nothing(call: ScoreCall) -> None:
    _fill(call.out, -1)


def _attend_to_nothing(call: AttendCall) -> None:
    _fill(call.out, 0)
    if call.lse is not None:
        _fill(call.lse, -torch.inf)


def _fill(out: Tensor, value: float) -> None:
    with torch.inference_mode():  # as a kernel does, write whatever autograd knows of the tensor
        out.fill_(value)


def _attention_result(call: AttendCall, out: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
    result = _deliver(call.out, out)
    return result if call.lse is None else (result, call.lse)
