"""The suite is itself tested: it catches every planted fault, and by a wrong result, not by a slip in the planting."""

import pytest
from broken_providers import BROKEN

from portable_nsa.conformance.case import Size
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
from portable_nsa.conformance.worker import judge
from portable_nsa.reference.compare import Mismatch

# The case that is there for each fault. All are in the quick level, but for two about memory.
CAUGHT_BY = {
    "stale_padding": "plan/update",
    "negative_prefix_is_zero": "faults/negative-padding-length",
    "tree_position_is_node": "plan/tree",
    "ancestors_in_32_bits": "plan/tree-of-64",
    "silent_overflow": "plan/outruns-table",
    "padding_writes_slot_0": "faults/padding-writes-slot-0",
    "writes_wrong_flavour": "faults/writes-e4m3fn",
    "keys_not_rotated": "store/fp8",
    "keys_not_preshuffled": "store/raw-and-preshuffled",
    "cast_does_not_saturate": "store/raw-saturates",
    "no_relu": "faults/relu-on-each-head",
    "selection_misses_itself": "select/verify",
    "queries_not_rotated": "select/decode",
    "scores_in_fp16": "select/weights-and-ranges",
    "siblings_are_selected": "select/tree",
    "ignores_workspace": "faults/scores-in-little-memory",
    "page_offset_in_32_bits": "faults/far-index-page-select",
    "ties_go_to_the_last": "faults/some-tied",
    "unstable_order": "topk/ties",
    "ignores_low_bits": "topk/close",
    "nan_wins": "faults/nan-scores",
    "minus_zero_loses": "topk/ties",
    "tail_not_written": "topk/lengths-around-k",
    "all_zeros": "attend/real-k",
    "two_percent_off": "attend/decode",
    "causal_off_by_one": "attend/ignored-picks",
    "drops_last_block": "attend/77-picks",
    "clamps_picks_in_place": "faults/minus-one-is-not-slot-0",
    "minus_one_is_position_0": "faults/minus-one-is-not-slot-0",
    "reads_wrong_flavour": "faults/reads-fnuz",
    "scale_from_width": "attend/decode",
    "queries_in_fp8": "attend/peaked-fp8-8-heads",
    "latents_in_fp16": "attend/huge-fp8-8-heads",
    "siblings_are_attended": "attend/ignored-picks-tree",
    "lse_in_base_2": "attend/lse",
    "sink_ignored": "attend/sink",
    "spare_rows_not_written": "faults/queries-padded",
    "writes_past_the_end": "attend/decode",
    "bits_follow_the_batch": "layer/invariant",
    "accepts_on_equality": "accept/probability-0-is-rejected",
    "always_greedy": "accept/temperature-is-used",
    "top_p_ignored": "accept/top-p",
    "draft_probs_ignored": "accept/draft-probs",
    "accepts_unstored_nodes": "accept/with-plan",
    "index_keys_left_behind": "commit/fp8",
    "commits_backwards": "commit/fp8",
}


@pytest.mark.parametrize("fault", BROKEN)
def test_fault_is_caught(fault, device):
    case = CASES[CAUGHT_BY[fault]]
    assert case.size is Size.SMALL or fault in ("ignores_workspace", "page_offset_in_32_bits")
    with pytest.raises(Mismatch):
        execute(case, device, f"module:broken_providers:{fault}")


def test_attention_in_fp8_passes_only_if_declared_and_the_result_says_so(device):
    names = "declares_fp8", "hides_fp8"
    declared, hidden = (judge(CASES["attend/decode"], device, f"module:broken_providers:{name}") for name in names)
    assert (declared.status, declared.message) == ("passed", "within 5%, the tolerance for attention in fp8")
    assert (hidden.status, hidden.message[-17:]) == ("failed", "the limit is 0.01")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "all_zeros",
            r"out\[0, 0, \d+\]: got 0, expected \S+; token 0 has a relative L2 error of 1, and the limit is 0.01",
        ),
        ("writes_past_the_end", r"stray write 0 bytes past the end of a torch.bfloat16 buffer of shape \[5, 8, 512\]"),
        ("tail_not_written", r"picks\[0\]: position 2139062143 was picked twice"),
        ("keys_not_rotated", r"cache.index\[page, byte\]\[\d+, \d+\]: got \d+, expected \d+"),
        ("no_relu", r"picks\[1\]: position 0 was left out, scoring 3; the cut is 3|position 1 was picked, scoring 2"),
    ],
)
def test_failure_names_the_first_differing_element(fault, message, device):
    with pytest.raises(Mismatch, match=message):
        execute(CASES[CAUGHT_BY[fault]], device, f"module:broken_providers:{fault}")
