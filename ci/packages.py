"""Installs what a target needs under build/, outside the environment."""

import subprocess
import sys
import tempfile
from pathlib import Path

NOT_RUN = 77  # automake's exit status for a test that cannot run here
_BUILD = Path(__file__).resolve().parents[1] / "build"


def installed(name: str, *pip_arguments: str) -> str:
    """A folder for PYTHONPATH, which appears whole or not at all. Raises CalledProcessError if pip fails."""
    if not (folder := _BUILD / name).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
            partial = Path(staging, folder.name)
            quiet = "--quiet", "--no-warn-conflicts", "--disable-pip-version-check"
            subprocess.check_call([sys.executable, "-m", "pip", "install", *quiet, "-t", str(partial), *pip_arguments])
            partial.rename(folder)
    return str(folder)
