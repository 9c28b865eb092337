"""The suite is itself tested: it catches every planted fault, and by a wrong result, not by a slip in the planting."""

import broken_providers
import pytest
import torch
from broken_providers import BROKEN

from portable_nsa.conformance.case import Size
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
from portable_nsa.conformance.worker import judge
from portable_nsa.reference import formats
from portable_nsa.reference.attend import attend
from portable_nsa.reference.compare import FP8_ATTENTION_TOLERANCE, Mismatch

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
    "short_prompts_ignore_picks": "attend/short-prompts",
    "later_rows_get_a_weight_of_zero": "attend/short-prompts",
    "sampled_threshold_too_high": "topk/misleading-samples",
    "sampled_threshold_too_low": "topk/misleading-samples",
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


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("siblings_are_attended", "attend/ignored-picks-tree"),
        ("causal_off_by_one", "attend/ignored-picks"),
        ("minus_one_is_position_0", "faults/minus-one-is-not-slot-0"),
        ("two_percent_off", "attend/decode"),
        ("sink_ignored", "attend/sink"),
        ("lse_in_base_2", "attend/lse"),
        ("spare_rows_not_written", "faults/queries-padded"),
        ("pick_2047_dropped", "attend/every-pick-real-k"),
        ("siblings_are_selected", "select/tree"),
        ("selection_misses_itself", "select/verify"),
        ("no_relu", "select/decode"),
        ("page_offset_in_32_bits", "faults/far-index-page-select"),
    ],
)
def test_fault_is_caught_at_a_fixed_geometry(fault, case, device):
    result = judge(CASES[case], device, f"module:broken_providers:fixed_{fault}")
    wrong, place = result.message.splitlines()  # an exception would have a traceback
    assert result.status == "failed" and wrong.startswith(("out[", "lse[", "picks["))
    assert place in (
        "at glm-5, TP 1, fp8 rows, fp8 keys, pages of 64",
        "at deepseek-v3.2, TP 8, fp8 rows, fp8_preshuffled keys, pages of 16",
    )


@pytest.mark.parametrize(
    "fault", ["0_dropped", "2047_dropped", "64_repeated", "2047_repeated", "0_shifted", "1023_shifted"]
)
def test_one_wrong_pick_of_2048_is_caught_at_the_quick_level(fault, device):
    case = CASES["attend/every-pick-real-k"]
    assert case.size is Size.SMALL
    with pytest.raises(Mismatch):
        execute(case, device, f"module:broken_providers:pick_{fault}")


@pytest.mark.parametrize("case", ["attend/every-pick", "attend/every-pick-real-k"])
def test_losing_any_pick_would_pass_even_the_tolerance_for_fp8(case, device, monkeypatch):
    changes = {}

    def measured(call):
        for token, picks in enumerate(call.picks):
            row, picks = int(call.tokens.rows[token]), picks[picks >= 0].long()
            latents = formats.read_latent(call.cache, call.tokens.table[row, picks // 64] * 64 + picks % 64)
            q = torch.cat([call.q_nope[token], call.q_rope[token]], dim=1).float()
            weights, values = (q @ latents.T * call.scale).softmax(1), latents[:, :512]
            out = weights @ values
            change = (weights / (1 - weights) * torch.cdist(out, values)).norm(dim=0) / out.norm()
            if len(picks) > 1:
                changes[row] = torch.maximum(changes.get(row, change), change)
        attend(call)

    name = f"measures_{case[7:].replace('-', '_')}"
    monkeypatch.setattr(broken_providers, name, broken_providers.provider("attend", measured), raising=False)
    execute(CASES[case], device, f"module:broken_providers:{name}")
    assert len(changes[0]) in (256, 2048)
    assert min(change.min() for change in changes.values()) > FP8_ATTENTION_TOLERANCE


def test_a_provider_without_an_lse_is_still_held_to_the_tree_mask(device):
    with pytest.raises(Mismatch):
        execute(CASES["attend/ignored-picks-tree"], device, "module:broken_providers:gives_no_lse")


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
