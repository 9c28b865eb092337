"""`python -m ci.vllm.run 0.36.0 [PYTEST ARGUMENTS]` tests the plugin in that release of vLLM, on the CPU.

vLLM and what it imports go under build/, without its GPU libraries and without the torch that it pins.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from .. import packages

HERE = Path(__file__).resolve().parent
NEED_TORCH = "compressed-tensors==0.20.1", "xgrammar==0.2.9"  # so they are installed without their dependencies


def installed(name: str, *pip_arguments: str) -> str:
    return packages.installed(f"vllm/{name}", "--no-compile", *pip_arguments)


def main(version: str, *arguments: str) -> int:
    requirements, python = HERE / "requirements.txt", sys.implementation.cache_tag
    pins = hashlib.sha256(requirements.read_bytes() + repr(NEED_TORCH).encode()).hexdigest()[:8]
    try:
        paths = [
            installed(f"{version}-{python}", "--no-deps", "--only-binary=:all:", f"vllm=={version}"),
            installed(f"imports-{pins}-{python}", "-r", str(requirements)),
            installed(f"torch-imports-{pins}-{python}", "--no-deps", *NEED_TORCH),
        ]
    except subprocess.CalledProcessError:
        print(f"pip could not install vLLM {version} and what it imports")
        return packages.NOT_RUN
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
