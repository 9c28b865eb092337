"""On a GPU, graphs and MTP give the tokens that the engine gives without graphs."""

import re

import pytest
import torch

from .engines import GPU_LAUNCHES, finished

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="vLLM captures graphs only on a GPU")


@pytest.mark.parametrize("name", GPU_LAUNCHES)
def test_launches_of_a_model_give_the_same_tokens_in_as_many_steps(runs, name):
    """The steps are as many only if the drafts are the same too."""
    others = [other for other in GPU_LAUNCHES if other != name and other.split("-")[0] == name.split("-")[0]]
    assert others
    for other in others:
        for key in ("outputs", "again", "verify_steps"):
            assert finished(runs, name).found[key] == finished(runs, other).found[key], (other, key)


@pytest.mark.parametrize("name", GPU_LAUNCHES)
def test_graphs_are_replayed_where_they_are_asked_for(runs, name):
    replayed = set(re.findall(r"(full|breakable) graph of (\w+)", finished(runs, name).log))
    full = {("full", "ModelCudaGraphManager"), ("full", "SpeculatorCudaGraphManager")}
    breakable = {("breakable", "Target"), ("breakable", "Draft")}
    assert replayed == (set() if "eager" in name else full if "full" in name else full | breakable)
