"""The per-token facts that the planner writes and every kernel reads."""

import dataclasses
import functools

import torch
from torch import Tensor

from .faults import FaultRecord
from .memo import StepMemo
from .schedule import PlanLimits, ScoreSchedule


@dataclasses.dataclass(frozen=True, eq=False)
class TokenFacts:
    """Device arrays with one int32 entry per token up to `max_tokens`, rewritten in place by each update.

    Kernels follow these rules:
    - A token is *live* if `0 <= slots[t] < cache.num_slots`. Any other is padding, as is any row past `max_tokens`.
    - It sees the positions below `visible[t]`; in a tree, of those from `prefixes[t]` on, only the ones whose bit
      `position - prefixes[t]` is set in `ancestors[t]`. That makes `positions[t] + 1` in all.
    - The table is read live. An entry outside the cache hides its positions and raises `Fault.SLOT`.
    """

    limits: PlanLimits
    table: Tensor
    rows: Tensor  # its request's row of the table, always in range; 0 for a padding request
    positions: Tensor  # its RoPE position; 0 for padding
    slots: Tensor  # -1 for padding
    visible: Tensor  # 0 for padding
    prefixes: Tensor  # its request's prefix; 0 for padding
    parents: Tensor  # its parent node, in a chain the one before; -1 for a root and for padding
    ancestors: Tensor  # int64; in a tree, a bit for each ancestor and for the node itself; otherwise 0
    record: FaultRecord

    @property
    def faults(self) -> Tensor:
        """int64 [len(Fault)], in host memory that the device can write. It takes plain stores, and no atomics."""
        return self.record.words


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens(TokenFacts, ScoreSchedule):
    """All that the planner writes."""

    request_stops: Tensor  # int64 [max_requests], the planner's own: the running sum of new_lens

    @functools.cached_property
    def memo(self) -> StepMemo:
        return StepMemo(self.limits.max_tokens / max(1, self.limits.max_requests))

    @classmethod
    def allocate(cls, shape: PlanLimits, table: Tensor, record: FaultRecord) -> "Tokens":
        tokens, bounds = shape.max_tokens, shape.schedule.passes + 1
        sizes = dict.fromkeys(ARRAYS, tokens)
        sizes.update(pass_tokens=bounds, pass_starts=bounds)
        sizes.update(ancestors=2 * tokens, request_stops=2 * shape.max_requests)
        # One allocation, with every array on a 16-byte boundary and never at a null address.
        spans = [size // 4 * 4 + 4 for size in sizes.values()]
        with torch.inference_mode(False):  # a plan made in inference mode can still be updated outside it
            parts = torch.zeros(sum(spans), dtype=torch.int32, device=table.device).split(spans)
            arrays = {name: part[:size] for (name, size), part in zip(sizes.items(), parts, strict=True)}
            for name in ("ancestors", "request_stops"):
                arrays[name] = arrays[name].view(torch.int64)
        return cls(limits=shape, table=table, **arrays, record=record)


ARRAYS = [field.name for field in dataclasses.fields(Tokens) if field.type is Tensor and field.name != "table"]
