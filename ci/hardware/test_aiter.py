"""The aiter adapter over aiter's own Triton and Gluon kernels, on the emulator."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

from portable_nsa import Config
from portable_nsa.conformance.execution import execute
from portable_nsa.devices import target
from portable_nsa.runtime import providers, selfcheck

from .aiter_cases import CASES


@pytest.fixture
def aiter(aiter_checkout, emulated, monkeypatch):
    """Its Triton half, with the few facts that it would ask of ROCm."""
    card = target.CPU
    monkeypatch.setenv("AITER_TRITON_ONLY", "1")
    monkeypatch.syspath_prepend(aiter_checkout)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(importlib.import_module("aiter"), "dtypes", SimpleNamespace(fp8=card.fp8), raising=False)
    chip = SimpleNamespace(get_gfx=lambda: card.arch, get_cu_num=lambda: card.units)
    generation = SimpleNamespace(get_cdna_version=lambda: {"gfx942": 3, "gfx950": 4}[card.arch])
    monkeypatch.setitem(sys.modules, "aiter.jit.utils.chip_info", chip)
    monkeypatch.setitem(sys.modules, "aiter.ops.triton.gluon.pa_decode_gluon", generation)


def test_its_scores_pass_the_self_check(aiter, emulated):
    kernel = providers.load(providers.find("aiter"), target.CPU)["score"]
    assert selfcheck.failure("score", kernel, target.CPU, Config(8, 32, 0.0625, topk=64), torch.device("cpu")) is None
    assert {"paged" in kernel.name for kernel, _, _ in emulated if "mqa_logits" in kernel.name} == {True, False}


@pytest.mark.parametrize("case", CASES)
def test_scores(aiter, emulated, case):
    execute(CASES[case], "cpu", "aiter")
    theirs = {kernel.name for kernel, _, _ in emulated if "mqa_logits" in kernel.name}
    assert theirs and all(("paged" in name) != ("prefill" in case) for name in theirs)
