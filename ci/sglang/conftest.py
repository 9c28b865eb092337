import contextlib
import importlib.metadata
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from ..engines import ENTRY_POINTS, declare
from . import stand_ins  # before transformers or SGLang is imported
from .engines import MODELS, runs  # noqa: F401

ATTENTION_RANKS = {"context limit": 8, "ragged": 8, "overlap": 1}  # DP attention gives a rank all heads


@pytest.fixture(scope="session", autouse=True, params=[importlib.metadata.version("sglang")])
def release():
    """Puts SGLang's version into each test's name, since the matrix reports two together."""


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A folder with a checkpoint for each model that an engine runs."""
    from . import checkpoint

    folder = tmp_path_factory.mktemp("checkpoints")
    for name in MODELS:
        checkpoint.write(folder / name, name)
    return folder


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder for `sys.path` that declares pyproject.toml's plugin, so that SGLang finds it in a bare checkout."""
    group = "sglang.srt.plugins"
    return declare(tmp_path_factory.mktemp("installed"), {group: ENTRY_POINTS[group]})


@pytest.fixture(scope="session")
def plugin():
    """The plugin, switched on in this process."""
    from portable_nsa.integrations.sglang import register

    with mock.patch.dict(os.environ, PORTABLE_NSA="1"):
        register()
        yield


@pytest.fixture
def ranks(plugin):
    """Gives this process a place among so many ranks of attention, once a launch is published."""
    from sglang.srt.runtime_context import get_parallel

    from .steps import finish_step

    with contextlib.ExitStack() as stack:

        def join(size, tp):
            group = SimpleNamespace(world_size=size, rank_in_group=0, device_group=None, ca_comm=None)
            groups = {"attn_tp_group": group, "tp_group": SimpleNamespace(**vars(group) | {"world_size": tp})}
            stack.enter_context(get_parallel().override(attn_tp_size=size, attn_tp_rank=0, **groups))
            if stand_ins.IS_OLD:
                stack.enter_context(mock.patch("sglang.srt.distributed.parallel_state._TP", groups["tp_group"]))

        yield join
        finish_step()  # no test leaves a fault unraised, so SGLang's padding and warm-ups make none


@pytest.fixture
def rank_of(ranks, tmp_path):
    from . import launches
    from .rank import Rank

    def make(launch, latent="plain"):
        launches.publish(launches.documented()[launch], tmp_path)
        ranks(ATTENTION_RANKS[launch], 8)
        return Rank(tmp_path, latent)

    return make


@pytest.fixture
def load(ranks, tmp_path):
    """Takes a launch of one of models.py's models as far as its weights."""
    from portable_nsa.integrations.sglang import takeover

    from . import models

    def runner_of(name, *more, tp=1):
        runner = models.runner(name, tmp_path, f"--tp-size={tp}", *more)
        ranks(tp, tp)
        takeover._load_model(id, runner)
        return runner

    return runner_of
