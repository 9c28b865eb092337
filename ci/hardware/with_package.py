"""`python -m ci.hardware.with_package triton 3.9 ARGUMENTS` runs pytest with that release of a package.

Unless it is the installed one, it is kept in build/, without its dependencies and outside the environment.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_NOT_RUN = 77  # the matrix's status for a dependency that cannot be had
_BUILD = Path(__file__).resolve().parents[2] / "build"


def main(package: str, release: str, *arguments: str) -> int:
    environment = dict(os.environ)
    installed = next(iter(importlib.metadata.distributions(name=package)), None)
    if installed is None or not f"{installed.version}.".startswith(f"{release}."):
        folder = _BUILD / f"{package}-{release}"
        if not folder.exists() and not _install(f"{package}=={release}.*", folder):
            print(f"pip could not install {package} {release}")
            return _NOT_RUN
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return subprocess.call([sys.executable, "-m", "pytest", *arguments], env=environment)


def _install(requirement: str, folder: Path) -> bool:
    """The folder appears whole or not at all."""
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        partial = Path(staging, folder.name)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(partial), requirement]
        if subprocess.call(pip):
            return False
        partial.rename(folder)
    return True


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
