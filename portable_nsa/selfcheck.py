"""A small comparison of a kernel with the reference, for GPUs on which the project has never run it."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cache import Cache
from .config import Config
from .errors import InputError
from .faults import FaultRecord
from .ops import AcceptCall, AttendCall, CommitCall, Kernel, PlanCall, Problem, ScoreCall, StoreCall, TopkCall
from .reference import formats, provider
from .target import Target
from .tokens import Schedule, Shape, Tokens

ATTENTION_TOLERANCE, FP8_ATTENTION_TOLERANCE, SCORE_TOLERANCE = 1e-2, 5e-2, 1e-3
BY_MODEL = ("store", "score", "attend", "commit")  # the operations that are compiled for a model's sizes

_ANY_MODEL = Config(heads=8, index_heads=32, scale=0.0625)
_MOST_PICKS = 2048
_WORKSPACE_BYTES = 64 << 20
_VOCABULARY = 9000  # long enough for the path that real vocabularies take
_FEW_PICKS = 200  # too few for a library to split, and several steps of a kernel's loop
_REQUESTS = 3
_PARENTS = [-1, 0, 0, 2]
# Latent format, index format and page size. The last is for kernels that read unshuffled keys only in pages of one.
_LAYOUTS = (("fp8", "fp8", 64), ("plain", "plain", 64), ("fp8_raw", "fp8_preshuffled", 64), ("fp8", "fp8", 1))


class _Kind(NamedTuple):
    """Of a step. Each kind may launch a kernel that was compiled apart from the others'."""

    new: int  # tokens of each request
    trees: bool = False


_CHAINS, _TREES = _Kind(len(_PARENTS)), _Kind(len(_PARENTS), trees=True)


class _Wrong(Exception):
    pass


def model(operation: str, config: Config | None) -> Config:
    """The sizes at which to check. Models that compile the same kernels get the same, and so share one check."""
    if config is None or operation not in BY_MODEL:
        return _ANY_MODEL
    return dataclasses.replace(config, topk=min(config.topk, _MOST_PICKS), scale=_ANY_MODEL.scale)


def failure(operation: str, kernel: Kernel, target: Target, config: Config, device: torch.device) -> str | None:
    """What went wrong, if anything did, on each cache format that the kernel takes."""
    try:
        with torch.no_grad(), _free_to_wait(device):
            for step in _steps(operation, kernel, target, config, device):
                _CHECKS[operation](step, kernel)
    except _Wrong as wrong:
        return str(wrong)
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel's, so it must not be remembered as one
    except Exception as error:  # compilers and vendor libraries fail in many ways, and each is reported
        return f"{type(error).__name__}: {error}"
    return None


def rounded_to_fp8(queries: Tensor, fp8: torch.dtype) -> Tensor:
    """What a kernel that `rounds_queries` attends with."""
    return formats.widen(formats.saturate(queries.float(), fp8), fp8).to(queries.dtype)


@contextlib.contextmanager
def _free_to_wait(device: torch.device) -> Iterator[None]:
    """A caller may have forbidden waiting for the device, which is no fault of a kernel's."""
    if mode := device.type == "cuda" and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


class _Step:
    """Two requests' `new` tokens, one past top-k and one short of it, and a padding request, over a full cache."""

    def __init__(
        self, config: Config, target: Target, device: torch.device, layout: tuple[str, str, int], kind: _Kind
    ) -> None:
        self.config, self.device, self.reference = config, device, provider.load(target)
        self._generator = torch.Generator().manual_seed(0)
        (latent_format, index_format, page), (new, trees) = layout, kind
        width, requests = -(-(config.topk + 400) // page), _REQUESTS
        self.kind, self.count = kind, requests * new
        stored: dict[str, Any] = {"page_size": page, "latent_format": latent_format, "index_format": index_format}
        stored["hadamard"] = config.index_dim.bit_count() == 1
        self.cache = Cache.allocate(config, width, fp8=target.fp8, device=device, **stored)
        orders = [torch.randperm(width, generator=self._generator, device="cpu") for _ in range(requests)]
        table, limits = torch.stack(orders).to(device, torch.int32), (requests, self.count)
        schedule = Schedule.fit(config, width * page, *limits, _WORKSPACE_BYTES, False)
        shape = Shape(*limits, page, width * page, table.dtype, trees, config.topk, _WORKSPACE_BYTES, schedule)
        self.tokens = Tokens.allocate(shape, table, FaultRecord(device))
        prefixes = torch.tensor([config.topk + 301, config.topk // 3, -1], dtype=torch.int32, device=device)
        parents = torch.tensor([_PARENTS] * requests, dtype=torch.int32, device=device) if trees else None
        self.planning = PlanCall(self.tokens, prefixes, new, 0, parents, 0, self.count, False)
        self.problem = Problem(target, config, shape, self.cache._layout, torch.bfloat16, width=config.topk)

    def fill(self) -> "_Step":
        config, slots = self.config, torch.arange(self.cache.num_slots, device=self.device)
        self.reference["plan"].run(self.planning)
        latent = (self.normal(len(slots), size) for size in (config.latent_dim, config.rope_dim))
        formats.write_latent(self.cache, slots, *latent)
        formats.write_index(self.cache, slots, self.normal(len(slots), config.index_dim))
        return self

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self.device, dtype)

    def unwritten(self, *shape: int) -> Tensor:
        return torch.full(shape, -7, dtype=torch.int32, device=self.device)


def _kinds(operation: str, target: Target) -> tuple[_Kind, ...]:
    return {
        "store": (_CHAINS,),
        "score": (_CHAINS, _TREES, _Kind(1), _Kind(2), _Kind(32)),  # a request's tokens size its matrix product
        "topk": (_CHAINS, _TREES, _Kind(target.units // _REQUESTS + 1)),  # the last has more rows than units
        "commit": (_TREES,),
    }.get(operation, (_CHAINS, _TREES))


def _steps(operation: str, kernel: Kernel, target: Target, config: Config, device: torch.device) -> Iterator[_Step]:
    """The first kind of step in each layout that the kernel takes, and each other kind in one."""
    kinds = _kinds(operation, target)
    taken: list[_Kind] = []
    for layout in _LAYOUTS if operation in BY_MODEL else _LAYOUTS[:1]:
        if layout[2] == 1 and taken.count(kinds[0]) == len(_LAYOUTS) - 1:
            return
        for kind in (kinds[0], *(kind for kind in kinds[1:] if kind not in taken)):
            try:
                step = _Step(config, target, device, layout, kind)
            except InputError:
                break  # the model's sizes rule this format out
            if not kernel.objections(step.problem):
                taken.append(kind)
                yield step.fill()


def _same(what: str, got: Tensor, expected: Tensor) -> None:
    if differing := int((got != expected).sum()):
        raise _Wrong(f"{differing} of {got.numel()} entries of {what} differ from the reference's")


def _same_outputs(step: _Step, kernel: Kernel, operation: str, call: Any, *outputs: str) -> None:
    expected = call._replace(**{name: getattr(call, name).clone() for name in outputs})
    kernel.run(call)
    step.reference[operation].run(expected)
    for name in outputs:
        _same(name, getattr(call, name), getattr(expected, name))


def _same_cache(step: _Step, kernel: Kernel, operation: str, call: StoreCall | CommitCall) -> None:
    expected = copy.deepcopy(step.cache)
    kernel.run(call)
    step.reference[operation].run(call._replace(cache=expected))
    layout = step.cache._layout
    for got, wanted in zip(step.cache._fields(), expected._fields(), strict=True):
        _same(f"a cache of '{layout.latent_format}' rows and '{layout.index_format}' keys", got, wanted)


def _plan(step: _Step, kernel: Kernel) -> None:
    tokens = Tokens.allocate(step.tokens.shape, step.tokens.table, step.tokens.record)
    kernel.run(step.planning._replace(tokens=tokens))
    for name, expected in vars(step.tokens).items():
        if isinstance(expected, Tensor) and name != "request_stops":
            _same(name, getattr(tokens, name), expected)


def _store(step: _Step, kernel: Kernel) -> None:
    sizes = step.config.latent_dim, step.config.rope_dim, step.config.index_dim
    rows = (step.normal(step.count, size) for size in sizes)
    _same_cache(step, kernel, "store", StoreCall(step.tokens, step.cache, step.count, *rows))


def _commit(step: _Step, kernel: Kernel) -> None:
    path = torch.tensor([[0, 2, 3, -1]] * _REQUESTS, dtype=torch.int32, device=step.device)
    _same_cache(step, kernel, "commit", CommitCall(step.tokens, step.cache, path))


def _score(step: _Step, kernel: Kernel) -> None:
    """The reference picks from the kernel's scores. What it picks must be the best by its own scores."""
    config, scored = step.config, slice(step.kind.new)
    queries = step.normal(step.count, config.index_heads, config.index_dim)
    weights = step.normal(step.count, config.index_heads, dtype=torch.float32)
    call = ScoreCall(step.tokens, step.cache, queries, weights, step.unwritten(step.count, config.topk))
    for scores in kernel.run(call):
        step.reference["topk"].run(scores)
    right = next(step.reference["score"].run(call)).scores[scored]
    best, picks = right.topk(config.topk).values, call.out[scored].long()
    got = right.gather(1, picks.clamp(0, right.shape[1] - 1)).masked_fill(picks < 0, -torch.inf)
    largest = right.nan_to_num(neginf=0).abs().amax(1, keepdim=True)
    if not (got >= best[:, -1:] - SCORE_TOLERANCE * largest).all():
        raise _Wrong(
            f"its scores of '{step.cache._layout.index_format}' keys pick other positions than the reference's"
        )


def _topk(step: _Step, kernel: Kernel) -> None:
    tokens, k = step.tokens, step.config.topk
    if step.kind == _CHAINS:
        lengths = torch.tensor([9 * k, k + 1, k // 2, 0], dtype=torch.int32, device=step.device)
        scores = step.normal(len(lengths), 9 * k).float()  # bf16 values, so that some are tied at the cut
        scores[:, ::97] = torch.nan
        _same_outputs(step, kernel, "topk", TopkCall(scores, lengths, step.unwritten(len(lengths), k)), "out")
    packed = not kernel.objections(step.problem._replace(packed=True))
    scores = step.normal(*((tokens.shape.schedule.scratch,) if packed else (step.count, tokens.shape.capacity))).float()
    call = TopkCall(scores, tokens.visible, step.unwritten(step.count, k), tokens, step.cache.num_slots)
    _same_outputs(step, kernel, "topk", call._replace(pass_index=0 if packed else None), "out")


def _attend(step: _Step, kernel: Kernel) -> None:
    """With its picks split among programs, as in a small batch, and then whole, as in a large one."""
    config, layout = step.config, step.cache._layout
    q = step.normal(step.count, config.heads, config.latent_dim + config.rope_dim)
    q = rounded_to_fp8(q, layout.fp8) if kernel.rounds_queries else q
    picks = step.normal(step.count, config.topk + 300, dtype=torch.float32).argsort()[:, : config.topk].int()
    nope, rope = q.split([config.latent_dim, config.rope_dim], 2)
    sink = lse = None
    if step.kind.trees and not kernel.objections(step.problem._replace(sink=True, lse=True)):
        sink = 6 + step.normal(config.heads, dtype=torch.float32)  # near the lse, so that it matters
        lse = sink.new_empty(q.shape[:2])
    out = q.new_empty(nope.shape)
    call = AttendCall(step.tokens, step.cache, step.count, nope, rope, picks, config.scale, sink, out, lse, False)
    _close_attention(step, kernel, call)
    invariant = not kernel.objections(step.problem._replace(batch_invariant=True))
    _close_attention(step, kernel, call._replace(picks=picks[:, :_FEW_PICKS], batch_invariant=invariant))


def _close_attention(step: _Step, kernel: Kernel, call: AttendCall) -> None:
    expected = call._replace(out=call.out.fill_(torch.nan).float())
    if call.lse is not None:
        expected = expected._replace(lse=call.lse.fill_(torch.nan).clone())
    kernel.run(call)
    step.reference["attend"].run(expected)
    errors, sizes = (values.flatten(1).norm(dim=1) for values in (call.out - expected.out, expected.out))
    tolerance = FP8_ATTENTION_TOLERANCE if kernel.rounds_queries else ATTENTION_TOLERANCE
    rows = f"over '{step.cache._layout.latent_format}' rows"
    if (wrong := ~(errors <= tolerance * sizes)).any():
        raise _Wrong(f"{rows} its relative error is {float((errors / sizes)[wrong][0]):.3g}; the limit is {tolerance}")
    if call.lse is not None and expected.lse is not None and not call.lse.allclose(expected.lse, 0, tolerance):
        raise _Wrong(f"{rows} its lse is more than {tolerance} from the reference's")


def _accept(step: _Step, kernel: Kernel) -> None:
    """One greedy request, one sampled, and one sampled under top-k and top-p. Then all three greedy."""
    logits = 4 * step.normal(_REQUESTS, len(_PARENTS), _VOCABULARY, dtype=torch.float32)
    drafts = logits.argmax(2).roll(1, 1)
    if step.kind.trees:
        drafts[:, 1:3] = drafts[:, 1:3].flip(1)  # so that the root's second child is the likely one
    planned = (step.tokens.parents, step.tokens.slots) if step.kind.trees else (None, None)
    uniforms = step.normal(*drafts.shape, dtype=torch.float32).sigmoid() / 2
    temperature, top_p = torch.tensor([[0, 1, 0.7], [1, 1, 0.9]], dtype=torch.float32, device=step.device)
    mixed = temperature, torch.tensor([0, 0, 50], device=step.device), top_p, None, uniforms
    greedy: tuple[Any, ...] = 0.0, 0, 1.0, None, None
    for sampling in (mixed, greedy):
        tokens, counts, path = (step.unwritten(*shape).long() for shape in (drafts.shape, (_REQUESTS,), drafts.shape))
        call = AcceptCall._make((drafts, logits, *planned, *sampling, None, len(_PARENTS), tokens, counts, path, None))
        _same_outputs(step, kernel, "accept", call, "tokens", "counts", "path")


_CHECKS: dict[str, Callable[[_Step, Kernel], None]] = {
    "plan": _plan,
    "store": _store,
    "score": _score,
    "topk": _topk,
    "attend": _attend,
    "accept": _accept,
    "commit": _commit,
}
