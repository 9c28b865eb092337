"""`select` with a group: each rank selects for a share of the tokens, and one all-gather gives every rank all picks.

The step's tokens are cut into equal blocks, which are dealt to the ranks in order of their cost. So shares have one
size, which the host knows, and nearly one cost, which only the device knows. A share is a plan of its own, whose
requests are its runs of consecutive tokens. It is made on the device from the arrays of the whole step's plan.
"""

import dataclasses
import functools
import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..batch import MAX_TREE_NODES
from ..cache import Cache
from ..contract.faults import FaultRecord
from ..contract.schedule import MAX_GROUP
from ..devices import capture
from ..devices.target import capturing, current
from ..errors import InputError
from ..inputs import arguments, handles
from ..plan import Plan
from .prepared import PreparedCalls, Select
from .validation import Layer, Setting

_BLOCKS_A_RANK = 32  # where there are enough tokens. More would balance better, and cut more groups in two
_SCORE_COST = 2  # of a token's place in a group, against top-k for the same keys


class Share(NamedTuple):
    plan: Plan
    tokens: Tensor  # the step's token for each row of the share
    places: Tensor  # for each of the step's tokens, its row among all ranks' shares


_shares: weakref.WeakKeyDictionary[Plan, tuple[object, Share]] = weakref.WeakKeyDictionary()
_unheard_faults = functools.cache(FaultRecord)


@handles.untraced
def select(
    setting: Setting,
    calls: PreparedCalls,
    plan: Plan,
    cache: Cache,
    index_q: Tensor,
    index_weights: Tensor,
    out: Tensor | None,
    group: "dist.ProcessGroup",
) -> Tensor:
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise InputError(f"group: expected a process group that holds this rank, got {arguments.describe(group)}")
    with current(setting.device):
        call = Select(Layer(setting, plan, cache), index_q, index_weights, out).call
        rows = call.num_tokens
        with torch.inference_mode():
            if rows:
                share = _share_of_step(setting, plan, rows, group.rank(), group.size())
                inputs = (each.index_select(0, share.tokens) for each in (index_q, index_weights))
                own = calls.run(Select, share.plan, cache, *inputs, None)
                everyones = own.new_empty(group.size() * own.shape[0], own.shape[1])
                # torch 2.13 renames it.
                getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(everyones, own, group=group)
                torch.index_select(everyones, 0, share.places, out=call.out[:rows])
            call.out[rows:] = -1
            return call.out if out is None or out is call.out else out.copy_(call.out)


def _share_of_step(setting: Setting, plan: Plan, rows: int, rank: int, ranks: int) -> Share:
    """A step's first layer makes the share, and the others find it."""
    step = plan._updated_at, capture.queue(setting.device), rows, rank, ranks
    replanned_unseen = plan._captured and not capturing(setting.device)  # a graph may have updated the plan
    if replanned_unseen or plan not in _shares or _shares[plan][0] != step:
        _shares[plan] = step, _make_share(setting, plan, rows, rank, ranks)
    return _shares[plan][1]


def _make_share(setting: Setting, plan: Plan, rows: int, rank: int, ranks: int) -> Share:
    limits, step = plan._tokens.limits, plan._tokens
    per_request = -(-limits.max_tokens // max(1, limits.max_requests))
    group = min(limits.schedule.group, per_request)
    block = per_request if per_request <= MAX_GROUP else group * max(1, rows // (ranks * _BLOCKS_A_RANK * group))
    costs = (step.tile_stops - step.tile_starts) * (1 + _SCORE_COST * group * (step.group_sizes > 0))
    hands = deal(costs[:rows], block, ranks)
    size = hands.shape[1]
    # A run ends with its block or its request. A request may also end in tokens that a fault has made padding.
    runs = min(size, size // block + 2 * limits.max_requests + 1)
    tokens = hands[rank].clamp(max=rows - 1)
    starts = torch.where((hands[rank] < rows) & (step.slots[tokens] >= 0), step.visible[tokens] - 1, -1)
    table_rows, prefixes = step.rows[tokens], step.prefixes[tokens]
    firsts, new_lens = _runs(starts, table_rows, prefixes, runs)
    chains = torch.arange(-1, MAX_TREE_NODES - 1, device=setting.device).expand(runs, -1) if limits.trees else None
    batch = dataclasses.replace(
        plan._batch,
        num_requests=runs,
        num_tokens=size,
        _prefix_lens=starts[firsts],
        _new_lens=new_lens,
        _rows=table_rows[firsts],
        _parents=chains,
        _on_host=frozenset(),
        _skipped=0,
        _first_token=0,
    )
    # A plan's groups follow from its tokens a request. Its faults are the step's, which `select` must leave unraised.
    most_tokens, record = max(size, runs * (group - 1) + 1), _unheard_faults(setting.device)
    share = Plan(batch, plan._problem, setting.choose, runs, most_tokens, limits.workspace_bytes, record, uniform=False)
    share._tokens = dataclasses.replace(share._tokens, record=step.record)
    memo = share._tokens.memo
    memo.batch_invariant, memo.tokens_each = step.memo.batch_invariant, step.memo.tokens_each
    for name in ("positions", "prefixes", "ancestors") if limits.trees else ():
        getattr(share._tokens, name)[:size] = getattr(step, name)[tokens]
    return Share(share, tokens, hands.flatten().argsort()[:rows])


def deal(costs: Tensor, block: int, ranks: int) -> Tensor:
    """[ranks, size]: each rank's tokens, ascending. Those past the last of `costs` only fill up a share.

    Blocks go out dearest first, in rounds that change direction, so shares differ by at most the dearest block.
    """
    block_costs = pad(costs, (0, -len(costs) % (block * ranks))).view(-1, block).sum(1)
    rounds = block_costs.argsort(descending=True, stable=True).view(-1, ranks)
    rounds[1::2] = rounds[1::2].flip(1)
    return (rounds.T.sort(1).values.unsqueeze(2) * block + torch.arange(block, device=costs.device)).flatten(1)


def _runs(starts: Tensor, rows: Tensor, prefixes: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The first token and the length of each run: consecutive positions of one request, or padding (a start of -1)."""
    same_request = (rows.diff() == 0) & (prefixes.diff() == 0) & (starts[:-1] >= 0)
    continues = torch.where(starts[1:] < 0, starts[:-1] < 0, same_request & (starts.diff() == 1))
    edges = torch.searchsorted(pad((~continues).cumsum(0), (1, 0)), torch.arange(most + 1, device=starts.device))
    return edges[:-1].clamp(max=len(starts) - 1), edges.diff()
