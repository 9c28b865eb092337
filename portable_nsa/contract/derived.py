"""What the planner derives for the models that extend DeepSeek-V3.2's rules.

Their keys, and sometimes their rows, are not one for each token. So the planner describes the step a second time,
counted in keys: the same table with smaller pages, and for each token how many keys it may score. With that and a like
view of the cache, a layer's kernels serve these models without knowing of them.
"""

import dataclasses

import torch
from torch import Tensor

from ..config import Config
from ..errors import InputError, UnsupportedError
from .schedule import Schedule
from .tokens import Tokens

# A pooling state is fp32 [table rows, ring, 2 * width + STATE_TAIL]. The token at position p has entry p % ring: its
# values, its gates, and then p + 1, by which a reader knows that nothing else has been written there since.
STATE_TAIL = 4


def span(config: Config) -> int:
    """The tokens that one pooled value is made of."""
    return config.ratio * (1 + config.overlap)


def least_ring(config: Config, drafts: int) -> int:
    """After a step of `drafts` tokens of which only the root is kept, the span's earlier tokens must still be there."""
    return span(config) + drafts - 2


@dataclasses.dataclass(frozen=True, eq=False)
class Keys:
    """A step counted in keys. Token p may score `max(p + 1 - lag, 0) // ratio` of them, and is padding if that is 0.

    So a request's tokens may see equally many, and a live token's slot need not be that of the last key that it sees.
    """

    ratio: int
    lag: int
    block_size: int
    scored: Tokens
    stored: Tokens  # the same, but a token is live only if it finishes a group, and its slot is that group's
    blocks: Tokens  # the same, but `positions` and `visible` count candidate blocks


@dataclasses.dataclass(frozen=True, eq=False)
class Derived:
    keys: Keys | None  # None where the plan's own tokens will do
    window: Tensor | None  # int32 [max_tokens, window]: the picks of each token's window
    every_row: Tensor | None  # int32 [1, rows]: as picks, a token's visible rows, since `attend` ignores the others

    @classmethod
    def allocate(cls, config: Config, tokens: Tokens, batch_invariant: bool) -> "Derived":
        limits, device = tokens.limits, tokens.slots.device
        if limits.trees:
            raise UnsupportedError(
                f"parents: a tree of drafts cannot be verified with {', '.join(config._extensions())}, since its "
                "branches would fill the same groups, windows and blocks differently. Use a chain"
            )
        if limits.page_size % config.ratio:
            raise InputError(
                f"page_size: expected a multiple of {config.ratio}, the tokens in a group, got {limits.page_size}"
            )
        with torch.inference_mode(False):
            counted = config.ratio > 1 or config.local or config.blocks
            keys = _keys(config, tokens, batch_invariant) if counted else None
            window = tokens.slots.new_full((limits.max_tokens, config.window), -1) if config.window else None
            every_row = None
            if keys and not config.topk:
                every_row = torch.arange(max(1, keys.scored.limits.capacity), dtype=torch.int32, device=device)[None]
        return cls(keys, window, every_row)


def _keys(config: Config, tokens: Tokens, invariant: bool) -> Keys:
    own, capacity = tokens.limits, tokens.limits.capacity // config.ratio
    sizes = own.max_requests, own.max_tokens, own.workspace_bytes
    schedule = Schedule.fit(config, capacity, *sizes, invariant, own.uniform)
    limits = own._replace(
        page_size=own.page_size // config.ratio, capacity=capacity, topk=config.topk, schedule=schedule
    )
    scored = Tokens.allocate(limits, tokens.table, tokens.record)
    slots, positions, visible = (torch.zeros_like(scored.slots) for _ in range(3))
    stored = dataclasses.replace(scored, slots=slots)
    blocks = dataclasses.replace(
        scored, limits=limits._replace(topk=config.blocks), positions=positions, visible=visible
    )
    return Keys(config.ratio, config.local, config.block_size, scored, stored, blocks)
