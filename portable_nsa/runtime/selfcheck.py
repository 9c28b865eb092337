"""A small comparison of a kernel with the reference, for GPUs on which the project has never run it."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cache import Cache
from ..config import Config
from ..contract.faults import FaultRecord
from ..contract.schedule import PlanLimits, Schedule
from ..contract.tokens import Tokens
from ..devices.target import Target
from ..errors import InputError
from ..ops import (
    AcceptCall,
    AttendCall,
    CommitCall,
    Kernel,
    PlanCall,
    Problem,
    Relaunch,
    ScoreCall,
    StoreCall,
    TopkCall,
    address,
    read_by,
)
from ..reference import compare, formats, provider
from ..reference.compare import Mismatch
from . import selfcheck_extensions

NOTHING_COMPARED = "its self-check found no call to compare it on"
BY_MODEL = ("store", "score", "attend", "commit")  # the operations that are compiled for a model's sizes

_ANY_MODEL = Config(heads=8, index_heads=32, scale=0.0625)
_ANY_EXTENDED_MODEL = replace(_ANY_MODEL, window=1)  # for which a planner's small kernels are checked too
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
    slot_table: bool = False
    optional: tuple[str, ...] = ()  # as in Problem


_CHAINS, _TREES = _Kind(len(_PARENTS)), _Kind(len(_PARENTS), trees=True)
_SLOTS = _CHAINS._replace(slot_table=True)
_OPTIONS = _CHAINS._replace(optional=("min_p", "seeds", "new_lens"))


def model(operation: str, config: Config | None) -> Config:
    """The sizes at which to check. Models that compile the same kernels get the same, and so share one check."""
    if config is not None and operation == "plan" and config._extensions():
        return _ANY_EXTENDED_MODEL
    if config is None or operation not in BY_MODEL:
        return _ANY_MODEL
    config = config._basic()
    return replace(config, topk=min(config.topk, _MOST_PICKS), scale=_ANY_MODEL.scale)


def failure(operation: str, kernel: Kernel, target: Target, config: Config, device: torch.device) -> str | None:
    """What went wrong, if anything did, on each cache format that the kernel takes and in each way that it serves."""
    try:
        with torch.no_grad(), _free_to_wait(device):
            for dtype in (torch.bfloat16, torch.float16):
                compared = False
                for trial in _trials(operation, kernel, Problem(target, config, dtype=dtype), device):
                    _check_each_way(operation, trial, kernel)
                    compared = True
                if compared:
                    return None
    except Mismatch as wrong:
        return str(wrong)
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel's, so it must not be remembered as one
    except Exception as error:  # compilers and vendor libraries fail in many ways, and each is reported
        return f"{type(error).__name__}: {error}"
    return NOTHING_COMPARED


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


class _Trial:
    """Two requests' `new` tokens, one past top-k and one short of it, and a padding request, over a full cache."""

    def __init__(self, problem: Problem, device: torch.device, layout: tuple[str, str, int], kind: _Kind) -> None:
        config, target, dtype = problem.config, problem.target, problem.dtype
        assert config and dtype
        self.config, self.device, self.dtype, self.reference = config, device, dtype, provider.load(target)
        self._generator = torch.Generator().manual_seed(0)
        (latent_format, index_format, page), (new, trees, slot_table, optional) = layout, kind
        width, requests = -(-(config.topk + 400) // page), _REQUESTS
        self.kind, self.count = kind, requests * new
        stored: dict[str, Any] = {"page_size": page, "latent_format": latent_format, "index_format": index_format}
        stored["hadamard"] = config.index_dim.bit_count() == 1
        self.cache = Cache.allocate(config, width, dtype=dtype, fp8=target.fp8, device=device, **stored)
        orders = [torch.randperm(width, generator=self._generator, device="cpu") for _ in range(requests)]
        table, limits = torch.stack(orders).to(device, torch.int32), (requests, self.count)
        if slot_table:
            table = (table[..., None] * page + torch.arange(page, dtype=torch.int32, device=device)).flatten(1)
            width, page = width * page, 1
        schedule = Schedule.fit(config, width * page, *limits, _WORKSPACE_BYTES, invariant=False, uniform=True)
        shape = PlanLimits(
            *limits, page, width * page, table.dtype, trees, True, config.topk, _WORKSPACE_BYTES, schedule
        )
        self.tokens = Tokens.allocate(shape, table, FaultRecord(device))
        prefixes = torch.tensor([config.topk + 301, config.topk // 3, -1], dtype=torch.int32, device=device)
        parents = torch.tensor([_PARENTS] * requests, dtype=torch.int32, device=device) if trees else None
        whole: dict[str, Any] = {"rows": 0, "skipped": 0, "num_tokens": self.count, "ends_early": False}
        self.planning = PlanCall(tokens=self.tokens, prefix_lens=prefixes, new_lens=new, parents=parents, **whole)
        self.problem = problem._replace(
            plan=shape, cache=self.cache.layout, width=config.topk, placement=self.cache.placement
        )
        self.problem = self.problem._replace(power_of_two_scales=True, optional=optional)
        self.layer: dict[str, Any] = {"tokens": self.tokens, "cache": self.cache}

    def fill(self) -> "_Trial":
        config, slots = self.config, torch.arange(self.cache.num_slots, device=self.device)
        self.reference["plan"].run(self.planning)
        latent = (self.normal(len(slots), size) for size in (config.latent_dim, config.rope_dim))
        formats.write_latent(self.cache, slots, *latent)
        formats.write_index(self.cache, slots, self.normal(len(slots), config.index_dim))
        return self

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, dtype or self.dtype)

    def unwritten(self, *shape: int) -> Tensor:
        return torch.full(shape, -7, dtype=torch.int32, device=self.device)


def _kinds(operation: str, target: Target) -> tuple[_Kind, ...]:
    prefill = (_Kind(64),) if target.vendor == "cuda" else ()  # FlashMLA widens the rows, and takes another kernel
    return {
        "store": (_CHAINS,),
        "score": (_CHAINS, _TREES, _SLOTS, _Kind(1), _Kind(2), _Kind(32)),  # a request's tokens size its product
        "topk": (_CHAINS, _TREES, _Kind(target.units // _REQUESTS + 1)),  # the last has more rows than units
        "attend": (_CHAINS, _TREES, _SLOTS, *prefill),
        "commit": (_TREES,),
        "accept": (_CHAINS, _TREES, _OPTIONS),
    }.get(operation, (_CHAINS, _TREES, _SLOTS))


def _trials(operation: str, kernel: Kernel, problem: Problem, device: torch.device) -> Iterator[_Trial]:
    """The first kind of step in each layout that the kernel takes, and each other kind in one."""
    kinds = _kinds(operation, problem.target)
    taken: list[_Kind] = []
    for layout in _LAYOUTS if operation in BY_MODEL else _LAYOUTS[:1]:
        if layout[2] == 1 and taken.count(kinds[0]) == len(_LAYOUTS) - 1:
            return
        for kind in (kinds[0], *(kind for kind in kinds[1:] if kind not in taken)):
            try:
                trial = _Trial(problem, device, layout, kind)
            except InputError:
                break  # the model's sizes rule this format out
            if not kernel.refusals(operation, trial.problem):
                taken.append(kind)
                yield trial.fill()


def _check_each_way(operation: str, trial: _Trial, kernel: Kernel) -> None:
    """As a step's first layer calls it and, if it can be relaunched, as the later ones do. Fused selection too."""
    fused = [kernel.select] if operation == "score" and kernel.select else []
    for run in (kernel.run, *fused):
        way = _Way(run)
        _CHECKS[operation](trial, replace(kernel, run=way))
        if way.relaunches:
            _CHECKS[operation](trial, replace(kernel, run=way.relaunched))


class _Way:
    def __init__(self, run: Callable[[Any], Any]) -> None:
        self._run, self.relaunches, self.reads = run, False, read_by(run)

    def __call__(self, call: Any) -> Any:
        result = self._run(call)
        self.relaunches = isinstance(result, Relaunch)
        return None if self.relaunches else result

    def relaunched(self, call: Any) -> None:
        """Serves the call by relaunching an earlier one, which had other tensors."""
        tensors = {each.name: getattr(call, each.name) for each in fields(call) if each.type in (Tensor, Tensor | None)}
        others = {
            name: t.new_empty_strided(t.shape, t.stride()).zero_() for name, t in tensors.items() if t is not None
        }
        earlier = self._run(replace(call, cache=copy.deepcopy(call.cache), **others))
        earlier.launch(call.tokens, call.cache, *map(address, tensors.values()))


def _same(what: str, got: Tensor, expected: Tensor) -> None:
    if differing := int((got != expected).sum()):
        raise Mismatch(f"{differing} of {got.numel()} entries of {what} differ from the reference's")


def _same_outputs(trial: _Trial, kernel: Kernel, operation: str, call: Any, *outputs: str) -> None:
    expected = replace(call, **{name: getattr(call, name).clone() for name in outputs})
    kernel.run(call)
    trial.reference[operation].run(expected)
    for name in outputs:
        _same(name, getattr(call, name), getattr(expected, name))


def _same_cache(trial: _Trial, kernel: Kernel, operation: str, call: StoreCall | CommitCall) -> None:
    expected = copy.deepcopy(trial.cache)
    kernel.run(call)
    trial.reference[operation].run(replace(call, cache=expected))
    layout = trial.cache.layout
    for got, wanted in zip(trial.cache._fields(), expected._fields(), strict=True):
        _same(f"a cache of '{layout.latent_format}' rows and '{layout.index_format}' keys", got, wanted)


def _plan(trial: _Trial, kernel: Kernel) -> None:
    tokens = Tokens.allocate(trial.tokens.limits, trial.tokens.table, trial.tokens.record)
    kernel.run(replace(trial.planning, tokens=tokens))
    for name, expected in vars(trial.tokens).items():
        if isinstance(expected, Tensor) and name != "request_stops":
            _same(name, getattr(tokens, name), expected)
    if trial.config.window and trial.kind == _CHAINS:
        reference = trial.reference["plan"].extensions
        assert kernel.extensions and reference
        selfcheck_extensions.compare(kernel.extensions, reference, trial.planning)


def _store(trial: _Trial, kernel: Kernel) -> None:
    sizes = trial.config.latent_dim, trial.config.rope_dim, trial.config.index_dim
    nope, rope, keys = (trial.normal(trial.count, size) for size in sizes)
    _same_cache(trial, kernel, "store", StoreCall(**trial.layer, limit=trial.count, nope=nope, rope=rope, index_k=keys))


def _commit(trial: _Trial, kernel: Kernel) -> None:
    path = torch.tensor([[0, 2, 3, -1]] * _REQUESTS, dtype=torch.int32, device=trial.device)
    _same_cache(trial, kernel, "commit", CommitCall(**trial.layer, path=path))


def _score(trial: _Trial, kernel: Kernel) -> None:
    """The reference picks from the kernel's scores. What it picks must be the best by its own scores."""
    config, scored = trial.config, slice(trial.kind.new)
    queries = trial.normal(trial.count, config.index_heads, config.index_dim)
    weights = trial.normal(trial.count, config.index_heads, dtype=torch.float32)
    call = ScoreCall(**trial.layer, index_q=queries, weights=weights, out=trial.unwritten(trial.count, config.topk))
    for scores in kernel.run(call) or ():
        trial.reference["topk"].run(scores)
    right = next(trial.reference["score"].run(call)).scores[scored]
    picks = call.out[scored].long().clamp(-1, right.shape[1] - 1)
    picked = torch.zeros(len(right), right.shape[1] + 1, dtype=torch.bool, device=trial.device).scatter_(
        1, picks + 1, True
    )
    errors = compare.cut_errors(right, picked[:, 1:], config.topk)
    if not ((errors <= compare.SCORE_TOLERANCE).all() and (picked[:, 1:].sum(1) == config.topk).all()):
        raise Mismatch(
            f"its scores of '{trial.cache.layout.index_format}' keys pick other positions than the reference's"
        )


def _topk(trial: _Trial, kernel: Kernel) -> None:
    tokens, k = trial.tokens, trial.config.topk
    if trial.kind == _CHAINS:
        lengths = torch.tensor([9 * k, k + 1, k // 2, 0], dtype=torch.int32, device=trial.device)
        scores = trial.normal(len(lengths), 9 * k).float()  # bf16 values, so that some are tied at the cut
        scores[:, ::97] = torch.nan
        _same_outputs(trial, kernel, "topk", TopkCall(scores=scores, lengths=lengths, out=trial.unwritten(4, k)), "out")
    packed = not kernel.objections(trial.problem._replace(packed=True))
    scores = trial.normal(
        *((tokens.limits.schedule.scratch,) if packed else (trial.count, tokens.limits.capacity))
    ).float()
    out = trial.unwritten(trial.count, k)
    call = TopkCall(scores=scores, lengths=tokens.visible, out=out, tokens=tokens, cache_slots=trial.cache.num_slots)
    _same_outputs(trial, kernel, "topk", replace(call, pass_index=0 if packed else None), "out")


def _attend(trial: _Trial, kernel: Kernel) -> None:
    """With its picks split among programs, as in a small batch, and then whole, as in a large one."""
    config, layout = trial.config, trial.cache.layout
    q = trial.normal(trial.count, config.heads, config.latent_dim + config.rope_dim)
    q = rounded_to_fp8(q, layout.fp8) if kernel.rounds_queries else q
    picks = trial.normal(trial.count, config.topk + 300, dtype=torch.float32).argsort()[:, : config.topk].int()
    nope, rope = q.split([config.latent_dim, config.rope_dim], 2)
    sink = lse = None
    if trial.kind.trees and not kernel.objections(trial.problem._replace(sink=True, lse=True)):
        sink = 6 + trial.normal(config.heads, dtype=torch.float32)  # near the lse, so that it matters
        lse = sink.new_empty(q.shape[:2])
    inputs: dict[str, Any] = {"q_nope": nope, "q_rope": rope, "picks": picks, "scale": config.scale, "sink": sink}
    call = AttendCall(
        **trial.layer, **inputs, limit=trial.count, out=q.new_empty(nope.shape), lse=lse, batch_invariant=False
    )
    _close_attention(trial, kernel, replace(call, may_replace_out=kernel.reads("may_replace_out")))
    invariant = not kernel.objections(trial.problem._replace(batch_invariant=True))
    _close_attention(trial, kernel, replace(call, picks=picks[:, :_FEW_PICKS], batch_invariant=invariant))


def _close_attention(trial: _Trial, kernel: Kernel, call: AttendCall) -> None:
    expected = replace(call, out=call.out.fill_(torch.nan).float())
    if call.lse is not None:
        expected = replace(expected, lse=call.lse.fill_(torch.nan).clone())
    kernel.run(call)
    trial.reference["attend"].run(expected)
    errors = compare.relative_errors(call.out, expected.out)
    tolerance = compare.FP8_ATTENTION_TOLERANCE if kernel.rounds_queries else compare.ATTENTION_TOLERANCE
    rows = f"over '{trial.cache.layout.latent_format}' rows"
    if (wrong := ~(errors <= tolerance)).any():
        raise Mismatch(f"{rows} its relative error is {float(errors[wrong][0]):.3g}; the limit is {tolerance}")
    if call.lse is not None and expected.lse is not None and not call.lse.allclose(expected.lse, 0, tolerance):
        raise Mismatch(f"{rows} its lse is more than {tolerance} from the reference's")


def _accept(trial: _Trial, kernel: Kernel) -> None:
    """One greedy request, one sampled, and one sampled under top-k and top-p. Then all three greedy.

    With the options, the logits are packed and the coins come from seeds. A high temperature makes min-p matter.
    """
    logits = 4 * trial.normal(_REQUESTS, len(_PARENTS), _VOCABULARY, dtype=torch.float32)
    drafts = logits.argmax(2).roll(1, 1)
    if trial.kind.trees:
        drafts[:, 1:3] = drafts[:, 1:3].flip(1)  # so that the root's second child is the likely one
    planned = {"parents": trial.tokens.parents, "slots": trial.tokens.slots}
    given: dict[str, Any] = {"drafts": drafts, "logits": logits, "max_new": len(_PARENTS)}
    given |= (planned if trial.kind.trees else dict.fromkeys(planned)) | {"draft_probs": None, "stop_tokens": None}
    uniforms = trial.normal(*drafts.shape, dtype=torch.float32).sigmoid() / 2
    temperature, top_p = torch.tensor([[0, 1, 0.7], [1, 1, 0.9]], dtype=torch.float32, device=trial.device)
    top_k = torch.tensor([0, 0, 50], device=trial.device)
    samplings: list[tuple[Any, ...]] = [(temperature, top_k, top_p, uniforms), (0.0, 0, 1.0, None)]
    if trial.kind.optional:
        new_lens = torch.full((_REQUESTS,), trial.kind.new, device=trial.device)
        given |= {"logits": logits.flatten(0, 1), "new_lens": new_lens, "slots": trial.tokens.slots}
        given |= {"plan": trial.tokens, "seeds": torch.arange(_REQUESTS, device=trial.device), "min_p": 0.3}
        samplings = [(4.0, 0, 1.0, None)]
    for sampling in samplings:
        given.update(zip(("temperature", "top_k", "top_p", "uniforms"), sampling, strict=True))
        tokens, counts, path = (trial.unwritten(*shape).long() for shape in (drafts.shape, (_REQUESTS,), drafts.shape))
        call = AcceptCall(**given, tokens=tokens, counts=counts, path=path)
        _same_outputs(trial, kernel, "accept", call, "tokens", "counts", "path")


_CHECKS: dict[str, Callable[[_Trial, Kernel], None]] = {
    "plan": _plan,
    "store": _store,
    "score": _score,
    "topk": _topk,
    "attend": _attend,
    "accept": _accept,
    "commit": _commit,
}
