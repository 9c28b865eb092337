"""Tests run on a GPU where there is one. Elsewhere Triton kernels run in the interpreter."""

import os

import pytest
import torch

from ci.fixtures import forget  # noqa: F401

pytest.register_assert_rewrite("support")

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined, so before any is imported

WORKER = os.environ.get("PYTEST_XDIST_WORKER")
if WORKER:
    torch.set_num_threads(1)
if torch.cuda.is_available():
    torch.cuda.set_device(int((WORKER or "gw0").removeprefix("gw")) % torch.cuda.device_count())


def pytest_configure(config):
    config.addinivalue_line("markers", "small: a conformance case that is small enough for compute-sanitizer")


@pytest.fixture(scope="session")
def device():
    """This worker's GPU, or the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(params=["reference", "portable", *(["native"] if torch.cuda.is_available() else [])])
def kernels(request):
    """Each choice of kernels that serves every operation on `device`."""
    return request.param
