"""A plan's arrays as kernels get them. include/tokens.cuh has the rules for reading them."""

import weakref

import torch

from ....contract.faults import Fault
from ....contract.schedule import SCORE_TILE, PlanLimits
from ....contract.tokens import Tokens
from .structs import Struct

TOKENS = Struct(
    "Tokens",
    """
    const Either<TABLE_INT64, i64, int>* table;
    const int* rows; const int* positions; const int* slots; const int* visible; const int* prefixes;
    const u64* ancestors;
    const int* group_sizes; const int* tile_starts; const int* tile_stops; const int* score_offsets;
    const int* pass_tokens; const int* pass_starts;
    i64* faults;
    i64 table_stride, max_tokens;
    """,
)

_packed: weakref.WeakKeyDictionary[Tokens, bytes] = weakref.WeakKeyDictionary()


def pack_tokens(tokens: Tokens) -> bytes:
    """A plan's arrays never move, so they are packed once."""
    if (packed := _packed.get(tokens)) is None:
        addresses = {name: getattr(tokens, name).data_ptr() for name in TOKENS.names[:-2]}
        packed = TOKENS.pack(**addresses, table_stride=tokens.table.stride(0), max_tokens=tokens.limits.max_tokens)
        _packed[tokens] = packed
    return packed


def token_constants(shape: PlanLimits | None = None, trees: bool = False) -> dict[str, int]:
    """What tokens.cuh needs. A kernel that reads no table passes no shape, and so has fewer variants."""
    table = {
        "TABLE_PAGE": shape.page_size if shape else 1,
        "TABLE_INT64": bool(shape and shape.table_dtype == torch.int64),
    }
    return table | {"TREES": shape.trees if shape else trees, "SCORE_TILE": SCORE_TILE, "SLOT_FAULT": Fault.SLOT}
