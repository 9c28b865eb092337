"""Selection over the layouts that aiter reads, of which the conformance suite has few."""

import dataclasses

from portable_nsa.conformance.case import SELECT, Group
from portable_nsa.conformance.cases.select import selects
from portable_nsa.conformance.spec import BRIEF, STEPS, Setup, Step

_SHUFFLED = Setup(latent=None, index="fp8_preshuffled")
# Enough tokens for its ragged kernel. The requests' rows are out of order, and one request is padding.
_PREFILL = Step([230, -1, 500], [60, 1, 36], rows=[2, 1, 0], spare_tokens=2)

_GROUP = Group("aiter", SELECT)
for _name, _changes, _step in (
    ("verify", {}, STEPS["verify"]),
    ("mixed-64-heads", {"index_heads": 64}, STEPS["mixed"]),
    ("tree", {}, STEPS["tree"]),
    ("slot-table", {"slot_table": True}, BRIEF),
    ("page-size-1", {"index": "fp8", "page_size": 1}, BRIEF),
    ("page-size-16", {"page_size": 16}, BRIEF),
    ("page-size-256-with-stride", {"page_size": 256, "page_gap": 272}, BRIEF),
    ("in-passes-24-heads", {"index_heads": 24, "workspace_bytes": 9000}, BRIEF),
    ("prefill", {}, _PREFILL),
    ("prefill-in-passes", {"index": "fp8", "page_size": 1, "workspace_bytes": 1700 << 10}, _PREFILL),
):
    _GROUP.add(_name, selects, dataclasses.replace(_SHUFFLED, **_changes), _step)

CASES = {case.name: case for case in _GROUP.cases}
