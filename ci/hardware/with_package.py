"""`python -m ci.hardware.with_package triton 3.9 ARGUMENTS` runs pytest with that release of a package.

Unless it is the installed one, it is kept in build/, without its dependencies and outside the environment.
"""

import importlib.metadata
import os
import subprocess
import sys

from .. import packages


def main(package: str, release: str, *arguments: str) -> int:
    environment = dict(os.environ)
    installed = next(iter(importlib.metadata.distributions(name=package)), None)
    if installed is None or not f"{installed.version}.".startswith(f"{release}."):
        try:
            folder = packages.installed(f"{package}-{release}", "--no-deps", f"{package}=={release}.*")
        except subprocess.CalledProcessError:
            print(f"pip could not install {package} {release}")
            return packages.NOT_RUN
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    return subprocess.call([sys.executable, "-m", "pytest", *arguments], env=environment)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
