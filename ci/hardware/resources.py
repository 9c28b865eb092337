"""What a compiled kernel asks of its GPU."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

_MATRIX = re.compile(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)[\w.:]*")


class Resources(NamedTuple):
    name: str
    registers: int  # of a thread
    spilled: int  # bytes of a thread
    shared: int  # bytes of a program
    matrix: list[str]  # its matrix instructions


def resources(kernel: CompiledKernel) -> Resources:
    if "amdgcn" in kernel.asm:
        code = usage = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    else:
        code, patterns = kernel.asm["ptx"], (r"REG:(\d+)", r"STACK:(\d+)")
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(kernel.asm["cubin"])
            binary.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    registers, spilled = (int(re.findall(pattern, usage)[0]) for pattern in patterns)
    return Resources(kernel.name, registers, spilled, kernel.metadata.shared, sorted(set(_MATRIX.findall(code))))
