"""Every kernel that the ten workloads launch compiles for each card, within its limits and on its matrix unit."""

import dataclasses
import re

import pytest
import torch
import triton

from portable_nsa.backends.rocm import tuned
from portable_nsa.backends.shared import tilings
from portable_nsa.bench.workloads import GROUPS, WORKLOADS
from portable_nsa.ops import OPERATIONS
from portable_nsa.runtime import providers, selfcheck
from portable_nsa.tables.shape import Shape

from . import steps
from .cards import CARDS
from .resources import resources

TRITON = "triton-" + ".".join(triton.__version__.split(".")[:2])
NEVER_SPILL = ("gfx950", "sm_90", "sm_100")
# What every matrix instruction of a kernel must match. Scores are fp8 wherever the card has fp8.
MATRIX = {
    "gfx950": {"_score": r"v_mfma.*_f8f6f4", "_attend": r"v_mfma_f32_(16x16x32|32x32x16)_b?f16"},
    "gfx942": {"_score": r"v_mfma.*_fp8_fp8", "_attend": r"v_mfma_f32_16x16x16_b?f16"},
    "sm_80": {"_score": r"mma\.sync.*\.f16\.f16", "_attend": r"mma\.sync"},
    "sm_89": {"_score": r"mma\.sync.*\.e4m3\.e4m3", "_attend": r"mma\.sync"},
    "sm_90": {"_score": r"wgmma.*\.e4m3\.e4m3", "_attend": r"wgmma|mma\.sync"},
    "sm_100": {"_score": r"tcgen05\.mma.*f8f6f4", "_attend": r"tcgen05\.mma.*f16"},
    "sm_120": {"_score": r"mma\.sync.*\.e4m3\.e4m3", "_attend": r"mma\.sync"},
}
LAYER = {"_plan", "_store", "_quantise", "_score", "_topk", "_attend"}


@pytest.fixture(scope="module", params=CARDS, ids=lambda arch: f"{TRITON}-{arch}")
def arch(request):
    """A fixture, so that a card's tests are neighbours and mostly go to one worker, which compiles each kernel once."""
    return request.param


def check(arch, work, *arguments, most_spilled=0, **options):
    """Returns the names of the kernels launched."""
    # The CUDA C++ kernels have compile tests of their own; these are the ones behind them.
    kernels = steps.compiled(CARDS[arch], work, *arguments, kernels=CARDS[arch].vendor, **options)
    for kernel in map(resources, kernels):
        assert kernel.shared <= CARDS[arch].shared_memory, kernel
        assert kernel.spilled <= most_spilled or arch not in NEVER_SPILL, kernel
        if wanted := MATRIX[arch].get(kernel.name):
            assert kernel.matrix and all(re.match(wanted, name) for name in kernel.matrix), kernel
    return {kernel.name for kernel in kernels}


@pytest.mark.parametrize("workload", GROUPS["main"], ids=lambda workload: workload.name)
def test_workload(arch, workload):
    assert check(arch, steps.layer, workload) >= LAYER


def test_tree_over_preshuffled_keys(arch):
    launched = check(arch, steps.layer, WORKLOADS["2"], index_format="fp8_preshuffled", trees=True)
    assert launched >= LAYER | {"_merge", "walk", "_commit"}


@pytest.mark.parametrize("row", ["5", "7", "9"], ids=f"{TRITON}-gfx950-{{}}".format)
def test_the_formats_that_sglang_keeps_on_an_mi355x(row):
    workload = dataclasses.replace(WORKLOADS[row], latent_format="fp8_raw")
    assert check("gfx950", steps.layer, workload, index_format="fp8_preshuffled") >= LAYER


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_self_check_compiles_for_blackwell(operation):
    """Otherwise the provider would step aside on every B200. The emulator runs AMD's."""
    card, config, failures = CARDS["sm_100"], WORKLOADS["1"].config, []
    kernel, reference = (providers.load(providers.find(name), card)[operation] for name in ("cuda", "reference"))

    def compile_then_answer(call):
        list(kernel.run(call) or ())
        return reference.run(call)

    def check_it():
        stand_in = dataclasses.replace(kernel, run=compile_then_answer)
        failures.append(selfcheck.failure(operation, stand_in, card, config, torch.device("cpu")))

    assert steps.compiled(card, check_it) and failures == [None]


def test_only_gfx950_is_tuned_around_its_own_tilings(arch):
    card, own = CARDS[arch], tuned.settings(CARDS["gfx950"])
    provider = tilings.ROCM if card.vendor == "rocm" else tilings.CUDA
    for operation, default in {"score": own.score(128, 128), "attend": own.attend(16, "fp8_raw")}.items():
        kind = {"warps": default.warps, "heads": default.heads, "as_columns": default.as_columns, **default.options}
        alike = [launch for launch in provider.candidates(card, Shape(operation, 16)) if kind.items() <= launch.items()]
        assert len(alike) > 1 if arch == "gfx950" else not alike


def test_only_hopper_gets_its_kernels(arch):
    refusal = providers.load(providers.find("hopper"), CARDS[arch])
    assert (refusal == f"serves sm_90, not {arch}") == (arch != "sm_90")


def test_sampling(arch):
    # No workload samples. ptxas keeps two words of `resolve` on the stack, with 175 registers to spare.
    assert check(arch, steps.sampling, most_spilled=8) >= {"summarise", "resolve", "walk", "draw"}
