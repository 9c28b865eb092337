"""A layer's calls for the models that extend DeepSeek-V3.2's rules.

Each is made of the usual calls, on views of the step and of the cache, and of the planner's small kernels around them.
As in prepared.py, all parts are validated and given their kernels before the first one runs.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..cache import Cache
from ..config import Config
from ..contract.tokens import Tokens
from ..devices.target import current
from ..errors import InputError, UnsupportedError
from ..inputs import arguments, overlaps
from ..ops import OPERATIONS, ExpandCall, JoinCall, Kernel, MaskCall, Problem, RankCall, TopkCall
from ..plan import Plan
from . import prepared, providers
from .validation import Layer, Rows, Setting

# The window's cache, and its own plan if it has its own table.
Window = Cache | tuple[Plan, Cache]


def with_own_scorer(choices: tuple[str, ...], config: Config, device: torch.device) -> tuple[str, ...]:
    """Vendors' scorers count on each token of a request seeing one key more than the last."""
    uneven = _is_uneven(config) and device.type != "cpu"
    pairs = zip(OPERATIONS, choices, strict=True)
    return tuple("native" if uneven and pair == ("score", "auto") else pair[1] for pair in pairs)


def run(setting: Setting, kind: type, *given: Any) -> Any:
    with current(setting.device):
        return kind(setting, *given).run()


class View(Layer):
    """A layer as its kernels see it: by DeepSeek-V3.2's rules, with a row and a key for each position."""

    def __init__(self, layer: Layer, cache: Cache, tokens: Tokens | None = None) -> None:
        vars(self).update(vars(layer), config=layer.config._basic(), cache=cache, tokens=tokens or layer.tokens)
        self._derived = tokens is not None

    def problem(self, dtype: torch.dtype | None, operation: str = "", **facts: Any) -> Problem:
        """The project's own kernels go by each token's facts alone. Any other must say that it does."""
        config, choice = self.setting.config, dict(zip(OPERATIONS, self.setting.choices, strict=True)).get(operation)
        if self._derived and choice and choice not in providers.MIXES:
            provider = providers.find(choice)
            own = provider is not None and (provider.native or provider is providers.REFERENCE)
            if provider not in providers.PROVIDERS or (operation == "score" and _is_uneven(config) and not own):
                facts["optional"] = ("derived",)
        return super().problem(dtype, **facts)

    def kernel(self, operation: str, dtype: torch.dtype | None, **facts: Any) -> Kernel:
        return self.setting.choose(operation, self.problem(dtype, operation, **facts))


class _Step:
    """A plan and a cache of an extended model, and their views."""

    def __init__(self, setting: Setting, plan: Plan, cache: Cache) -> None:
        self.layer, self.config, self.cache = Layer(setting, plan, cache), setting.config, cache
        assert plan._derived and plan._kernel.extensions
        self.derived, self.kernels = plan._derived, plan._kernel.extensions

    def rows(self, name: str, storing: bool = False) -> View:
        return self._view(name, "latent", self.config.stride > 1, storing)

    def keys(self, name: str, storing: bool = False) -> View:
        return self._view(name, "index", self.config.ratio > 1 or not storing, storing)

    def _view(self, name: str, field: str, counted: bool, storing: bool) -> View:
        if getattr(self.cache, field) is None:
            raise InputError(f"{name}: needs cache.{field}, but that is None")
        keys, cache = self.derived.keys, self.cache._view(field)
        return View(self.layer, cache, (keys.stored if storing else keys.scored) if keys and counted else None)


class Store:
    def __init__(self, setting: Setting, plan: Plan, cache: Cache, latent: Rows | None, index_k: Tensor | None) -> None:
        config = setting.config
        if config.window and isinstance(cache, Cache) and not cache.config.topk and cache.config.ratio == 1:
            self._parts = [prepared.Store(_window_view(setting, plan, cache), latent, index_k)]
            return
        step = _Step(setting, plan, cache)
        parts: list[tuple[View, Rows | None, Tensor | None]]
        parts = [(step.rows("latent", storing=True), latent, None)] if latent is not None else []
        if index_k is not None:
            keys = step.keys("index_k", storing=True)
            parts = [(keys, latent, index_k)] if step.config.pool == 1 else [*parts, (keys, None, index_k)]
        self._parts = [prepared.Store(*part) for part in parts]

    def run(self) -> None:
        for part in self._parts:
            part.run()


class Select:
    def __init__(self, setting: Setting, plan: Plan, cache: Cache, *given: Any) -> None:
        index_q, index_weights, out, within, blocks_out = given
        config = setting.config
        for name, blocks in (("within", within), ("blocks_out", blocks_out)):
            if blocks is not None and not config.blocks:
                raise InputError(f"{name}: needs a Config with candidate blocks, but its blocks is 0")
        if within is not None and blocks_out is not None:
            raise InputError("within, blocks_out: expected one of them, since a layer makes candidates or uses them")
        if not config.topk:
            raise InputError("index_q: a Config with topk=0 selects nothing. Pass None to attend as its picks")
        self._step = step = _Step(setting, plan, cache)
        view, expands = step.keys("index_q"), config.max_picks != config.topk
        self._select = select = prepared.Select(view, index_q, index_weights, None if expands else out)
        rows, inputs = len(select.call.out), {"index_q": index_q, "index_weights": index_weights}
        self._out, self._within, self._blocks_out = out, within, blocks_out
        self.picks = select.call.out
        if expands:
            if out is not None:
                step.layer._check_out(out, (rows, config.max_picks), torch.int32, **inputs)
            self.picks = _writable(out, self.picks, rows, config.max_picks)
        if within is not None:
            arguments.tensor("within", within, (rows, config.blocks), (torch.int32,), setting.device)
            if out is not None and overlaps.between(out, within):
                raise InputError("out: expected memory of its own, got some that within uses")
            self._within = within if within.stride(1) == 1 else within.contiguous()
        if blocks_out is not None:
            _check_blocks_out(step.layer, blocks_out, (rows, config.blocks), picks=out, **inputs)
            assert step.derived.keys
            self._blocks = _writable(blocks_out, self.picks, rows, config.blocks)
            counted = View(step.layer, view.cache, step.derived.keys.blocks)
            self._block_topk = counted.kernel("topk", index_q.dtype, width=config.blocks, packed=select.score.packs)

    def run(self) -> Tensor:
        step, config, call = self._step, self._step.config, self._select.call
        edits_scores = config.initial or self._within is not None or self._blocks_out is not None
        if edits_scores and call.num_tokens:
            for picking in self._select.score.run(call):
                self._pick(picking)
        else:
            self._select.run()
        if self._blocks_out is not None:
            if not call.num_tokens:
                prepared._fill(self._blocks, -1)
            prepared._deliver(self._blocks, self._blocks_out)
        if self.picks is not call.out and len(self.picks):
            rule: dict[str, Any] = {"pool": config.pool, "initial": config.initial, "local": config.local}
            where: dict[str, Any] = {"tokens": step.layer.tokens, "cache_slots": step.cache.num_slots}
            step.kernels.expand(ExpandCall(**where, scored=call.out, out=self.picks, **rule))
        return prepared._deliver(self.picks, self._out)

    def _pick(self, picking: TopkCall) -> None:
        kernels, config, keys = self._step.kernels, self._step.config, self._step.derived.keys
        if config.initial or self._within is not None:
            first = config.initial // config.pool
            kernels.mask(MaskCall(picking=picking, first=first, within=self._within, block_size=config.block_size))
        self._select.topk.run(picking)
        if self._blocks_out is not None:
            assert keys
            kernels.rank(RankCall(picking=picking, block_size=config.block_size))
            start = picking.first_token
            lengths, out = keys.blocks.visible[start:][: len(picking.lengths)], self._blocks[start:][: len(picking.out)]
            self._block_topk.run(dataclasses.replace(picking, tokens=keys.blocks, lengths=lengths, out=out))


class Attend:
    def __init__(self, setting: Setting, plan: Plan, cache: Cache, *given: Any) -> None:
        q, picks, sink, out, lse, window = given
        config = setting.config
        self._join: JoinCall | None = None
        if (window is not None) != (two_caches := _has_two_caches(config)):
            expected = f"the cache of the last {config.window} tokens' rows" if two_caches else "None for this Config"
            raise InputError(f"window: expected {expected}, got {arguments.describe(window)}")
        if picks is not None and not config.topk:
            raise InputError("picks: expected None, since a Config with topk=0 selects nothing")
        step = _Step(setting, plan, cache)
        view = step.rows("q")
        if not config.topk:
            every = step.derived.every_row
            picks = step.derived.window if every is None else every.expand(view.tokens.limits.max_tokens, -1)
        if window is None:
            self._main = prepared.Attend(view, q, picks, sink, out, lse)
        else:
            self._main = prepared.Attend(view, q, picks, None, out, True)
            self._prepare_window(step, plan, window, q, sink, lse)
        if isinstance(out, Tensor):
            step.layer._check_out(out, out.shape, out.dtype, sink=sink)

    def _prepare_window(self, step: _Step, plan: Plan, window: Window, q: Rows, sink: Any, lse: bool) -> None:
        setting, main, out = step.layer.setting, self._main.call, self._main.out
        own_plan, cache = window if isinstance(window, tuple) and len(window) == 2 else (plan, window)
        if not isinstance(own_plan, Plan) or not isinstance(cache, Cache):
            raise InputError(f"window: expected a Cache, or a (Plan, Cache) pair, got {arguments.describe(window)}")
        if cache is step.cache:
            raise InputError("window: expected a cache of its own, got the one that the picks are from")
        view = _window_view(setting, own_plan, cache)
        if view.num_tokens != step.layer.num_tokens:
            raise InputError(
                f"window: expected a plan of the same {step.layer.num_tokens} tokens, got {view.num_tokens}"
            )
        assert own_plan._derived and own_plan._derived.window is not None and main.lse is not None
        self._window = prepared.Attend(view, q, own_plan._derived.window, None, None, True)
        if out is not None:
            view._check_out(out, out.shape, out.dtype)
        if sink is not None:
            sink = arguments.tensor("sink", sink, (step.config.heads,), (torch.float32,), setting.device).contiguous()
        other, self._kernels = self._window.call, step.kernels
        if self._main.kernel is self._window.kernel and self._main.kernel.reads("window") and _are_alike(main, other):
            main.window = ops.Window(step.config.window, other.tokens, cache, step.layer.tokens, step.cache.num_slots)
            main.sink, main.lse, main.limit = sink, main.lse if lse else None, min(main.limit, other.limit)
            return
        assert other.lse is not None
        self._main.out, self._out = None, out  # the join comes before the result is delivered
        main.may_replace_out = other.may_replace_out = False
        parts = {"out": main.out, "out_lse": main.lse, "other": other.out, "other_lse": other.lse}
        sums = torch.empty_like(main.lse) if lse else None
        self._join = JoinCall(tokens=step.layer.tokens, cache_slots=step.cache.num_slots, sink=sink, lse=sums, **parts)

    def run(self) -> Any:
        if self._join is None:
            return self._main.run()[0]
        self._window.run()  # first, since the other may write over the queries
        self._main.run()
        if len(self._join.out):
            self._kernels.join(self._join)
        out = prepared._deliver(self._join.out, self._out)
        return out if self._join.lse is None else (out, self._join.lse)


class WholeLayer:
    def __init__(self, setting: Setting, plan: Plan, cache: Cache, *given: Any) -> None:
        q, latent, index_q, index_k, index_weights, *options = given
        if setting.config.window:
            raise InputError("config: a layer with a window takes store, select and attend as calls of their own")
        step = setting, plan, cache
        self._store, self._select = Store(*step, latent, index_k), Select(*step, index_q, index_weights, *[None] * 3)
        self._attend = Attend(*step, q, self._select.picks, *options, None)

    def run(self) -> Any:
        self._store.run()
        self._select.run()
        return self._attend.run()


class Calls(prepared.PreparedCalls):
    """Serves `store` and the whole layer, whose arguments are the usual ones. It remembers no call."""

    def __reduce__(self) -> tuple[type, tuple[Setting]]:
        return Calls, (self._setting,)

    def run(self, kind: prepared.Kind, plan: Plan, cache: Cache, *given: Any) -> Any:
        return run(self._setting, {prepared.Store: Store, prepared.WholeLayer: WholeLayer}[kind], plan, cache, *given)


def problems(setting: Setting, plan: Plan, cache: Cache) -> dict[str, Problem]:
    """What each operation's kernel is asked, for inputs of the cache's dtype."""
    step, config, dtype = _Step(setting, plan, cache), setting.config, cache.layout.dtype or torch.bfloat16
    stored = step.keys("", storing=True) if cache.latent is None else step.rows("", storing=True)
    found = {"plan": plan._problem, "store": stored.problem(dtype, "store")}
    if cache.index is not None and config.topk:
        keys = step.keys("")
        try:
            packed = keys.kernel("score", dtype).packs
        except UnsupportedError:
            packed = False
        found.update(
            score=keys.problem(dtype, "score"), topk=keys.problem(dtype, "topk", width=config.topk, packed=packed)
        )
    if cache.latent is not None:
        every = step.derived.every_row
        width = config.max_picks or (config.window if every is None else every.shape[1])
        found["attend"] = step.rows("").problem(dtype, "attend", width=width, lse=_has_two_caches(config))
    return found


def _window_view(setting: Setting, plan: Plan, cache: Cache) -> View:
    """Any plan with this window will do, whatever its other rules."""
    arguments.instance("plan", plan, Plan)
    if plan._problem.config is None or plan._problem.config.window != setting.config.window:
        raise InputError(f"window: expected a plan made for window={setting.config.window}")
    if cache.config.ratio != 1:
        raise InputError("window: expected a cache with a row for each token, as one made for config.sliding has")
    return View(Layer(setting._replace(config=setting.config.sliding), plan, cache, any_plan=True), cache)


def _are_alike(main: ops.AttendCall, window: ops.AttendCall) -> bool:
    """Whether the window is as `ops.Window` promises, beside picks that are not empty."""
    layouts = [(call.cache.layout.latent_format, call.cache.layout.fp8) for call in (main, window)]
    pages = window.cache.page_size, window.tokens.limits.page_size
    return (
        layouts[0] == layouts[1]
        and main.tokens.table.dtype == window.tokens.table.dtype
        and all(size % 2 == 0 for size in pages)
        and main.picks.shape[1] > 0
    )


def _has_two_caches(config: Config) -> bool:
    return config.window > 0 and (config.topk > 0 or config.stride > 1)


def _is_uneven(config: Config) -> bool:
    return config.ratio > 1 or config.local > 0


def _check_blocks_out(layer: Layer, blocks_out: Tensor, shape: tuple[int, int], **inputs: Tensor | None) -> None:
    try:
        layer._check_out(blocks_out, shape, torch.int32, **inputs)
    except InputError as error:
        raise InputError(f"blocks_{error}") from None


def _writable(given: Tensor | None, like: Tensor, *shape: int) -> Tensor:
    """The caller's tensor, if a kernel can write it."""
    return given if given is not None and given.stride(1) == 1 else like.new_empty(shape)
