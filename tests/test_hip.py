"""hip-python, the real package: without a HIP runtime, and over a stub of the runtime that reports one card."""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from portable_nsa.devices import hip, target

MI355X = hip.Card("AMD Instinct MI355X", "gfx950", 256, 160 << 10)
# The offsets are those of hipDeviceProp_tR0600.
RUNTIME = """
#include <string.h>
int hipGetDeviceCount(int *count) { *count = 1; return 0; }
int hipGetDevicePropertiesR0600(char *facts, int device) {
    strcpy(facts, "AMD Instinct MI355X");
    *(size_t *)(facts + 296) = 160 << 10;
    *(int *)(facts + 388) = 256;
    strcpy(facts + 1160, "gfx950:sramecc+:xnack-");
    return 0;
}
"""

pytestmark = pytest.mark.usefixtures("forget")


@pytest.mark.skipif(bool(ctypes.util.find_library("amdhip64") or torch.version.hip), reason="a HIP runtime is present")
def test_without_a_runtime_there_is_a_reason_and_no_advice():
    pytest.importorskip("hip")
    assert hip.survey().cards == () and "libamdhip64" in hip.survey().problem
    assert hip.advice() is None


def test_without_hip_python_there_is_a_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "hip", None)
    assert "hip-python cannot be imported" in hip.survey().problem


def test_bindings_that_break_leave_torchs_facts(monkeypatch):
    monkeypatch.setitem(sys.modules, "hip", SimpleNamespace(hip=SimpleNamespace(hipGetDeviceCount=lambda: (0, 1))))
    assert hip.card(0, "gfx950") is None and "hipGetDeviceProperties" in hip.survey().problem


def test_a_runtime_without_a_card(monkeypatch):
    bindings = pytest.importorskip("hip").hip
    monkeypatch.setattr(bindings, "hipGetDeviceCount", lambda: (bindings.hipError_t.hipErrorNoDevice, 0))
    assert hip.survey() == ((), "HIP answered hipErrorNoDevice")


@pytest.mark.skipif(not shutil.which("cc") or bool(torch.version.hip), reason="needs cc, and a torch without ROCm")
def test_info_tells_of_a_card_that_torch_cannot_use(tmp_path):
    pytest.importorskip("hip")
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libamdhip64.so"]
    subprocess.run(compiler, input=RUNTIME, text=True, check=True)
    libraries = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    command = [sys.executable, "-m", "portable_nsa", "info", "--device", "cpu", "--json"]
    advice = json.loads(subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": libraries}))["advice"]
    assert "(AMD Instinct MI355X, gfx950, 256 compute units, 160 KiB of LDS)" in advice
    assert "is not a ROCm build" in advice


@pytest.mark.parametrize(
    ("by_hip", "expected"),
    [([MI355X], MI355X), ([], (255, 64 << 10)), ([MI355X._replace(arch="")], (255, 64 << 10))],
    ids=["agrees", "absent", "misread"],
)
def test_a_rocm_torch_takes_its_facts_from_hip(monkeypatch, by_hip, expected):
    card = SimpleNamespace(gcnArchName="gfx950:xnack-", multi_processor_count=255, shared_memory_per_block=64 << 10)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(hip, "survey", lambda: hip.Survey(tuple(by_hip)))
    assert target.of(torch.device("cuda", 0))[:4] == ("rocm", "gfx950", *expected[-2:])
