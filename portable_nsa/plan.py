"""The one planner: it turns any batch into per-token facts, in place."""

from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from .batch import Batch
from .cache import MAX_SLOTS
from .contract.derived import Derived
from .contract.faults import MAX_POSITIONS, FaultRecord
from .contract.schedule import NO_TOKEN, PlanLimits, Schedule, tiles_in_row
from .contract.tokens import Tokens
from .devices.target import capturing, current
from .errors import CapacityError, InputError
from .inputs import arguments, commits, handles, overlaps
from .ops import ExpandCall, Kernel, PlanCall, Problem

_Input = TypeVar("_Input", bound=Tensor | int | None)


class Plan(handles.Owner):
    """A step's metadata, shared by all layers and made by `SparseAttention.plan`.

    It fixes the table, its own limits, and whether batches are trees. `update` takes any batch within those.
    """

    def __init__(
        self,
        batch: Batch,
        problem: Problem,
        choose: Callable[[str, Problem], Kernel],
        max_requests: int,
        max_tokens: int,
        workspace_bytes: int,
        record: FaultRecord,
        uniform: bool,
    ) -> None:
        assert problem.config is not None
        table, trees = batch._table, batch._parents is not None
        capacity = min(table.shape[1] * batch._page_size, MAX_POSITIONS)
        most_tokens = NO_TOKEN // tiles_in_row(capacity)  # tile numbers are 32-bit
        if max_tokens > most_tokens:
            raise InputError(f"max_tokens: expected at most {most_tokens} with a table this wide, got {max_tokens}")
        if workspace_bytes < 4 * capacity:
            raise CapacityError(
                f"workspace_bytes: expected at least {4 * capacity}, a row of scores as wide as the table, "
                f"got {workspace_bytes}"
            )
        limits, config, invariant = (max_requests, max_tokens), problem.config, problem.batch_invariant
        schedule = Schedule.fit(config, capacity, *limits, workspace_bytes, invariant, uniform)
        shape = PlanLimits(
            *limits, batch._page_size, capacity, table.dtype, trees, uniform, config.topk, workspace_bytes, schedule
        )
        self._problem = problem._replace(plan=shape)
        self._kernel = choose("plan", self._problem)
        self._tokens, self._device = Tokens.allocate(shape, table.detach(), record), table.device
        self._derived = Derived.allocate(config, self._tokens, invariant) if config._extensions() else None
        keys = self._derived and self._derived.keys
        self._counts = (self._tokens, keys.scored, keys.stored, keys.blocks) if keys else (self._tokens,)
        for tokens in self._counts:
            tokens.memo.batch_invariant = invariant
        self._signature = arguments.interned(self._problem, self._device)
        self._table, self._table_address = table, table.data_ptr()
        self._captured: set[Batch] = set()  # a graph that plans one reads its tensors at each replay
        self._take_handle()
        self.update(batch)

    def __repr__(self) -> str:
        shape = self._tokens.limits
        return f"Plan({self._batch}, max_requests={shape.max_requests}, max_tokens={shape.max_tokens})"

    @property
    def positions(self) -> Tensor:
        """int32 [max_tokens]: each token's RoPE position, and 0 for padding."""
        return self._tokens.positions

    @property
    def slots(self) -> Tensor:
        """int32 [max_tokens]: each token's slot, and -1 for padding."""
        return self._tokens.slots

    @handles.untraced
    def update(self, batch: Batch) -> None:
        """Plans `batch` in place, so that a captured graph sees it. It can be captured if the inputs are on the GPU.

        It first raises, as `check(wait=False)` does, any fault that the device has reported.
        """
        arguments.instance("batch", batch, Batch)
        self._check_fixed(batch)
        self._check_host_inputs(batch)
        with current(self._device):
            self._tokens.record.raise_reported()
            call = PlanCall(
                tokens=self._tokens,
                prefix_lens=self._upload("prefix_lens", batch._prefix_lens),
                new_lens=self._upload("new_lens", batch._new_lens),
                rows=self._upload("rows", batch._rows),
                parents=batch._parents,
                skipped=batch._skipped,
                num_tokens=batch.num_tokens,
                ends_early=batch._ends_early,
            )
            self._kernel.run(call)
            if self._derived:
                self._derive(call, self._derived)
            for tokens in self._counts:
                tokens.memo.refresh(tokens, batch.num_tokens, batch.num_requests)
            if capturing(self._device):
                self._captured.add(batch)
        self._batch, self._updated_at = batch, commits.now()

    def check(self, wait: bool = True) -> None:
        """Raises any fault that the device has reported for a plan of this SparseAttention, once.

        With `wait`, it first waits for the device. Without, a step that is still running is left for a later call.
        """
        with current(self._device):
            if wait and self._device.type == "cuda":
                torch.cuda.synchronize()  # the step may have run on another stream
            self._tokens.record.raise_reported()

    def _derive(self, call: PlanCall, derived: Derived) -> None:
        kernels, window = self._kernel.extensions, derived.window
        assert kernels
        if derived.keys:
            kernels.plan(call, derived.keys)
        if window is not None and len(window):
            rule = {"pool": 1, "initial": 0, "local": window.shape[1]}
            kernels.expand(ExpandCall(tokens=call.tokens, cache_slots=MAX_SLOTS, scored=None, out=window, **rule))

    def _upload(self, name: str, value: _Input) -> _Input:
        if isinstance(value, Tensor):
            # The planner would overwrite the plan's own positions, say, as it read them.
            own = overlaps.share_storage(value, self._tokens.slots)
            return value.clone() if own else arguments.on_device(name, value, self._device)  # type: ignore[return-value]
        return value

    def _check_table_unmoved(self) -> None:
        if self._table.data_ptr() != self._table_address:
            raise InputError("table: it has moved to other memory since the plan was made. Make a new plan")

    def _check_fixed(self, batch: Batch) -> None:
        shape = self._tokens.limits
        self._check_table_unmoved()
        batch._check_sizes()
        if _memory(batch._table) != _memory(self._tokens.table):
            raise InputError(
                f"table: expected the plan's own, {arguments.describe(self._tokens.table)}, got other memory, "
                f"{arguments.describe(batch._table)}. Write into the plan's table, or make a new plan"
            )
        if batch._page_size != shape.page_size:
            raise InputError(f"page_size: expected the plan's {shape.page_size}, got {batch._page_size}")
        if (batch._parents is not None) != shape.trees:
            expected, got = ("a tree", "none") if shape.trees else ("none", "a tree")
            raise InputError(f"parents: expected {expected}, as in the plan's first batch, got {got}")
        for name, limit, size in (
            ("max_requests", shape.max_requests, batch.num_requests),
            ("max_tokens", shape.max_tokens, batch.num_tokens),
        ):
            if size > limit:
                raise CapacityError(f"{name}: the batch needs {size}, but the plan was made for {limit}")

    def _check_host_inputs(self, batch: Batch) -> None:
        """Raises for what the host can already see will not fit. The kernel catches the rest."""
        table_rows = self._tokens.table.shape[0]
        if not batch._on_host >= {"prefix_lens", "new_lens"}:
            return  # without both, any request might be padding, whose row does not matter
        prefixes, new_lens = batch._prefix_lens.tolist(), batch._host_new_lens()
        if isinstance(batch._rows, int):
            rows = list(range(batch._rows, batch._rows + batch.num_requests))
        else:
            rows = batch._rows.tolist() if "rows" in batch._on_host else None  # type: ignore[assignment]
        longest, needed = 0, 0
        for request, start in enumerate(accumulate(new_lens[:-1], initial=-batch._skipped) if new_lens else ()):
            reach = min(new_lens[request], batch.num_tokens - start)
            if prefixes[request] < 0 or reach <= max(0, -start):
                continue
            if rows is not None and not 0 <= rows[request] < table_rows:
                error = InputError if rows[request] < 0 else CapacityError
                raise error(f"rows: request {request} uses row {rows[request]}, but the table has {table_rows} rows")
            if prefixes[request] + reach > needed:
                longest, needed = request, prefixes[request] + reach
        if needed > self._tokens.limits.capacity:
            raise CapacityError(self._too_long(f"request {longest}", needed))

    def _too_long(self, who: str, needed: int) -> str:
        shape = self._tokens.limits
        if needed > MAX_POSITIONS:
            return f"prefix_lens: {who} needs {needed} positions, but the library's limit is {MAX_POSITIONS}"
        return (
            f"table: {who} needs {needed} positions, a width of {-(-needed // shape.page_size)}, "
            f"but the table holds {shape.capacity}, a width of {self._tokens.table.shape[1]}"
        )


def _memory(table: Tensor) -> tuple[object, ...]:
    return table.device, table.data_ptr(), table.dtype, table.shape, table.stride()
