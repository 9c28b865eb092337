"""Installs what a target needs under build/, outside the environment, and starts an engine's tests there."""

import hashlib
import os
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


def run_engine_tests(engine: str, need_torch: tuple[str, ...], version: str, *pytest_arguments: str) -> int:
    """Becomes pytest for ci/<engine>, on the CPU, with that release of the engine and its requirements.txt.

    The engine and the `need_torch` packages come without their dependencies, so without GPU libraries or another torch.
    """
    tests, python = Path(__file__).resolve().parent / engine, sys.implementation.cache_tag
    requirements = tests / "requirements.txt"
    pins = hashlib.sha256(requirements.read_bytes() + repr(need_torch).encode()).hexdigest()[:8]
    wanted = {
        version: ("--no-deps", "--only-binary=:all:", f"{engine}=={version}"),
        f"imports-{pins}": ("-r", str(requirements)),
        f"torch-imports-{pins}": ("--no-deps", *need_torch),
    }
    try:
        paths = [installed(f"{engine}/{name}-{python}", "--no-compile", *pip) for name, pip in wanted.items()]
    except subprocess.CalledProcessError:
        print(f"pip could not install {engine} {version} and what it imports")
        return NOT_RUN
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the environment's may belong to packages that these paths hide
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
    }
    if environment.pop("PYTHONDONTWRITEBYTECODE", ""):  # each of an engine's processes would compile all of it again
        environment["PYTHONPYCACHEPREFIX"] = str(_BUILD / "bytecode")
    command = [sys.executable, "-m", "pytest", str(tests), "--disable-warnings", *pytest_arguments]
    os.execve(sys.executable, command, environment)
