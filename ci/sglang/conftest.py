import importlib.metadata
import os
import tomllib
from unittest import mock

import pytest

from . import stand_ins  # noqa: F401  before transformers or SGLang is imported
from .engines import ROOT, runs  # noqa: F401


@pytest.fixture(scope="session", autouse=True, params=[importlib.metadata.version("sglang")])
def release():
    """Puts SGLang's version into each test's name, since the matrix reports two together."""


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A folder with a checkpoint for each architecture."""
    from ..small_models import ARCHITECTURES
    from . import checkpoint

    folder = tmp_path_factory.mktemp("checkpoints")
    for name in ARCHITECTURES:
        checkpoint.write(folder / name, name)
    return folder


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder for `sys.path` that declares pyproject.toml's plugin, so that SGLang finds it in a bare checkout."""
    group = "sglang.srt.plugins"
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]
    record = tmp_path_factory.mktemp("installed") / "portable_nsa-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: portable-nsa\nVersion: 0\n")
    (record / "entry_points.txt").write_text("\n".join([f"[{group}]", *(f"{k} = {v}" for k, v in points.items())]))
    return record.parent


@pytest.fixture(scope="session")
def plugin():
    """The plugin, switched on in this process."""
    from portable_nsa.integrations.sglang import register

    with mock.patch.dict(os.environ, PORTABLE_NSA="1"):
        register()
        yield
