"""`python -m ci.hardware.with_package triton 3.9 ARGUMENTS` runs pytest with that release of a package.

Unless it is the installed one, it is kept in build/, without its dependencies and outside the environment.
"""

import importlib.metadata
import os
import subprocess
import sys

from .. import packages


def folder_of(package: str, release: str) -> str | None:
    """What to put on the path for that release, if anything. Raises CalledProcessError if pip fails."""
    installed = next(iter(importlib.metadata.distributions(name=package)), None)
    if installed is not None and f"{installed.version}.".startswith(f"{release}."):
        return None
    return packages.installed(f"{package}-{release}", "--no-deps", f"{package}=={release}.*")


def main(package: str, release: str, *arguments: str) -> int:
    environment = dict(os.environ)
    try:
        if folder := folder_of(package, release):
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    except subprocess.CalledProcessError:
        print(f"pip could not install {package} {release}")
        return packages.NOT_RUN
    return subprocess.call([sys.executable, "-m", "pytest", *arguments], env=environment)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
