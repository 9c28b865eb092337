"""The Makefile's set-up uses the torch of the Python that it is given."""

import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture
def set_up(tmp_path):
    """Runs it in a checkout whose .venv has a torch, from a Python that has another."""
    for name in (".venv", "other"):
        venv.create(tmp_path / name, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(tmp_path / name)}))
        (packages / "torch.py").write_text(f"print({name!r})")
    (tmp_path / "tools").mkdir()
    script = shutil.copy(ROOT / "tools" / "environment.py", tmp_path / "tools")
    command = [tmp_path / "other" / "bin" / "python", script]
    return lambda *extras: subprocess.run(
        [*command, *extras, "--", "-c", "import torch"], capture_output=True, text=True, env={}
    )


def test_the_named_pythons_torch_runs(set_up):
    assert set_up().stdout == "other\n"


def test_tests_never_run_on_another_torch(set_up):
    done = set_up("test")
    assert done.returncode == 1 and not done.stdout and "Delete" in done.stderr
