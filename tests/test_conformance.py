"""Runs the conformance cases for each provider that is usable here."""

import os

import pytest

from portable_nsa import UnsupportedError
from portable_nsa.conformance.case import LAYER, NotRun, Size
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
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


def test_portable_kernels_are_usable():
    pytest.importorskip("triton")
    assert set(LAYER) <= set(dispatch.operations("portable", TARGET))
