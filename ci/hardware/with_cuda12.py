"""`python -m ci.hardware.with_cuda12 ARGUMENTS` runs pytest with the compiler and bindings of torch for CUDA 12.8."""

import os
import subprocess
import sys

from .. import packages


def main(*arguments: str) -> int:
    try:
        folder = packages.installed("cuda-12.8", "--no-deps", "nvidia-cuda-nvrtc-cu12==12.8.*", "cuda-bindings==12.9.*")
    except subprocess.CalledProcessError:
        print("pip could not install NVRTC 12.8")
        return packages.NOT_RUN
    libraries = f"{folder}/nvidia/cuda_nvrtc/lib"
    # Unless one is loaded already, the bindings take the newest NVRTC that is installed.
    environment = dict(os.environ, EXPECTED_NVRTC="12.8", LD_PRELOAD=f"{libraries}/libnvrtc.so.12")
    for name, path in (("PYTHONPATH", folder), ("LD_LIBRARY_PATH", libraries)):
        environment[name] = os.pathsep.join(filter(None, [path, os.environ.get(name)]))
    return subprocess.call([sys.executable, "-m", "pytest", *arguments], env=environment)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
