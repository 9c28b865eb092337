"""These tests compile for absent GPUs, so they run in a process of their own: no interpreter, and no real GPU."""

import os

import pytest
import torch

from portable_nsa import dispatch

os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def without_self_checks(monkeypatch):
    """A wrong kernel must fail its test, not step aside from it."""
    monkeypatch.setenv(dispatch.SELF_CHECK_VARIABLE, "0")
