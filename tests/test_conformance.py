"""Runs the conformance cases for each provider that is usable here."""

import os
from fnmatch import fnmatchcase

import pytest

from portable_nsa import Config, UnsupportedError
from portable_nsa.conformance.case import LAYER, NotRun, Size
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.coverage import PARTS
from portable_nsa.conformance.execution import execute
from portable_nsa.conformance.geometry import Geometry, lengthened
from portable_nsa.conformance.spec import STEPS, Setup
from portable_nsa.devices import target
from portable_nsa.inputs import arguments
from portable_nsa.runtime import dispatch, providers

TARGET = target.of(arguments.resolve_device(None))
ON_GPU = TARGET.vendor != "cpu"
# Guard bytes would hide the ends of buffers from a sanitizer, which is run with this variable set.
FENCED = "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ


def wanted(case, name):
    if name in ("native", "auto"):
        return case.operations == LAYER  # their single operations are those of the providers that they mix
    if name == "reference":
        return not case.graph and (case.size is Size.SMALL if ON_GPU else case.size is not Size.LARGE)
    return ON_GPU or (case.size is Size.SMALL and not case.graph)  # the matrix interprets the larger ones


def pairs():
    for name in providers.usable(TARGET) + (["native", "auto"] if ON_GPU else []):
        offered = set(dispatch.operations(name, TARGET))
        for case in CASES.values():
            if offered & set(case.operations) and wanted(case, name):
                marks = [pytest.mark.small] if case.size is Size.SMALL and not case.graph else []
                yield pytest.param(name, case, id=f"{name}-{case.name}", marks=marks)


@pytest.mark.parametrize(("provider", "case"), list(pairs()))
def test_case(provider, case, device, monkeypatch):
    monkeypatch.setenv(dispatch.SELF_CHECK_VARIABLE, "0")  # a wrong kernel must fail here, not step aside
    try:
        execute(case, device, provider, fenced=FENCED)
    except NotRun as missing:
        pytest.skip(str(missing))
    except UnsupportedError as objection:
        serves_everything = provider in ("portable", "native", "auto") and "fnuz" not in case.name
        if provider == "reference" or serves_everything:
            raise
        prefix = f"  {provider}: "
        pytest.skip(next((line for line in str(objection).splitlines() if line.startswith(prefix)), str(objection)))


# Unlike the cases' own in every size, and no larger than that needs.
ODD = Geometry("odd", 1, Config(4, 8, 0.1, topk=512, latent_dim=256, rope_dim=32), "plain", "fp8_preshuffled", 16)


@pytest.mark.parametrize(
    "case", [name for name, case in CASES.items() if case.refits and wanted(case, "reference") and not case.size]
)
def test_a_case_that_refits_holds_at_another_geometry(case, device):
    execute(CASES[case], device, "reference", fenced=FENCED, geometry=ODD)


def test_refitting_keeps_contexts_around_the_top_k_and_far_pages_far():
    real = Geometry("glm-5", 1, Config.preset("glm-5"), "fp8_raw", page_size=1)
    assert lengthened(STEPS["decode"], real.shift(Setup())).prefixes == [2492, 0, 2047, 2048, 2175]
    assert real.refit(Setup(index=None, first_page=2**32 // (64 * 656) + 1)).first_page * 576 >= 2**32


@pytest.mark.parametrize("operation", PARTS)
def test_every_part_of_the_contract_has_a_case_at_any_geometry_and_the_core_is_quick(operation):
    for part in PARTS[operation]:
        cases = [case for case in CASES.values() if part.has(case.name) and operation in case.operations]
        cases = [case for case in cases if case.refits or operation == "accept"]
        assert cases, part
        assert not part.core or any(case.size is Size.SMALL and not case.graph for case in cases), part
        assert all(any(fnmatchcase(name, pattern) for name in CASES) for pattern in part.cases.split()), part


def test_portable_kernels_are_usable():
    pytest.importorskip("triton")
    assert set(LAYER) <= set(dispatch.operations("portable", TARGET))
