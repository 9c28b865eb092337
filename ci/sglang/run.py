"""`python -m ci.sglang.run 1.0.1 [PYTEST ARGUMENTS]` tests the plugin in that release of SGLang, on the CPU.

SGLang and what it imports go under build/, without its GPU libraries and without the torch that it pins.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "sglang"
NEED_TORCH = "compressed-tensors==0.18.0", "xgrammar==0.2.9"  # so they are installed without their dependencies
NOT_RUN = 77


def installed(name: str, *pip_arguments: str) -> str:
    """A folder for PYTHONPATH. An install that is cut short leaves none."""
    if not (folder := BUILD / name).exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            quiet = "--quiet", "--no-compile", "--no-warn-conflicts", "--disable-pip-version-check"
            subprocess.check_call(
                [sys.executable, "-m", "pip", "install", *quiet, "-t", f"{scratch}/site", *pip_arguments]
            )
            os.rename(f"{scratch}/site", folder)
    return str(folder)


def main(version: str, *arguments: str) -> int:
    requirements, python = HERE / "requirements.txt", sys.implementation.cache_tag
    pins = hashlib.sha256(requirements.read_bytes() + repr(NEED_TORCH).encode()).hexdigest()[:8]
    try:
        paths = [
            installed(f"{version}-{python}", "--no-deps", f"sglang=={version}"),
            installed(f"imports-{pins}-{python}", "-r", str(requirements)),
            installed(f"torch-imports-{pins}-{python}", "--no-deps", *NEED_TORCH),
        ]
    except subprocess.CalledProcessError:
        print(f"pip could not install SGLang {version} and what it imports")
        return NOT_RUN
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the environment's may belong to packages that these paths hide
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "pytest", str(HERE), "--disable-warnings", *arguments]
    os.execve(sys.executable, command, environment)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
