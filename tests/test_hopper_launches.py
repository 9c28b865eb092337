"""Which CUDA C++ kernels an H100 would launch, and with what grids."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

pytest.importorskip("cuda.bindings")

from support.hopper import H100, KERNELS, launches, run_layer

import portable_nsa as nsa
from portable_nsa.backends.cuda.common import attend, topk
from portable_nsa.backends.cuda.hopper import provider, score
from portable_nsa.backends.cuda.jit.program import Program
from portable_nsa.bench.workloads import WORKLOADS
from portable_nsa.conformance.case import Size
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
from portable_nsa.reference.compare import Mismatch
from portable_nsa.tables import shape


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        ("prompts", {"widen", "unite", "attend_many_heads", "attend_few_heads"}),
        ("prompts-24-heads", {"widen", "unite", "attend_many_heads", "attend_many_fp8"}),
        ("prompts-72-heads", {"widen", "attend_many_heads"}),
        ("prompts-72-heads-free-scales", {"attend_many_fp8"}),
        ("fp8", {"unite", "attend_many_fp8", "attend_few_heads"}),
    ],
)
def test_conformance_has_prompts_on_both_sides_of_the_widened_copy(case, kernels):
    with launches() as programs, contextlib.suppress(Mismatch):  # nothing runs, so only the launches count
        execute(dataclasses.replace(CASES[f"attend/neighbours-{case}"], size=Size.SMALL), "cpu", "hopper")
    assert {each.name for each in programs} - {"store"} == kernels


@pytest.mark.parametrize(("case", "kernel"), [("", "attend_many_heads"), ("-free-scales", "attend_many_fp8")])
def test_conformance_has_prompts_that_end_in_a_wave_of_lone_blocks(case, kernel):
    case = dataclasses.replace(CASES[f"attend/neighbours-long-prompts-72-heads{case}"], size=Size.SMALL)
    with (
        launches() as programs,
        mock.patch.object(attend.PARAMS, "packer", wraps=attend.PARAMS.packer) as packer,
        contextlib.suppress(Mismatch),
    ):
        execute(case, "cpu", "hopper")
    assert (programs[-1].name, packer.call_args.kwargs["lone_blocks"]) == (kernel, H100.units)


@pytest.mark.parametrize(("heads", "queries"), [(9, 16), (24, 32), (40, 48), (64, 64), (72, 48), (96, 48), (128, 64)])
def test_a_block_on_fp8_rows_takes_no_more_heads_than_it_needs(heads, queries):
    fp8, plain = (provider.MANY_HEADS.kernel("sm_90", {"FP8": each}, heads) for each in (True, False))
    assert (fp8.constants["QUERIES"], plain.constants["QUERIES"]) == (queries, 64)


@pytest.mark.parametrize(("batch_invariant", "kernel"), [(False, "attend_many_fp8"), (True, "attend_few_heads")])
def test_a_prefill_of_16_heads_leaves_batch_invariance_its_splits(batch_invariant, kernel):
    config, table = WORKLOADS["5"].config, torch.zeros(1, 512, dtype=torch.int32)
    with launches() as programs:
        attn = nsa.SparseAttention(config, device="cpu", kernels=KERNELS, batch_invariant=batch_invariant)
        q, picks = torch.empty(2048, 16, 576, dtype=torch.bfloat16), torch.zeros(2048, 2048, dtype=torch.int32)
        plan = attn.plan(nsa.Batch.extend(table, [0], [2048]))
        attn.attend(plan, nsa.Cache.allocate(config, 1, device="cpu"), q, picks)
    assert programs[-1].name == kernel


@pytest.mark.parametrize(("heads", "tokens", "splits"), [(64, 24, 5), (128, 32, 2), (128, 66, 1), (128, 4096, 1)])
def test_a_batch_of_many_heads_is_split_until_it_fills_the_card(heads, tokens, splits):
    common = {"FP8": True}
    assert provider.MANY_HEADS.grid(H100, common, shape.Shape("attend", heads, tokens=tokens), 2048, None)[1:] == (
        heads // 64 * splits,
        splits,
    )


def blocks_launched(config, requests, new):
    with launches(), mock.patch.object(Program, "launch", autospec=True) as launch:
        run_layer(config, requests, new, 4096)
    return {call.args[0].name: call.args[2] for call in launch.call_args_list}


@pytest.mark.parametrize(
    ("heads", "requests", "new", "expected"),
    [
        (8, 1, 2048, {"topk": 264, "unite": 256, "attend_many_heads": 132, "attend_few_heads": 264}),
        (8, 512, 4, {"topk": 2048, "unite": 256, "attend_many_fp8": 256, "attend_few_heads": 2048}),
        (16, 1, 1024, {"attend_many_heads": 132, "attend_few_heads": 1024}),  # which has no registers for a loop
        (128, 1, 528, {"attend_many_heads": 132}),
        (128, 1, 529, {"attend_many_heads": 264}),  # no block has more than eight tasks
        (128, 1, 2112, {"attend_many_heads": 4 * 132}),
        (128, 1, 2178, {"attend_many_heads": 4 * 132 + 132}),  # the last wave has one task each
        (128, 132, 4, {"attend_many_fp8": 1056}),
    ],
)
def test_only_a_prompts_blocks_take_several_tasks(heads, requests, new, expected):
    config = dataclasses.replace(WORKLOADS["1"].config, heads=heads)
    assert blocks_launched(config, requests, new).items() >= expected.items()


def test_top_k_discards_only_the_scores_of_a_fused_selection():
    with launches(), mock.patch.object(topk._PARAMS, "packer", wraps=topk._PARAMS.packer) as packer:
        nsa.topk(torch.zeros(1, 9000), [9000], 2048, kernels=KERNELS)
        for blocks in (0, 256):  # candidate blocks are ranked by the same scores
            config = dataclasses.replace(WORKLOADS["1"].config, blocks=blocks, block_size=8)
            attn = nsa.SparseAttention(config, device="cpu", kernels=KERNELS)
            plan = attn.plan(nsa.Batch.decode(torch.zeros(1, 256).int(), [9000]))
            inputs = (torch.empty(1, *shape, dtype=torch.bfloat16) for shape in ((32, 128), (32,)))
            ranked = {"blocks_out": torch.zeros(1, blocks).int()} if blocks else {}
            attn.select(plan, nsa.Cache.allocate(config, 1, device="cpu"), *inputs, **ranked)
    assert [bool(call.kwargs["spent_scores"]) for call in packer.call_args_list] == [False, True, False, False]


def select_on(requests, new, capacity, **options):
    """The kernels of a `select`, the least row with maxima that each was told, and the floats of scratch."""
    config, table = WORKLOADS["1"].config, torch.zeros(requests, capacity // 64, dtype=torch.int32)
    with (
        launches() as programs,
        mock.patch.object(topk._PARAMS, "packer", wraps=topk._PARAMS.packer) as picking,
        mock.patch.object(score._PARAMS, "packer", wraps=score._PARAMS.packer) as scoring,
        mock.patch.object(score, "new_scratch", wraps=score.new_scratch) as allocate,
    ):
        attn = nsa.SparseAttention(config, device="cpu", kernels=KERNELS, **options)
        plan = attn.plan(nsa.Batch.extend(table, [0] * requests, [new] * requests))
        inputs = (torch.empty(requests * new, *shape, dtype=torch.bfloat16) for shape in ((32, 128), (32,)))
        attn.select(plan, nsa.Cache.allocate(config, 1, device="cpu"), *inputs)
    long_rows = {each.call_args.kwargs["long_row"] for each in (picking, scoring)}
    return programs, long_rows, len(score.new_scratch(*allocate.call_args.args))


@pytest.mark.parametrize(
    ("requests", "new", "capacity", "workspace", "kept"),
    [
        (1, 512, 1 << 17, 16 << 20, True),
        (1, 160, 1 << 17, 256 << 20, True),  # in one pass
        (1, 160, 1 << 17, 80 << 20, False),  # whose scores fill the workspace
        (1, 512, 1 << 16, 16 << 20, False),
        (1, 64, 1 << 17, 16 << 20, False),  # clusters share so few rows
        (64, 4, 1 << 17, 16 << 20, False),
    ],
)
def test_long_prefills_keep_maxima_within_the_workspace(requests, new, capacity, workspace, kept):
    programs, (long_row,), floats = select_on(requests, new, capacity, workspace_bytes=workspace)
    assert (long_row <= capacity) == kept and 4 * floats <= workspace
    assert not kept or all(program.constants["MAXIMA"] for program in programs)


@pytest.mark.parametrize(("capacity", "kernels"), [(2048, ["topk"]), (2112, ["score", "topk"])])
def test_a_table_within_top_k_is_not_scored(capacity, kernels):
    assert [program.name for program in select_on(1, 300, capacity)[0]] == kernels


def test_few_rows_of_a_large_plan_launch_few_passes():
    config, table = WORKLOADS["1"].config, torch.zeros(1, 1 << 14, dtype=torch.int32)
    with launches() as programs:
        attn = nsa.SparseAttention(config, device="cpu", kernels=KERNELS)
        plan = attn.plan(nsa.Batch.verify(table, [8188], 4), max_requests=256, max_tokens=1024)
        inputs = (torch.empty(4, *shape, dtype=torch.bfloat16) for shape in ((32, 128), (32,)))
        attn.select(plan, nsa.Cache.allocate(config, 1, device="cpu"), *inputs)
    assert plan._tokens.limits.schedule.passes > 20
    assert [program.name for program in programs] == ["score", "topk"]


@pytest.mark.parametrize(
    ("case", "kernel", "constants"),
    [
        ("topk/one-long-row", "topk", {"BLOCKS": 1}),
        ("topk/many-short-rows", "topk", {"BLOCKS": 2}),
        ("select/decode", "score", {"TMA": True}),
        ("select/slot-table", "score", {"TMA": True, "TABLE_PAGE": 1}),
        ("select/slot-table-preshuffled", "score", {"TMA": False}),
    ],
)
def test_the_cases_that_a_sanitizer_runs_reach_each_variant_of_selection(case, kernel, constants):
    with launches() as programs, contextlib.suppress(Mismatch):  # nothing runs, so only the launches count
        execute(CASES[case], "cpu", "hopper")
    assert CASES[case].size is Size.SMALL
    assert any(each.name == kernel and each.constants.items() >= constants.items() for each in programs)


@pytest.mark.parametrize("case", [name for name in CASES if name.startswith("select/long-rows")])
def test_the_cases_of_long_rows_reach_the_maxima(case):
    with (
        launches(),
        mock.patch.object(topk._PARAMS, "packer", wraps=topk._PARAMS.packer) as packer,
        mock.patch.object(Program, "launch", side_effect=Mismatch("launched")),
        pytest.raises(Mismatch, match="launched"),
    ):
        execute(dataclasses.replace(CASES[case], size=Size.SMALL), "cpu", "hopper")
    assert packer.call_args.kwargs["long_row"] < packer.call_args.kwargs["width"] - 2048
