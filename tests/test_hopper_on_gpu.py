"""What only a Hopper GPU can show: relayed passes, races, extreme inputs and legal barriers."""

import dataclasses
import functools
import shutil
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

pytest.importorskip("cuda.bindings")


import portable_nsa as nsa
from portable_nsa.backends.cuda.common import maxima
from portable_nsa.backends.cuda.hopper import passes
from portable_nsa.backends.cuda.jit import driver
from portable_nsa.backends.cuda.jit.program import Program
from portable_nsa.bench.data import SharedCaches, WorkloadData
from portable_nsa.bench.stages import Stages
from portable_nsa.bench.workloads import WORKLOADS
from portable_nsa.devices import target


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


@pytest.mark.parametrize("keys", ["gaussian", "neighbours", "plateau"])
def test_reading_maxima_first_changes_no_pick(hopper, keys):
    changes = {"contexts": (200_003,), "new": 700, "keys": keys}
    with_maxima = prefill(hopper, **changes)
    assert maxima.of(with_maxima.plans[0]._tokens.limits, 2048).long_row < 200_000
    with mock.patch.object(maxima, "of", return_value=maxima.NONE):
        without = Stages(with_maxima.data, "native")
        without.select(0)
    assert torch.equal(with_maxima.picks[0], without.picks[0])


# Functions of ptx.cuh, and what to prefetch at their start. That clogs the queue which shared memory's loads take.
CLOGS = {
    "prefetch": ("DEVICE void prefetch(const void* address) {", "(u64)address ^ 8 * i"),
    "wait": ("DEVICE void wait(int phase) {", "CLOG + 128 * (16 * (threadIdx.x % 32) + i)"),
}


def clogged(function):
    """Within this, each kernel's launch is that of a build in which `function` clogs the queue."""
    opening, address = CLOGS[function]
    clog = f'UNROLL for (int i = 0; i < 16; ++i) asm volatile("prefetch.global.L2 [%0];" ::"l"({address}));'

    class Clogged(Program):
        def texts(self):
            kernel, headers = super().texts()
            before, after = headers["ptx.cuh"].split(opening)
            before = before.replace("#pragma once", "#pragma once\n__device__ char CLOG[1 << 16];")
            return kernel, headers | {"ptx.cuh": before + opening + clog + after}

    launch, twin = Program.launch, functools.cache(lambda own: Clogged(own.source, own.arch, own.constants))
    return mock.patch.object(Program, "launch", lambda program, *arguments: launch(twin(program), *arguments))


@pytest.mark.parametrize(
    ("function", "row", "slot_table"),
    [
        *((function, "10", slot_table) for function in CLOGS for slot_table in (False, True)),
        *(("wait", row, False) for row in ("1", "3", "6", "8", "small-dp", "prefill-h16")),
    ],
)
def test_tma_never_overwrites_a_stage_that_is_still_being_read(hopper, function, row, slot_table):
    workload = dataclasses.replace(WORKLOADS[row], slot_table=slot_table)
    stages = Stages(WorkloadData(workload, SharedCaches(hopper, sum(workload.pages)), copies=1), "native")
    stages.check()
    picks, out = stages.picks[0].clone(), stages.outs[0].clone()
    with clogged(function), mock.patch.object(passes, "_MOST_PASSES", 0):  # the relay would launch the usual builds
        for _ in range(10):
            stages.total(0)
            assert torch.equal(stages.picks[0], picks) and torch.equal(stages.outs[0], out)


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


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("gain", [1e3, 1e6])
def test_huge_logits_that_tie_get_equal_weights_in_every_tile(hopper, heads, gain):
    config, generator = nsa.Config.preset("glm-5", tp=64 // heads), torch.Generator(hopper).manual_seed(0)
    latent = torch.randn(512, 576, generator=generator, device=hopper).bfloat16()
    q = torch.zeros(512, heads, 576, dtype=torch.bfloat16, device=hopper)
    latent[:, -1], q[..., -1] = gain, gain * (1 + torch.rand(512, heads, generator=generator, device=hopper))
    attn = nsa.SparseAttention(config, device=hopper, kernels={"attend": "hopper"})
    cache = nsa.Cache.allocate(config, 8, latent_format="plain", device=hopper)
    plan = attn.plan(nsa.Batch.extend(torch.arange(8, device=hopper)[None], [0], [512]))
    attn.store(plan, cache, latent, None)
    out = attn.attend(plan, cache, q, torch.arange(512, device=hopper).expand(512, -1)).double()
    means = (latent[:, :512].double().cumsum(0) / torch.arange(1, 513, device=hopper)[:, None])[:, None]
    assert ((out - means).norm(dim=2) / means.norm(dim=2)).max() < 0.01


@pytest.mark.parametrize("tp", [8, 1])
def test_a_windows_bits_do_not_depend_on_its_slots(hopper, tp):
    config, generator = nsa.Config.preset("deepseek-v4", tp), torch.Generator(hopper).manual_seed(0)
    q, latent = (
        torch.randn(200, *shape, generator=generator, device=hopper).bfloat16()
        for shape in ((config.heads, 512), (512,))
    )
    attn = nsa.SparseAttention(config, device=hopper, kernels={"attend": "hopper"}, batch_invariant=True)
    sliding = nsa.SparseAttention(config.sliding, device=hopper, batch_invariant=True)
    plan = attn.plan(nsa.Batch.extend(torch.zeros(1, 1, dtype=torch.int32, device=hopper), [0], [200], page_size=256))
    rows, window = (nsa.Cache.allocate(each, 1, page_size=256, device=hopper) for each in (config, config.sliding))
    picks, outs = torch.full((200, config.topk), -1, dtype=torch.int32, device=hopper), []
    for first_slot in (0, 1):
        slots = torch.arange(first_slot, first_slot + 200, dtype=torch.int32, device=hopper)
        own = sliding.plan(nsa.Batch.extend(slots[None], [0], [200], page_size=1))
        sliding.store(own, window, latent, None)
        outs.append(attn.attend(plan, rows, q, picks, window=(own, window)))
    assert outs[0].any() and torch.equal(*outs)


def sanitize(tool, kernels, case):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    sanitizer = f"compute-sanitizer --tool {tool} --error-exitcode 1 --report-api-errors no"
    conformance = f"-m portable_nsa conformance --kernels hopper --sanitizer --level full -k {case}"
    command = [*sanitizer.split(), "--kernel-name", f"regex=^({kernels})", sys.executable, *conformance.split()]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0 and "hopper: 1 passed" in run.stdout, run.stdout[:4000] + run.stderr[:4000]


@pytest.mark.parametrize("case", ["invariant-plain", "invariant-fp8", "neighbours-long-prompts"])
def test_the_roles_of_many_head_attention_meet_at_legal_barriers(hopper, case):
    sanitize("synccheck --num-cuda-barriers 4096", "attend_many", f"attend/{case}-72-heads")


def test_a_repeated_pick_does_not_race_with_itself(hopper):
    sanitize("racecheck", "store|unite|widen|attend_", "attend/neighbours-prompts-repeats")
