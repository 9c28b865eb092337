"""A step: each request has `prefix` tokens in the cache and brings `new` tokens."""

import dataclasses
import numbers
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .cache import MAX_PAGE_SIZE
from .errors import CapacityError, InputError
from .inputs import arguments, split
from .inputs.arguments import Integers

MAX_TREE_NODES = 64


def table_width(max_context: int, *, num_draft_tokens: int = 0, page_size: int = 64) -> int:
    """The columns that a page table needs.

    Under overlapped scheduling a request can pass its limit for a step, so this leaves room for two steps of drafts
    and the token after them.
    """
    context = arguments.integer("max_context", max_context, 0)
    drafts = arguments.integer("num_draft_tokens", num_draft_tokens, 0)
    return -(-(context + 2 * drafts + 1) // arguments.integer("page_size", page_size, 1, MAX_PAGE_SIZE))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """One step's requests, made by `extend`, `decode` or `verify`.

    `prefix_lens` never includes the step's tokens, and a negative prefix marks a padding request. `prefix_lens` and
    `rows` given as tensors are read when the batch is planned, so one batch can serve many steps.

    A half of a split is a window on the tokens of its requests. No length is rewritten, so splitting launches nothing
    and padding stays padding.
    """

    num_requests: int
    num_tokens: int
    _table: Tensor
    _page_size: int
    _prefix_lens: Tensor
    _new_lens: Tensor | int  # an int is every request's
    _rows: Tensor | int  # an int is the first of consecutive rows
    _parents: Tensor | None  # [requests, nodes]
    _on_host: frozenset[str]  # the inputs that can be read without waiting for a device
    _skipped: int = 0  # tokens of these requests that come before the window
    _ends_early: bool = False  # whether another half owns tokens after the window
    _first_token: int = 0  # the window's start among the whole step's tokens

    @classmethod
    def extend(
        cls,
        table: Tensor,
        prefix_lens: Integers,
        new_lens: Integers,
        *,
        page_size: int = 64,
        rows: Integers | None = None,
        num_tokens: int | None = None,
    ) -> "Batch":
        """Any number of new tokens for each request. With `new_lens` on a GPU, `num_tokens` bounds their sum."""
        prefix = arguments.integers("prefix_lens", prefix_lens)
        new = arguments.integers("new_lens", new_lens, length=len(prefix))
        if num_tokens is not None:
            num_tokens = arguments.integer("num_tokens", num_tokens, 0)
        if new.is_cpu:
            new = new.clone()  # the token count is fixed here, so the lengths are too
            num_tokens = _count_tokens(new.tolist(), num_tokens)
        elif num_tokens is None:
            raise InputError(f"num_tokens: expected the sum of new_lens, or a bound, since they are on {new.device}")
        return cls._make(table, page_size, prefix, new, rows, None, num_tokens)

    @classmethod
    def decode(
        cls, table: Tensor, prefix_lens: Integers, *, page_size: int = 64, rows: Integers | None = None
    ) -> "Batch":
        """One new token for each request."""
        return cls.verify(table, prefix_lens, 1, page_size=page_size, rows=rows)

    @classmethod
    def verify(
        cls,
        table: Tensor,
        prefix_lens: Integers,
        num_draft_tokens: int,
        *,
        parents: Integers | None = None,
        page_size: int = 64,
        rows: Integers | None = None,
    ) -> "Batch":
        """`num_draft_tokens` for each request, root included: a chain, or with `parents` ([D] or [B, D]) a tree."""
        prefix = arguments.integers("prefix_lens", prefix_lens)
        drafts = arguments.integer("num_draft_tokens", num_draft_tokens, 1)
        _check_table(table)
        tree = None if parents is None else tree_parents(parents, len(prefix), drafts, table.device)
        return cls._make(table, page_size, prefix, drafts, rows, tree, len(prefix) * drafts)

    @classmethod
    def _make(
        cls,
        table: Tensor,
        page_size: int,
        prefix: Tensor,
        new: Tensor | int,
        rows: Integers | None,
        parents: Tensor | None,
        num_tokens: int,
    ) -> "Batch":
        _check_table(table)
        page_size = arguments.integer("page_size", page_size, 1, MAX_PAGE_SIZE)
        table_rows = 0 if rows is None else arguments.integers("rows", rows, length=len(prefix))
        inputs = {"prefix_lens": prefix, "new_lens": new, "rows": table_rows}
        on_host = frozenset(name for name, value in inputs.items() if isinstance(value, int) or value.is_cpu)
        return cls(len(prefix), num_tokens, table, page_size, prefix, new, table_rows, parents, on_host)

    @property
    def token_slice(self) -> slice:
        """This batch's tokens among those of the whole step, however often that was split."""
        return slice(self._first_token, self._first_token + self.num_tokens)

    @property
    def must_wait(self) -> bool:
        """Whether this half may continue a request of an earlier half, which must then store before it selects."""
        return bool(self._skipped and self.num_requests and self.num_tokens)

    def split(self, at: int | None = None, threshold: float = 0.48) -> tuple["Batch", "Batch"]:
        """Two halves for two-batch overlap, without reading the device. `at` counts this batch's own tokens.

        If the cut may fall inside a request, the second half `must_wait`.
        """
        if not isinstance(threshold, numbers.Real) or not 0 <= threshold <= 0.5:
            raise InputError(f"threshold: expected a number from 0 to 0.5, got {arguments.describe(threshold)}")
        if at is not None:
            at = arguments.integer("at", at, 0, self.num_tokens)
        if "new_lens" not in self._on_host:
            cut = split.Cut(self.num_tokens // 2 if at is None else at, self.num_requests, 0)
        elif at is not None:
            cut = split.at_token(self._window_lens(), at)
        elif self._drafts is not None:
            middle = self.num_requests // 2
            cut = split.Cut(middle * self._drafts, middle, middle)
        else:
            cut = split.balanced(self._window_lens(), threshold)
        if self._parents is not None and cut.token % self._parents.shape[1]:
            raise InputError(f"at: expected a multiple of {self._parents.shape[1]}, as a tree cannot be cut, got {at}")
        first = self._window(0, cut.first_stop, 0, cut.token, ends_early=True)
        second = self._window(cut.second_start, self.num_requests, cut.token, self.num_tokens, self._ends_early)
        return first, second

    def __repr__(self) -> str:
        return f"Batch(num_requests={self.num_requests}, num_tokens={self.num_tokens})"

    @property
    def _drafts(self) -> int | None:
        """The tokens of each request, if this is a decode or verify batch of whole requests."""
        new = self._new_lens
        whole = isinstance(new, int) and not self._skipped and self.num_tokens == new * self.num_requests
        return new if whole and isinstance(new, int) else None

    def _cuts_request(self) -> bool:
        """Whether another half may hold tokens of one of these requests."""
        if self.must_wait or not (self._ends_early and self.num_tokens):
            return self.must_wait
        return "new_lens" not in self._on_host or sum(self._host_new_lens()) > self.num_tokens

    def _check_sizes(self) -> None:
        """A caller's tensor can be resized in place, and the planner would read past the others' ends."""
        for name, value in (("prefix_lens", self._prefix_lens), ("new_lens", self._new_lens), ("rows", self._rows)):
            if isinstance(value, Tensor) and value.shape != (self.num_requests,):
                raise InputError(
                    f"{name}: expected {self.num_requests} values, as when the batch was made, "
                    f"got {arguments.describe(value)}"
                )

    def _refuse_whole_step(self, name: str, rows: int, max_tokens: int) -> None:
        """Rows past a batch's are padding, so the last half would take the first half's rows for its own."""
        if rows > max_tokens and rows == self._first_token + self.num_tokens and self.num_tokens:
            raise InputError(
                f"{name}: expected the rows of this half's own {self.num_requests} requests, got the whole step's"
            )

    def _host_new_lens(self) -> list[int]:
        new = self._new_lens
        return [new] * self.num_requests if isinstance(new, int) else new.tolist()

    def _window_lens(self) -> list[int]:
        """Each request's tokens inside the window."""
        edges = accumulate(self._host_new_lens(), initial=-self._skipped)
        return [stop - start for start, stop in pairwise(min(max(edge, 0), self.num_tokens) for edge in edges)]

    def _window(self, start: int, stop: int, first_token: int, stop_token: int, ends_early: bool) -> "Batch":
        dropped = sum(self._host_new_lens()[:start]) if start else 0
        return dataclasses.replace(
            self,
            num_requests=stop - start,
            num_tokens=stop_token - first_token,
            _prefix_lens=self._prefix_lens[start:stop],
            _new_lens=self._new_lens if isinstance(self._new_lens, int) else self._new_lens[start:stop],
            _rows=self._rows + start if isinstance(self._rows, int) else self._rows[start:stop],
            _parents=None if self._parents is None else self._parents[start:stop],
            _skipped=self._skipped + first_token - dropped,
            _ends_early=ends_early,
            _first_token=self._first_token + first_token,
        )


def tree_parents(parents: Integers, requests: int, nodes: int, device: torch.device) -> Tensor:
    """`parents` as [requests, nodes] on `device`. Values on the host are checked here, others by the kernels."""
    if nodes > MAX_TREE_NODES:
        raise InputError(f"parents: expected a tree of at most {MAX_TREE_NODES} nodes, got {nodes}")
    tree = arguments.integers("parents", parents, ranks=(1, 2), columns=nodes)
    if tree.shape not in ((nodes,), (requests, nodes)):
        raise InputError(f"parents: expected shape [{nodes}] or [{requests}, {nodes}], got {list(tree.shape)}")
    if tree.is_cpu:
        for row in tree.reshape(-1, nodes).tolist():
            if row[0] != -1 or any(not 0 <= row[node] < node for node in range(1, nodes)):
                raise InputError(f"parents: expected -1 for the root and each parent before its child, got {row}")
    return arguments.on_device("parents", tree, device).expand(requests, nodes)


def _check_table(table: Tensor) -> None:
    if not isinstance(table, Tensor) or table.dtype not in arguments.INTEGER_DTYPES or table.dim() != 2:
        raise InputError(f"table: expected a 2-D int32 or int64 tensor, got {arguments.describe(table)}")
    if table.numel() and table.shape[1] > 1 and table.stride(1) != 1:
        raise InputError(f"table: expected contiguous rows, got strides {list(table.stride())}")


def _count_tokens(new_lens: list[int], bound: int | None) -> int:
    if min(new_lens, default=0) < 0:
        raise InputError(f"new_lens: expected lengths of at least 0, got {min(new_lens)}")
    total = sum(new_lens)
    if bound is not None and bound < total:
        raise CapacityError(f"num_tokens: expected at least {total}, the sum of new_lens, got {bound}")
    return total if bound is None else bound
