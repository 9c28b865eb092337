"""The CUDA C++ kernels compile cleanly without a GPU."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re

import pytest
import torch

pytest.importorskip("cuda.bindings")

from support.hopper import H100, KERNELS, launched, launches

import portable_nsa as nsa
from portable_nsa.backends.cuda.hopper import provider
from portable_nsa.backends.cuda.jit import nvrtc
from portable_nsa.bench.workloads import GROUPS, WORKLOADS
from portable_nsa.conformance.case import Size
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
from portable_nsa.reference.compare import Mismatch
from portable_nsa.tables import shape

# The compiler only remarks on what costs most: serialised products, and register limits that it ignored.
REMARKS = "warning|Performance Loss|ignored"
_LOGS = {}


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
    many = {("attend_many_heads", False), ("attend_many_fp8", True)}
    assert reached == {("attend_few_heads", False), ("attend_few_heads", True), *many}
    for program in programs:
        assert not spills(program) and not re.search(REMARKS, report(program)), program.constants


@pytest.mark.parametrize(("latent_format", "kernel"), [("fp8", "attend_many_fp8"), ("plain", "attend_many_heads")])
@pytest.mark.parametrize(("heads", "tokens"), [(8, 8), (16, 4), (32, 2)])
def test_the_kernels_that_share_rows_compile_without_spills(latent_format, kernel, heads, tokens):
    config = dataclasses.replace(WORKLOADS["1"].config, heads=heads)
    programs = launched(config, 1, 512, 8192, latent_format=latent_format)
    sharing = [program for program in programs if program.constants.get("TOKENS") == tokens]
    assert [program.name for program in sharing] == ["unite", kernel]
    for program in sharing:
        assert not spills(program) and not re.search(REMARKS, report(program)), program.constants


@pytest.mark.parametrize(("heads", "tokens"), [(8, [8]), (16, [4]), (24, [2]), (33, [1]), (128, [1])])
def test_a_prompt_is_widened_once_by_kernels_without_spills(heads, tokens):
    programs = launched(dataclasses.replace(WORKLOADS["1"].config, heads=heads), 1, 1024, 2048)
    many = [program.constants for program in programs if program.name == "attend_many_heads"]
    assert [(each["TOKENS"], each["WIDENED"], each["FP8"]) for each in many] == [(n, True, False) for n in tokens]
    assert "widen" in [program.name for program in programs]
    for program in programs:
        assert not spills(program) and not re.search(REMARKS, report(program)), variant(program)


def test_the_cases_that_a_sanitizer_runs_reach_every_variant_of_attention():
    with launches() as programs:
        for name, case in CASES.items():
            if name.startswith("attend/") and case.size is Size.SMALL and ("heads" in name or "invariant" in name):
                with contextlib.suppress(Mismatch):  # nothing runs, so only the launches count
                    execute(case, "cpu", "hopper")
    assert attention_kernels().keys() - set(map(variant, programs)) == set()


@pytest.mark.parametrize(("requests", "new", "kernels"), [(24, 1, 1), (66, 1, 1), (1, 1024, 2)])
def test_raw_rows_of_many_heads_compile_without_spills(requests, new, kernels):
    programs = launched(WORKLOADS["9"].config, requests, new, 2048, latent_format="fp8_raw")
    attending = [program for program in programs if program.name.startswith(("widen", "attend_many"))]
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
