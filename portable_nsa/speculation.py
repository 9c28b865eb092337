"""Speculative verify: which drafts the target accepts, and the token that follows them."""

import math
import numbers
from collections.abc import Callable, Collection, Sequence, Set
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .batch import Batch, tree_parents
from .devices import target
from .devices.target import capturing, current
from .errors import InputError
from .inputs import arguments, commits, handles
from .inputs.arguments import Integers
from .ops import AcceptCall, Problem
from .plan import Plan
from .runtime import dispatch

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

MAX_VOCABULARY = 1 << 22

# A list, tuple, NumPy array, or tensor on any device.
Reals = Sequence[float] | Tensor | Any


class Accepted(NamedTuple):
    """What `accept` decided, in the dtype of its `draft_tokens`."""

    tokens: Tensor  # [B, D]: the accepted drafts, then one token from the target, then -1
    counts: Tensor  # [B]: how many tokens; add it to the prefix
    path: Tensor  # [B, D]: the root and the accepted nodes, `counts` of them, then -1


class _Range(NamedTuple):
    wording: str
    holds: Callable[[Any], Any]  # of a number or a tensor


_TEMPERATURES = _Range("finite and at least 0", lambda value: (value >= 0) & (value < math.inf))
_SHARES = _Range("above 0 and at most 1", lambda value: (value > 0) & (value <= 1))
_UNIT = _Range("from 0 to 1", lambda value: (value >= 0) & (value <= 1))


@handles.untraced
def accept(
    draft_tokens: Integers,
    target_logits: Tensor,
    *,
    plan: Plan | None = None,
    parents: Integers | None = None,
    temperature: float | Reals = 0.0,
    top_k: int | Integers | None = None,
    top_p: float | Reals | None = None,
    min_p: float | Reals | None = None,
    draft_probs: Tensor | None = None,
    uniforms: Reals | None = None,
    generator: torch.Generator | None = None,
    seeds: Integers | None = None,
    stop_tokens: int | Collection[int] | Integers | None = None,
    max_new: int | Integers | None = None,
    group: "ProcessGroup | None" = None,
    kernels: dispatch.Choice = "auto",
) -> Accepted:
    """Verifies `draft_tokens` ([B, D], root first) against the target's output after each node ([B, D, V]).

    The emitted tokens have exactly the target's distribution after `temperature` (0 is greedy), `top_k`, `top_p` and
    `min_p`. Those and `max_new` are scalars or one per request. A `plan` supplies a tree's parents, gives padding
    requests a count of 0, and rules out nodes that were not stored. With a `group`, every rank gets its first rank's
    result.

    With a plan, the logits may be [T, V], a row for each of its tokens, so an extend batch verifies chains of any
    lengths. `seeds`, one a request, then replace the generator: a request's result does not depend on its batch.

    It never waits for the device, and can be captured if every argument is a scalar or is on the device.
    """
    arguments.instance("target_logits", target_logits, Tensor)
    device = arguments.resolve_device(target_logits.device)
    if plan is not None:
        arguments.instance("plan", plan, Plan)
    _check_logits(target_logits, plan, device)
    _check_randomness(uniforms, generator, seeds, plan, device)
    _check_group(group)
    with current(device):
        drafts, logits, new_lens = _nodes(draft_tokens, target_logits, plan)
        (requests, nodes), vocabulary = drafts.shape, logits.shape[-1]
        tree, slots = _structure(plan, parents, drafts, packed=new_lens is not None)
        temperature = _real_setting("temperature", temperature, _TEMPERATURES, drafts)
        top_k = 0 if top_k is None else _integer_setting("top_k", top_k, vocabulary, drafts)
        top_p = 1.0 if top_p is None else _real_setting("top_p", top_p, _SHARES, drafts)
        min_p = 0.0 if min_p is None else _real_setting("min_p", min_p, _UNIT, drafts)
        max_new = nodes if max_new is None else _integer_setting("max_new", max_new, nodes, drafts)
        probs = None if draft_probs is None else _draft_probs(draft_probs, tree, drafts, vocabulary)
        stops = None if stop_tokens is None else _stop_tokens(stop_tokens, drafts)
        coins = None if uniforms is None else _reals("uniforms", uniforms, [(requests, nodes)], _UNIT, device)
        if seeds is not None:
            seeds = arguments.on_device("seeds", arguments.integers("seeds", seeds, length=requests), device)
        if greedy := not isinstance(temperature, Tensor) and temperature == 0:
            coins, seeds, min_p = None, None, 0.0
        optional: dict[str, Any] = {
            "min_p": min_p if isinstance(min_p, Tensor) or min_p > 0 else None,
            "seeds": None if seeds is None else seeds.contiguous(),
            "new_lens": new_lens,
        }
        optional = {name: value for name, value in optional.items() if value is not None}
        problem = Problem(target.of(device), dtype=logits.dtype, optional=tuple(optional))
        kernel = dispatch.choose("accept", dispatch.normalise(kernels), problem)[1]
        if not greedy and coins is None and seeds is None:
            coins = torch.rand((requests, nodes), dtype=torch.float32, device=device, generator=generator)

        # One buffer, so that one collective carries the whole verdict.
        with torch.inference_mode(False):  # so that `commit` can tell whether the caller has refilled it
            verdict = torch.empty(requests * (2 * nodes + 1), dtype=drafts.dtype, device=device)
            tokens, path, counts = verdict.split_with_sizes([requests * nodes, requests * nodes, requests])
            result = Accepted(tokens.view(requests, nodes), counts, path.view(requests, nodes))
        if requests:
            call = AcceptCall(
                drafts=drafts,
                logits=_with_whole_rows(logits),
                parents=tree,
                slots=slots,
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                draft_probs=probs,
                uniforms=coins,
                stop_tokens=stops,
                max_new=max_new,
                plan=None if plan is None else plan._tokens,
                **optional,
                **result._asdict(),
            )
            kernel.run(call)
            if group is not None:
                torch.distributed.broadcast(verdict, group=group, group_src=0)
        if tree is not None and not capturing(device):
            commits.note_verdict(result.path, planned=plan is not None)
        return result


def _check_logits(logits: Tensor, plan: Plan | None, device: torch.device) -> None:
    if logits.dim() == 2 and plan is None:
        raise InputError(
            f"target_logits: expected [B, D, V], or a plan for packed ones, got shape {list(logits.shape)}"
        )
    arguments.tensor("target_logits", logits, [None] * (2 if logits.dim() == 2 else 3), arguments.FLOAT_DTYPES, device)
    if not all(logits.shape[1:]) or logits.shape[-1] > MAX_VOCABULARY:
        raise InputError(
            f"target_logits: expected at least one node and a vocabulary of 1 to {MAX_VOCABULARY}, "
            f"got shape {list(logits.shape)}"
        )
    if plan is not None and plan.slots.device != device:
        raise InputError(f"plan: expected one on {device}, like target_logits, got one on {plan.slots.device}")


def _nodes(draft_tokens: Integers, logits: Tensor, plan: Plan | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The drafts as [B, D], the logits, and each request's tokens if those stay packed."""
    if logits.dim() == 3 or plan is None:
        return _drafts(draft_tokens, logits), logits, None
    batch = plan._batch
    if len(logits) < batch.num_tokens:
        raise InputError(f"target_logits: expected a row for each of {batch.num_tokens} tokens, got {len(logits)}")
    batch._refuse_whole_step("target_logits", len(logits), plan._tokens.limits.max_tokens)
    if batch._cuts_request():
        raise InputError("plan: expected whole requests, got a half that may cut one. Pass a plan of the whole batch")
    drafts = arguments.integers("draft_tokens", draft_tokens, ranks=(1, 2))
    if drafts.dim() == 1 and len(drafts) != len(logits):
        raise InputError(f"draft_tokens: expected [B, D], or {len(logits)} like target_logits, got {len(drafts)}")
    if isinstance(each := batch._new_lens, int):
        requests = len(logits) // each if drafts.dim() == 1 else min(len(drafts), len(logits) // each)
        logits = logits[: requests * each].unflatten(0, (requests, each))
        drafts = drafts[: requests * each].unflatten(0, (requests, each)) if drafts.dim() == 1 else drafts
        return _drafts(drafts, logits), logits, None
    drafts = _chains(arguments.on_device("draft_tokens", drafts, logits.device), batch)
    batch._check_sizes()
    new_lens = arguments.on_device("new_lens", each, logits.device).contiguous()
    # A kernel is never given zero rows. This one belongs to no request.
    return drafts, logits if len(logits) else logits.new_zeros(1, logits.shape[1]), new_lens


def _drafts(draft_tokens: Integers, logits: Tensor) -> Tensor:
    drafts = arguments.integers("draft_tokens", draft_tokens, ranks=(2,), columns=logits.shape[1])
    if drafts.shape != logits.shape[:2]:
        raise InputError(
            f"draft_tokens: expected shape {list(logits.shape[:2])}, like target_logits, got {list(drafts.shape)}"
        )
    return arguments.on_device("draft_tokens", drafts, logits.device).contiguous()


def _chains(drafts: Tensor, batch: Batch) -> Tensor:
    """An extend batch's drafts as [B, D]. What follows a request's own is never read."""
    lengths = batch._host_new_lens() if "new_lens" in batch._on_host else None
    longest = max([1, *(lengths or ())])
    if drafts.dim() == 2:
        if len(drafts) < batch.num_requests or drafts.shape[1] < longest:
            raise InputError(
                f"draft_tokens: expected at least shape {[batch.num_requests, longest]}, for the plan's chains, "
                f"got {list(drafts.shape)}"
            )
        return drafts.contiguous()
    if lengths is None:
        raise InputError("draft_tokens: expected [B, D], since the host does not know the longest of new_lens")
    firsts = torch.tensor([*accumulate(lengths, initial=0)][:-1], dtype=torch.int64, device="cpu")
    places = (firsts[:, None] + torch.arange(longest, device="cpu")).clamp(max=len(drafts) - 1)
    if not len(drafts):
        return drafts.new_zeros(places.shape)
    return drafts[arguments.on_device("new_lens", places, drafts.device)]


def _structure(
    plan: Plan | None, parents: Integers | None, drafts: Tensor, packed: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Each node's parent and slot. A plan's own arrays are passed whole, so that a captured graph follows updates."""
    requests, nodes = drafts.shape
    if plan is None:
        tree = None if parents is None else tree_parents(parents, requests, nodes, drafts.device).contiguous().view(-1)
        return tree, None
    tokens, batch = plan._tokens, plan._batch
    if parents is not None:
        raise InputError("parents: expected None, since the plan supplies them; give them to Batch.verify")
    if packed:
        return None, tokens.slots
    if batch.num_tokens and batch._drafts != nodes:
        got = f"{batch._drafts} a request"
        if batch._drafts is None:
            got = "a cut request, or an extend batch, whose logits must be packed as [T, V]"
        raise InputError(f"plan: expected a verify batch of {nodes} tokens a request, like draft_tokens, got {got}")
    if batch.num_tokens > requests * nodes:
        raise InputError(f"draft_tokens: expected the plan's {batch.num_requests} requests, got {requests}")
    batch._refuse_whole_step("draft_tokens", requests * nodes, tokens.limits.max_tokens)
    return tokens.parents if tokens.limits.trees else None, tokens.slots


def _draft_probs(draft_probs: Tensor, tree: Tensor | None, drafts: Tensor, vocabulary: int) -> Tensor | None:
    requests, nodes = drafts.shape
    if tree is not None:
        raise InputError("draft_probs: expected None, since they serve chains only and these drafts have parents")
    shape = requests, nodes - 1, vocabulary
    arguments.tensor("draft_probs", draft_probs, shape, arguments.FLOAT_DTYPES, drafts.device)
    return _with_whole_rows(draft_probs) if nodes > 1 else None


def _stop_tokens(stop_tokens: Any, drafts: Tensor) -> Tensor | None:
    if isinstance(stop_tokens, Set):
        stop_tokens = list(stop_tokens)
    stops = arguments.integers("stop_tokens", stop_tokens, ranks=(0, 1, 2))
    if stops.dim() == 2 and len(stops) != len(drafts):
        raise InputError(f"stop_tokens: expected shape [any] or [{len(drafts)}, any], got {list(stops.shape)}")
    if not stops.numel():
        return None
    return arguments.on_device("stop_tokens", torch.atleast_2d(stops), drafts.device).contiguous()


def _integer_setting(name: str, value: Any, most: int, drafts: Tensor) -> Tensor | int:
    """An int in `0..most`, since values outside act like those ends, or one unclamped value per request."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return min(max(int(value), 0), most)
    values = arguments.integers(name, value, ranks=(0, 1))
    if values.dim() and len(values) != len(drafts):
        raise InputError(f"{name}: expected an integer or {len(drafts)} of them, got {len(values)}")
    return arguments.on_device(name, values, drafts.device).expand(len(drafts)).contiguous()


def _real_setting(name: str, value: Any, allowed: _Range, drafts: Tensor) -> Tensor | float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if not allowed.holds(value):
            raise InputError(f"{name}: expected a number that is {allowed.wording}, got {arguments.describe(value)}")
        return float(value)
    requests = len(drafts)
    # Engines keep a column of temperatures, to divide logits by.
    values = _reals(name, value, [(requests,), (requests, 1), ()], allowed, drafts.device)
    return values.view(-1).expand(requests).contiguous()


def _reals(name: str, value: Any, shapes: list[tuple[int, ...]], allowed: _Range, device: torch.device) -> Tensor:
    """`value` as contiguous fp32 on `device`. Values on the host are checked here; the kernels survive any others."""
    columns = shapes[0][1] if len(shapes[0]) > 1 else None
    values = value.detach() if isinstance(value, Tensor) else arguments.host_tensor(value, torch.float64, columns)
    is_flag = isinstance(value, bool) or (values is not None and values.dtype == torch.bool)
    if values is None or is_flag or values.is_complex() or values.shape not in shapes:
        raise InputError(f"{name}: expected numbers of shape {list(shapes[0])}, got {arguments.describe(value)}")
    if values.is_cpu and len(wrong := values[~allowed.holds(values)]):
        raise InputError(f"{name}: expected numbers that are {allowed.wording}, got {wrong[0].item()}")
    return arguments.on_device(name, values.float(), device).contiguous()


def _check_randomness(
    uniforms: Reals | None,
    generator: torch.Generator | None,
    seeds: Integers | None,
    plan: Plan | None,
    device: torch.device,
) -> None:
    if seeds is not None and (uniforms is not None or generator is not None):
        raise InputError("seeds: expected None, since uniforms or a generator are given")
    if seeds is not None and plan is None:
        raise InputError("plan: expected the step's, since the coins of seeds depend on each node's position")
    if generator is None:
        return
    arguments.instance("generator", generator, torch.Generator)
    if uniforms is not None:
        raise InputError("generator: expected None, since uniforms are given")
    if generator.device.type != device.type or generator.device.index not in (None, device.index):
        raise InputError(f"generator: expected one on {device}, like target_logits, got one on {generator.device}")


def _check_group(group: object) -> None:
    if group is not None and not (
        torch.distributed.is_available() and isinstance(group, torch.distributed.ProcessGroup)
    ):
        raise InputError(f"group: expected a ProcessGroup that holds this rank, got {arguments.describe(group)}")


def _with_whole_rows(values: Tensor) -> Tensor:
    return values.detach() if values.stride(-1) == 1 else values.detach().contiguous()
