"""The small kernels of the extended models compile for each card, and pass their cases on the emulator."""

import dataclasses

import pytest
import torch

from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.cases.model_scene import ModelScene
from portable_nsa.conformance.cases.models import REAL
from portable_nsa.conformance.execution import execute
from portable_nsa.conformance.spec import Step
from portable_nsa.conformance.subject import Subject
from portable_nsa.devices import target
from portable_nsa.runtime import providers, selfcheck

from . import steps
from .cards import CARDS
from .resources import resources

EMULATED = "longcat-mixed v4.1-blocks-mixed v4-ratio-4-pool stale-ring".split()  # noqa: SIM905


def serve():
    """Only the planner's kernels are compiled, and none is run, so every token is padding to the others."""
    kernels = {"plan": "portable"} | dict.fromkeys(("store", "score", "topk", "attend"), "reference")
    subject, step = Subject(torch.device("cpu"), kernels, torch.Generator(), False), Step([3], 4)
    for name, width in (
        ("glm-5.3-flash", 128),
        ("longcat", 2),
        ("v4-ratio-4", 1024),
        ("v4-ratio-128", 512),
        ("v4.1-blocks", 2),
    ):
        scene = ModelScene(subject, dataclasses.replace(REAL[name], pooled=width), [3])
        scene.run(scene.plans(scene.batches(step)), scene.inputs(step))


@pytest.mark.parametrize("arch", CARDS)
def test_they_compile_without_spilling(arch):
    kernels = [resources(kernel) for kernel in steps.compiled(CARDS[arch], serve)]
    assert {kernel.name for kernel in kernels} == {"_plan", "_pool", "_keep", "_expand", "_mask", "_rank", "_join"}
    assert [kernel for kernel in kernels if kernel.spilled or kernel.shared > CARDS[arch].shared_memory] == []


@pytest.mark.parametrize("case", EMULATED)
def test_emulated(emulated, case):
    execute(CASES[f"models/{case}"], "cpu", "rocm")
    assert emulated, "no kernel was launched"


def test_their_self_check_passes_on_the_emulator(emulated):
    planner, config = providers.load(providers.find("rocm"), target.CPU)["plan"], REAL["longcat"].config
    assert selfcheck.failure("plan", planner, target.CPU, selfcheck.model("plan", config), torch.device("cpu")) is None
    assert {kernel.name for kernel, _, _ in emulated} >= {"_pool", "_keep", "_expand", "_mask", "_rank", "_join"}
