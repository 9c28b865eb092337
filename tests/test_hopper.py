"""The CUDA C++ kernels compile cleanly without a GPU, step aside where they cannot, and bear extreme inputs."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

pytest.importorskip("cuda.bindings")

from support.hopper import H100, KERNELS, launches

import portable_nsa as nsa
from portable_nsa.backends.cuda.common import topk
from portable_nsa.backends.cuda.hopper import passes, provider, score
from portable_nsa.backends.cuda.jit import driver, nvrtc, structs
from portable_nsa.backends.cuda.jit.program import Program
from portable_nsa.bench.data import SharedCaches, WorkloadData
from portable_nsa.bench.stages import Stages
from portable_nsa.bench.workloads import GROUPS, WORKLOADS
from portable_nsa.conformance.case import Size
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
from portable_nsa.devices import target
from portable_nsa.reference.compare import Mismatch
from portable_nsa.tables import shape

# The compiler only remarks on what costs most: serialised products, and register limits that it ignored.
REMARKS = "warning|Performance Loss|ignored"
_LOGS = {}


def launched(config, requests, new, context, *, table_page=64, tree=False, **formats):
    """The programs of one layer."""
    with launches() as programs:
        table, prefixes = torch.zeros(requests, context // table_page, dtype=torch.int32), [context - new] * requests
        if tree:
            batch = nsa.Batch.verify(table.long(), prefixes, new, parents=[-1] + [0] * (new - 1), page_size=table_page)
        else:
            batch = nsa.Batch.extend(table, prefixes, [new] * requests, page_size=table_page)
        attn, width = nsa.SparseAttention(config, device="cpu", kernels=KERNELS), 512 + config.rope_dim
        shapes = (config.heads, width), (width,), (config.index_heads, 128), (128,), (config.index_heads,)
        inputs = (torch.empty(requests * new, *shape, dtype=formats.get("dtype", torch.bfloat16)) for shape in shapes)
        attn(attn.plan(batch), nsa.Cache.allocate(config, 1, device="cpu", **formats), *inputs)
    in_passes = [program for program in programs if programs.count(program) > 1]
    return (
        programs
        + [{"score": score.SCORE, "topk": topk.TOPK}[each.name].relayed(each) for each in in_passes]
        + [passes.POST.variant("sm_90")] * bool(in_passes)
    )


def variant(program):
    return program.name, *sorted(program.constants.items())


def report(program):
    if (key := variant(program)) not in _LOGS:
        _LOGS[key] = nvrtc.compile_source(program.name, program.arch, *program.texts(), "--ptxas-options=-v")[1]
    return _LOGS[key]


def spills(program):
    return max(map(int, re.findall(r"(\d+) bytes spill stores", report(program))))


def check(programs):
    assert {program.name.partition("_")[0] for program in programs} >= {"store", "score", "topk", "attend"}
    for program in programs:
        assert not re.search(REMARKS, report(program)), report(program)
        assert "bytes smem" not in report(program)  # CUDA 12 allows a kernel 48 KB of that, the static kind


def test_the_compiler_is_the_one_that_was_asked_for():
    assert nvrtc.version().startswith(os.environ.get("EXPECTED_NVRTC", "1"))


def test_the_ten_workloads_compile_without_spills():
    for workload in GROUPS["main"]:
        sizes = len(workload.contexts), workload.new, workload.contexts[0]
        programs = launched(workload.config, *sizes, latent_format=workload.latent_format)
        check(programs)
        for program in programs:
            assert not re.search(r"[1-9]\d* bytes (stack frame|spill)", report(program)), (
                workload.name,
                program.constants,
            )


def test_top_k_leaves_the_l1_cache_room_for_its_sample():
    [picking] = [each for each in launched(WORKLOADS["2"].config, 8, 4, 32768) if each.name == "topk"]
    assert picking.shared_bytes + 1024 <= 196 << 10  # the next size of Hopper's shared memory halves the L1 cache


@functools.cache
def attention_kernels():
    """Every variant of attention that the launch settings can choose, on the models' own cache and table."""
    config, programs = WORKLOADS["1"].config, set()
    batch = nsa.Batch.decode(torch.zeros(1, 1, dtype=torch.int32), [0])
    limits = nsa.SparseAttention(config, device="cpu").plan(batch)._tokens.limits
    attend = provider.load(H100)["attend"].objections.__self__
    with launches():
        for latent_format in ("fp8", "plain"):
            layout = nsa.Cache.allocate(config, 1, device="cpu", latent_format=latent_format).layout
            for heads, tokens in itertools.product((1, 8, 9, 16, 32, 33, 128), (shape.LARGEST, *range(1, 1200))):
                facts = shape.of_attend(config, layout, torch.bfloat16, tokens)._replace(heads=heads)
                for batch_invariant in {False, tokens == shape.LARGEST}:
                    programs.add(attend.grid(facts, 64, limits, layout, batch_invariant, None).kernel)
    return {variant(program): program for program in programs}


def test_every_variant_of_attention_compiles_without_spills():
    programs = attention_kernels().values()
    reached = {(program.name, bool(program.constants["FP8"])) for program in programs}
    assert reached == set(itertools.product(("attend_few_heads", "attend_many_heads"), (False, True)))
    for program in programs:
        assert not spills(program) and not re.search(REMARKS, report(program)), program.constants


@pytest.mark.parametrize("latent_format", ["fp8", "plain"])
@pytest.mark.parametrize(("heads", "tokens"), [(8, 8), (16, 4), (32, 2)])
def test_the_kernels_that_share_rows_compile_without_spills(latent_format, heads, tokens):
    config = dataclasses.replace(WORKLOADS["1"].config, heads=heads)
    programs = launched(config, 1, 512, 512, latent_format=latent_format)
    sharing = [program for program in programs if program.constants.get("TOKENS") == tokens]
    assert [program.name for program in sharing] == ["unite", "attend_many_heads"]
    for program in sharing:
        assert not spills(program) and not re.search(REMARKS, report(program)), program.constants


@pytest.mark.parametrize(("heads", "tokens"), [(8, [8]), (16, [4]), (24, [2, 1]), (128, [1])])
def test_a_prompt_is_widened_once_by_kernels_without_spills(heads, tokens):
    programs = launched(dataclasses.replace(WORKLOADS["1"].config, heads=heads), 1, 1024, 2048)
    many = [program.constants for program in programs if program.name == "attend_many_heads"]
    assert [(each["TOKENS"], each["WIDENED"], each["FP8"]) for each in many] == [(n, True, False) for n in tokens]
    assert "widen" in [program.name for program in programs]
    for program in programs:
        assert not spills(program) and not re.search(REMARKS, report(program)), variant(program)


@pytest.mark.parametrize(
    ("case", "widens"),
    [
        ("prompts", True),
        ("prompts-72-heads", True),
        ("prompts-72-heads-free-scales", False),
    ],
)
def test_conformance_has_prompts_on_both_sides_of_the_widened_copy(case, widens):
    with launches() as programs, contextlib.suppress(Mismatch):  # nothing runs, so only the launches count
        execute(dataclasses.replace(CASES[f"attend/neighbours-{case}"], size=Size.SMALL), "cpu", "hopper")
    assert {"attend_many_heads", *["widen"] * widens} == {each.name for each in programs} & {
        "attend_many_heads",
        "widen",
    }


@pytest.mark.parametrize(("heads", "tokens", "splits"), [(64, 24, 5), (128, 32, 2), (128, 66, 1), (128, 4096, 1)])
def test_a_batch_of_many_heads_is_split_until_it_fills_the_card(heads, tokens, splits):
    common = {"FP8": True}
    assert provider.MANY_HEADS.grid(H100, common, shape.Shape("attend", heads, tokens=tokens), 2048, None)[1:] == (
        heads // 64 * splits,
        splits,
    )


def blocks_launched(config, requests, new):
    with launches(), mock.patch.object(Program, "launch", autospec=True) as launch:
        attn, table = nsa.SparseAttention(config, device="cpu", kernels=KERNELS), torch.zeros(requests, 64).int()
        plan = attn.plan(nsa.Batch.extend(table, [0] * requests, [new] * requests))
        shapes = (config.heads, 576), (576,), (config.index_heads, 128), (128,), (config.index_heads,)
        inputs = (torch.empty(requests * new, *shape, dtype=torch.bfloat16) for shape in shapes)
        attn(plan, nsa.Cache.allocate(config, 1, device="cpu"), *inputs)
    return {call.args[0].name: call.args[2] for call in launch.call_args_list}


@pytest.mark.parametrize(
    ("heads", "requests", "new", "expected"),
    [
        (8, 1, 2048, {"topk": 264, "unite": 256, "attend_many_heads": 132, "attend_few_heads": 264}),
        (8, 512, 4, {"topk": 2048, "unite": 256, "attend_many_heads": 256, "attend_few_heads": 2048}),
        (16, 1, 2048, {"attend_many_heads": 132, "attend_few_heads": 2048}),  # which has no registers for a loop
        (128, 1, 528, {"attend_many_heads": 132}),
        (128, 1, 529, {"attend_many_heads": 264}),  # no block has more than eight tasks
        (128, 132, 4, {"attend_many_heads": 1056}),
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


def test_the_cases_that_a_sanitizer_runs_reach_every_variant_of_attention():
    with launches() as programs:
        for name, case in CASES.items():
            if name.startswith("attend/") and case.size is Size.SMALL and ("heads" in name or "invariant" in name):
                with contextlib.suppress(Mismatch):  # nothing runs, so only the launches count
                    execute(case, "cpu", "hopper")
    assert attention_kernels().keys() - set(map(variant, programs)) == set()


def test_few_rows_of_a_large_plan_launch_few_passes():
    config, table = WORKLOADS["1"].config, torch.zeros(1, 1 << 14, dtype=torch.int32)
    with launches() as programs:
        attn = nsa.SparseAttention(config, device="cpu", kernels=KERNELS)
        plan = attn.plan(nsa.Batch.verify(table, [8188], 4), max_requests=256, max_tokens=1024)
        inputs = (torch.empty(4, *shape, dtype=torch.bfloat16) for shape in ((32, 128), (32,)))
        attn.select(plan, nsa.Cache.allocate(config, 1, device="cpu"), *inputs)
    assert plan._tokens.limits.schedule.passes > 20
    assert [program.name for program in programs] == ["score", "topk"]


@pytest.mark.parametrize(("requests", "new", "kernels"), [(24, 1, 1), (66, 1, 1), (1, 1024, 2)])
def test_raw_rows_of_many_heads_compile_without_spills(requests, new, kernels):
    programs = launched(WORKLOADS["9"].config, requests, new, 2048, latent_format="fp8_raw")
    attending = [program for program in programs if program.name in ("widen", "attend_many_heads")]
    assert len(attending) == kernels and attending[0].constants["RAW"]
    assert not any(map(spills, attending))


@pytest.mark.parametrize(("tp", "requests"), [(8, 4), (4, 140), (1, 24), (1, 140)])
def test_a_window_joins_the_picks_in_one_kernel_without_spills(tp, requests):
    config = nsa.Config.preset("deepseek-v4", tp)
    with launches() as programs:
        attn = nsa.SparseAttention(config, device="cpu", kernels=KERNELS)
        plan = attn.plan(nsa.Batch.decode(torch.zeros(requests, 1, dtype=torch.int32), [9] * requests, page_size=256))
        rows, window = (nsa.Cache.allocate(each, 1, page_size=256, device="cpu") for each in (config, config.sliding))
        q = torch.empty(requests, config.heads, 512, dtype=torch.bfloat16)
        attn.attend(plan, rows, q, torch.zeros(requests, config.topk, dtype=torch.int32), window=window)
    (program,) = programs
    assert program.constants["WINDOW"] == 128
    assert not spills(program) and not re.search(REMARKS, report(program))


def test_fp16_inputs_and_plain_keys_compile_without_spills():
    programs = launched(WORKLOADS["2"].config, 8, 4, 4096, dtype=torch.float16, index_format="plain")
    check(programs)
    assert all(program.constants["HALF"] for program in programs if program.name != "topk")
    assert not any(map(spills, programs))


def test_trees_over_a_slot_table_compile():
    check(launched(WORKLOADS["2"].config, 2, 6, 4096, table_page=1, tree=True, index_format="fp8_preshuffled"))


@pytest.mark.parametrize("tree", [False, True])
def test_passes_over_a_slot_table_compile(tree):
    programs = launched(WORKLOADS["7"].config, 24, 8, 1 << 20, table_page=1, tree=tree)
    check(programs)
    for program in programs:
        # The one known spill. Only an eager select of several passes over trees runs this variant.
        allowed = 40 if tree and program.name == "score" and program.constants["RELAYED"] else 0
        assert spills(program) <= allowed, variant(program)
    assert {program.name for program in programs if program.constants.get("RELAYED")} == {"score", "topk"}


def test_odd_geometry_compiles():
    config = nsa.Config(heads=20, index_heads=100, scale=1.0, rope_dim=0, topk=77)
    check(launched(config, 1, 3, 4800, table_page=48, page_size=48, latent_format="plain", hadamard=False))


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


@pytest.fixture
def uncompiled(forget, monkeypatch, tmp_path):
    """An H100 for which nothing has been compiled, in memory or on disk."""
    monkeypatch.setenv("PORTABLE_NSA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(target, "CPU", H100)


def providers_of_prefills(*lengths):
    config, found = WORKLOADS["1"].config, set()
    attn = nsa.SparseAttention(config, device="cpu", kernels={"plan": "reference"})
    for length in lengths:
        plan = attn.plan(nsa.Batch.extend(torch.zeros(1, 64, dtype=torch.int32), [0], [length]))
        lines = attn.explain(plan, nsa.Cache.allocate(config, 1, device="cpu")).splitlines()
        found |= {line.split()[1] for line in lines if not line.startswith((" ", "plan"))}
    return found


def test_a_kernel_that_does_not_compile_warns_once_and_is_not_compiled_again(uncompiled, monkeypatch):
    compiles = mock.Mock(side_effect=lambda *given, real=nvrtc.compile_source: real(*given, "--no-such-option"))
    monkeypatch.setattr(nvrtc, "compile_source", compiles)
    with pytest.warns() as caught:
        assert providers_of_prefills(1, 3, 700, 701, 702) == {"cuda"}
    names = sorted(call.args[0] for call in compiles.call_args_list)
    assert names == ["attend_few_heads", "score", "store", "topk"]
    assert (
        sorted(re.search(r"(\w+) steps aside.*does not compile.*no-such", str(each.message))[1] for each in caught)
        == names
    )


def test_a_missing_compiler_warns_once(uncompiled, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", mock.Mock(side_effect=RuntimeError("no libnvrtc")))
    with pytest.warns(RuntimeWarning, match="hopper steps aside.*no libnvrtc") as caught:
        assert providers_of_prefills(700, 701) == {"cuda"}
    assert len(caught) == 1


@pytest.mark.parametrize(("variable", "folder"), [("PORTABLE_NSA_CACHE_DIR", ""), ("XDG_CACHE_HOME", "portable_nsa")])
def test_a_tilde_in_the_cache_folder_is_the_home_folder(variable, folder, tmp_path, monkeypatch):
    monkeypatch.delenv("PORTABLE_NSA_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "~/kernels")
    nvrtc.build("empty", "sm_90", "", {})
    assert len(list((tmp_path / "kernels" / folder).glob("empty-*.cubin"))) == 1


def test_a_struct_is_filled_by_name_and_a_swapped_field_does_not_compile():
    pair = structs.Struct("Pair", "float first; i64 second;")
    assert pair.packer("second", first=0.0)(7) == pair.pack(first=0.0, second=7) == bytes(8) + (7).to_bytes(8, "little")
    with pytest.raises(TypeError, match="expected the fields"):
        pair.pack(first=0.0, third=7)
    (program, *_) = launched(WORKLOADS["1"].config, 1, 1, 64)
    text, headers = program.texts()
    swapped = headers["params.cuh"].replace("i64 limit, cache_slots;", "i64 cache_slots, limit;")
    with pytest.raises(nsa.UnsupportedError, match="static assertion failed"):
        nvrtc.compile_source(program.name, program.arch, text, headers | {"params.cuh": swapped})


def test_the_disk_cache_serves_whole_files_only(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTABLE_NSA_CACHE_DIR", str(tmp_path))
    source = 'extern "C" __global__ void empty() {}'
    cubin = nvrtc.build("empty", "sm_90", source, {})
    with mock.patch.object(nvrtc, "compile_source", side_effect=AssertionError("compiled again")):
        assert nvrtc.build("empty", "sm_90", source, {}) == cubin
    (path,) = tmp_path.iterdir()
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.write_bytes(path.read_bytes()[:-40])
    assert nvrtc.build("empty", "sm_90", source, {}) == cubin
    assert nvrtc.build("empty", "sm_90", source + " __device__ int other;", {}) != cubin


@pytest.fixture
def hopper(device):
    if target.of(device).arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    return device


def prefill(device, **changes):
    """A checked prefill of several passes."""
    workload = dataclasses.replace(WORKLOADS["wide-prefill"], **changes)
    stages = Stages(WorkloadData(workload, SharedCaches(device, sum(workload.pages))), "native")
    assert stages.plans[0]._tokens.limits.schedule.passes > 1
    stages.check()
    return stages


@pytest.mark.parametrize("capacity", [1 << 16, 1 << 20])
def test_an_eager_select_costs_two_launches_at_most_and_warms_a_capture(hopper, forget, capacity):
    stages = prefill(hopper, capacity=capacity)
    eager, graph = stages.picks[0].clone(), torch.cuda.CUDAGraph()
    with (
        mock.patch.object(driver.Function, "launch", autospec=True, side_effect=driver.Function.launch) as kernels,
        mock.patch.object(driver.Graph, "launch", autospec=True, side_effect=driver.Graph.launch) as graphs,
    ):
        stages.select(0)
    assert 0 < kernels.call_count + graphs.call_count <= 2
    stages.picks[0].zero_()
    with mock.patch.object(driver, "Function", side_effect=AssertionError("loaded late")), torch.cuda.graph(graph):
        stages.select(0)
    graph.replay()
    assert torch.equal(stages.picks[0], eager)


def test_queued_passes_survive_another_thread_and_eviction(hopper, forget):
    first, second = (prefill(hopper, contexts=(context,)) for context in (8192, 16384))
    expected = [stages.picks[0].clone() for stages in (first, second)]
    replay, other = driver.Graph.launch, threading.Thread(target=second.select, args=(0,))

    def let_the_other_cut_in(graph, stream):
        if threading.current_thread() is not other:
            other.start()
            other.join()
        replay(graph, stream)

    for stages in (first, second):
        stages.picks[0].zero_()
    torch.cuda._sleep(200_000_000)
    with mock.patch.object(driver.Graph, "launch", let_the_other_cut_in):
        first.select(0)
    forget()  # evicts the graphs and their mailboxes
    assert torch.equal(first.picks[0], expected[0]) and torch.equal(second.picks[0], expected[1])


@pytest.mark.parametrize("heads", [8, 16, 64])
@pytest.mark.parametrize("gains", [(1e4, 1e4), (1e8, 1), (1, 1e8)])
def test_logits_too_large_to_hold_a_scale_stay_exact(hopper, device, heads, gains):
    config, generator = nsa.Config.preset("glm-5", tp=64 // heads), torch.Generator(device).manual_seed(0)
    q, latent = (
        (gain * torch.randn(256, *shape, generator=generator, device=device)).bfloat16()
        for gain, shape in zip(gains, ((heads, 576), (576,)), strict=True)
    )
    batch = nsa.Batch.extend(torch.arange(4, device=device)[None], [0], [256])
    cache, outs = nsa.Cache.allocate(config, 4, device=device), []
    for kernels in ("reference", {"attend": "hopper"}):
        attn = nsa.SparseAttention(config, device=device, kernels=kernels)
        plan = attn.plan(batch)
        attn.store(plan, cache, latent, None)
        out = attn.attend(plan, cache, q, torch.arange(256, device=device).expand(256, -1))
        outs.append(out[-8:].double().flatten(1))  # each head takes one key, so among many some near tie would flip
    assert ((outs[1] - outs[0]).norm(dim=1) / outs[0].norm(dim=1)).max() < 0.01


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_roles_of_many_head_attention_meet_at_legal_barriers(hopper):
    sanitizer = "compute-sanitizer --tool synccheck --error-exitcode 1 --report-api-errors no --num-cuda-barriers 1024"
    case = "-m portable_nsa conformance --kernels hopper --sanitizer -k attend/invariant-plain-72-heads"
    command = [*sanitizer.split(), "--kernel-name", "regex=^attend_many", sys.executable, *case.split()]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0 and "hopper: 1 passed" in run.stdout, run.stdout[:4000] + run.stderr[:4000]
