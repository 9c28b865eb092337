"""These tests compile for absent GPUs, so they run apart from tests/: no interpreter, and no real GPU."""

import os
from pathlib import Path

import pytest
import torch

from portable_nsa.runtime import dispatch

from ..fixtures import forget  # noqa: F401
from . import cards, emulator

os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
torch.set_num_threads(1)

# So few compute units that the small cases make programs loop, as long contexts do on a whole card.
EMULATED_UNITS = 3


@pytest.fixture(autouse=True)
def without_self_checks(monkeypatch):
    """A wrong kernel must fail its test, not step aside from it."""
    monkeypatch.setenv(dispatch.SELF_CHECK_VARIABLE, "0")


@pytest.fixture
def emulated():
    """Launches go to the emulator of the card that EMULATE names. The list gains each one's kernel and arguments."""
    launches = []

    def launch(*call):
        launches.append(call)
        emulator.launch(*call)

    with cards.pretend(cards.CARDS[os.environ.get("EMULATE", "gfx950")]._replace(units=EMULATED_UNITS), launch):
        yield launches


@pytest.fixture
def aiter_checkout():
    if not (folder := os.environ.get("AITER_CHECKOUT")):
        pytest.skip("needs AITER_CHECKOUT, the path of a clone of github.com/ROCm/aiter")
    if not Path(folder, "aiter", "mla.py").is_file():
        pytest.fail(f"AITER_CHECKOUT: {folder} is not a clone of github.com/ROCm/aiter")
    return Path(folder)
