"""The interface: plan once a step, then store, select and attend once a layer."""

import types
from typing import Any, Literal, Protocol, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .batch import Batch
from .cache import Cache
from .config import Config
from .contract.faults import FaultRecord
from .devices import target
from .devices.target import capturing, current
from .errors import CapacityError, InputError, UnsupportedError
from .inputs import arguments, handles
from .ops import CommitCall, Problem, TopkCall
from .plan import Plan
from .runtime import dispatch, extended, operators, pooling, sharing
from .runtime.extended import Window
from .runtime.prepared import Attend, PreparedCalls, Select, Store, WholeLayer
from .runtime.validation import Layer, Rows, Setting


class _Accepted(Protocol):
    @property
    def path(self) -> Tensor: ...


class SparseAttention(arguments.Fixed, handles.Owner):
    """DeepSeek Sparse Attention on one device. It holds nothing of a step, so one object serves all layers.

    `kernels` is "auto", "native", "portable", "reference", a provider's name, or a dict of those by operation.
    With `batch_invariant`, a token's bits do not depend on the rest of its batch.
    `workspace_bytes` bounds the scratch that holds scores.
    `reserved_units` multiprocessors are left to whatever runs beside the layer, such as an engine's communication.
    """

    def __init__(
        self,
        config: Config,
        *,
        device: torch.device | str | None = None,
        kernels: dispatch.Choice = "auto",
        batch_invariant: bool = False,
        workspace_bytes: int = 256 << 20,
        reserved_units: int = 0,
    ) -> None:
        arguments.instance("config", config, Config)
        arguments.one_of("batch_invariant", batch_invariant, (True, False))
        self.config, self.device = config, arguments.resolve_device(device)
        card = target.of(self.device)
        units = card.units - arguments.integer("reserved_units", reserved_units, 0, card.units - 1)
        problem = Problem(card._replace(units=units), config, batch_invariant=batch_invariant)
        choices = extended.with_own_scorer(dispatch.normalise(kernels), config, self.device)
        self._setting = Setting(config, self.device, problem, choices)
        self._workspace_bytes = arguments.integer("workspace_bytes", workspace_bytes, 1)
        self._extended = bool(config._extensions())
        self._calls = (extended.Calls if self._extended else PreparedCalls)(self._setting)
        self._take_handle()
        with current(self.device):
            self._faults = FaultRecord(self.device)
            dispatch.set_up(self._setting.choices, problem.target, config)

    @handles.untraced
    def plan(self, batch: Batch, *, max_requests: int | None = None, max_tokens: int | None = None) -> Plan:
        """The metadata of `batch`, for all layers. The limits bound later updates, and default to this batch's.

        It first raises, without waiting, any fault that the device has reported for an earlier plan.
        """
        arguments.instance("batch", batch, Batch)
        if batch._table.device != self.device:
            raise InputError(f"table: expected a tensor on {self.device}, got {arguments.describe(batch._table)}")
        requests = batch.num_requests if max_requests is None else arguments.size("max_requests", max_requests, 0)
        tokens = batch.num_tokens if max_tokens is None else arguments.integer("max_tokens", max_tokens, 0)
        setting, sizes = self._setting, (requests, tokens, self._workspace_bytes)
        uniform = batch._drafts is not None and tokens == batch._drafts * requests
        return Plan(batch, setting.problem, setting.choose, *sizes, self._faults, uniform)

    def pool_state(self, rows: int, width: int, *, num_draft_tokens: int = 1) -> Tensor:
        """An empty state for one `pool` of one layer, with a table of `rows` rows and `values` of this `width`."""
        return pooling.new_state(self._setting, rows, width, num_draft_tokens)

    def pool(self, plan: Plan, state: Tensor, values: Tensor, gates: Tensor, bias: Tensor | None = None) -> Tensor:
        """[T, D]: for each token that finishes a group, `sum_i softmax_i(gates + bias) * values`, and 0 for the others.

        `values` and `gates` are [T, D], or with overlap [T, 2D]. `bias` has such a row for each place in a group.
        """
        if is_compiling():
            return operators.pool(self, plan, state, values, gates, bias)
        return extended.run(self._setting, pooling.Pool, plan, state, values, gates, bias)

    def store(self, plan: Plan, cache: Cache, latent: Rows | None, index_k: Tensor | None) -> None:
        """Writes the step's latent rows ([T, 576], or a (nope, rope) pair) and index keys. Either may be None."""
        if is_compiling():
            return operators.store(self, plan, cache, latent, index_k)
        self._calls.run(Store, plan, cache, latent, index_k)

    def select(
        self,
        plan: Plan,
        cache: Cache,
        index_q: Tensor,
        index_weights: Tensor,
        *,
        out: Tensor | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        within: Tensor | None = None,
        blocks_out: Tensor | None = None,
    ) -> Tensor:
        """int32 [T, max_picks]: each token's best positions in its request, valid ones first, then -1.

        The ranks of `group`, which hold the same inputs, each select for a share of the tokens, and all get every pick.
        One layer writes its candidate blocks to `blocks_out` (int32 [T, blocks]), and later ones select `within` them.
        """
        if group is None:
            given = plan, cache, index_q, index_weights, out, within, blocks_out
            return operators.select(self, *given) if is_compiling() else self._select(*given)
        if self._extended or within is not None or blocks_out is not None:
            raise UnsupportedError("group: ranks share only a selection by DeepSeek-V3.2's rules")
        return sharing.select(self._setting, self._calls, plan, cache, index_q, index_weights, out, group)

    def _select(self, *given: Any) -> Tensor:
        *usual, within, blocks_out = given
        if self._extended or within is not None or blocks_out is not None:
            return extended.run(self._setting, extended.Select, *given)
        return self._calls.run(Select, *usual)

    @overload
    def attend(
        self,
        plan: Plan,
        cache: Cache,
        q: Rows,
        picks: Tensor | None,
        *,
        window: Window | None = None,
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
        picks: Tensor | None,
        *,
        window: Window | None = None,
        sink: Tensor | None = None,
        out: Tensor | None = None,
        return_lse: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...

    def attend(
        self,
        plan: Plan,
        cache: Cache,
        q: Rows,
        picks: Tensor | None,
        *,
        window: Window | None = None,
        sink: Tensor | None = None,
        out: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """[T, H, 512]: attention of `q` ([T, H, 576], or a pair) over the picks that each token may see.

        `sink` (fp32 [H]) adds `exp(sink)` to the denominator. The lse is fp32 [T, H], natural log, without the sink.
        `window` is the cache of the latest tokens' own rows, where the config has both a window and other rows.
        """
        given = plan, cache, q, picks, sink, out, bool(return_lse), window
        return operators.attend(self, *given) if is_compiling() else self._attend(*given)

    def _attend(self, *given: Any) -> Any:
        *usual, window = given
        if self._extended or window is not None:
            return extended.run(self._setting, extended.Attend, *given)
        return self._calls.run(Attend, *usual)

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
        inputs = q, latent, index_q, index_k, index_weights
        if is_compiling():
            return operators.layer(self, plan, cache, *inputs, sink, out, bool(return_lse))
        return self._calls.run(WholeLayer, plan, cache, *inputs, sink, out, bool(return_lse))

    def commit(self, plan: Plan, cache: Cache, result: _Accepted) -> None:
        """Moves the rows of a tree's accepted path to prefix, prefix + 1, ... A chain's are already there."""
        if is_compiling():
            return operators.commit(self, plan, cache, result)
        self._commit(plan, cache, result)

    def _commit(self, plan: Plan, cache: Cache, result: _Accepted) -> None:
        layer = Layer(self._setting, plan, cache)
        tokens = layer.tokens
        if not hasattr(result, "path"):
            raise InputError(f"result: expected what accept returned, got {arguments.describe(result)}")
        if not tokens.limits.trees:
            return
        shape = None, plan._batch._drafts
        path = arguments.tensor("result.path", result.path, shape, arguments.INTEGER_DTYPES, self.device)
        if path.shape[0] < plan._batch.num_requests:
            raise InputError(f"result: expected the plan's {plan._batch.num_requests} requests, got {path.shape[0]}")
        plan._batch._refuse_whole_step("result", path.numel(), tokens.limits.max_tokens)
        kernel = layer.kernel("commit", None)
        if path.numel() and tokens.limits.max_tokens:
            with current(self.device):
                if plan._batch.num_tokens:
                    cache._commits.admit(path, plan._updated_at, bool(plan._captured), capturing(self.device))
                kernel.run(CommitCall(tokens=tokens, cache=cache, path=path.contiguous()))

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
        window: Window | None = None,
        sink: Tensor | None = None,
        return_lse: bool = False,
    ) -> None:
        """Compiles and loads each kernel that a layer can need with inputs like these, for any number of their rows.

        It writes to neither the plan nor the cache. `index_q` is None for a layer that reuses a selection.
        """
        shape = Layer(self._setting, plan, cache).tokens.limits
        idle = self._idle(plan)
        rows = Layer(self._setting, idle, cache).parts("q", q, (self.config.heads,))[2]
        if isinstance(window, tuple) and len(window) == 2 and isinstance(window[0], Plan):
            window = self._idle(window[0], self.config.sliding), window[1]
        while rows:
            inputs = [_first(each, rows) for each in (q, latent, index_q, index_k, index_weights)]
            self._each_call(idle, cache, rows, inputs, window, sink=sink, return_lse=return_lse)
            rows = rows * 7 // 8  # finer than any kernel's buckets
        for dtype in arguments.INTEGER_DTYPES if shape.trees else ():
            path = torch.full((1, plan._batch._drafts or 1), -1, dtype=dtype, device=self.device)
            self.commit(idle, cache, types.SimpleNamespace(path=path))

    def _each_call(
        self, plan: Plan, cache: Cache, rows: int, inputs: list[Any], window: Window | None, **options: Any
    ) -> None:
        """All that a layer can call with these inputs."""
        config, (q, latent, index_q, index_k, index_weights) = self.config, inputs
        picks, blocks = (plan.slots.new_full((rows, width), -1) for width in (config.max_picks, config.blocks))
        if index_q is not None or index_weights is not None:
            self.select(plan, cache, index_q, index_weights)
            if config.blocks:
                self.select(plan, cache, index_q, index_weights, blocks_out=blocks)
                self.select(plan, cache, index_q, index_weights, within=blocks)
        self.store(plan, cache, latent, index_k)
        self.attend(plan, cache, q, picks if config.topk else None, window=window, **options)
        if window is not None:
            own_plan, own_cache = window if isinstance(window, tuple) else (plan, window)
            row: Any = q[:, 0] if isinstance(q, Tensor) else [None if part is None else part[:, 0] for part in q]
            self.store(own_plan, own_cache, row, None)

    def _idle(self, plan: Plan, config: Config | None = None) -> Plan:
        """A plan with the same limits, for an empty batch, all of which is padding."""
        limits, problem = plan._tokens.limits, self._setting.problem._replace(config=config or self.config)
        sizes = limits.max_requests, limits.max_tokens, self._workspace_bytes
        return Plan(plan._batch.split(at=0)[0], problem, self._setting.choose, *sizes, self._faults, limits.uniform)

    def explain(self, plan: Plan, cache: Cache) -> str:
        """Which provider serves each operation, and why each other one does not."""
        with current(self.device):
            problems = self._problems(plan, cache).items()
            return "\n".join(
                dispatch.explain(operation, self._setting.choices, problem) for operation, problem in problems
            )

    def _problems(self, plan: Plan, cache: Cache) -> dict[str, Problem]:
        """The operations that this plan and cache can need, for inputs of the cache's dtype."""
        if self._extended:
            return extended.problems(self._setting, plan, cache)
        layer = Layer(self._setting, plan, cache)
        dtype, width = cache.layout.dtype or torch.bfloat16, self.config.topk
        problems = {"plan": plan._problem, "store": layer.problem(dtype)}
        if cache.index is not None:
            try:
                packed = layer.kernel("score", dtype).packs
            except UnsupportedError:
                packed = False
            problems.update(score=layer.problem(dtype), topk=layer.problem(dtype, width=width, packed=packed))
        if cache.latent is not None:
            problems["attend"] = layer.problem(dtype, width=width)
        return problems | ({"commit": layer.problem(None)} if layer.tokens.limits.trees else {})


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
        counts = arguments.on_device("lengths", counts, device).contiguous()
        kernel.run(TopkCall(scores=scores, lengths=counts, out=out))
        return out


def _first(value: Any, rows: int) -> Any:
    """The first rows of a tensor, or of each of a pair. Anything else is left for the call to refuse."""
    if isinstance(value, tuple | list):
        return tuple(_first(part, rows) for part in value)
    return value[:rows] if isinstance(value, Tensor) and value.dim() else value
