"""A Triton driver that compiles each launch for a chosen GPU and runs nothing, so that no GPU is needed."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from portable_nsa import target

TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), target.Target("cuda", "sm_90", 132, 227 << 10)),
    "sm_80": (GPUTarget("cuda", 80, 32), target.Target("cuda", "sm_80", 108, 163 << 10)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), target.Target("rocm", "gfx942", 304, 64 << 10)),
    "gfx950": (GPUTarget("hip", "gfx950", 64), target.Target("rocm", "gfx950", 256, 160 << 10)),
}


def install(arch):
    """Makes CPU tensors pass for those of `arch`. Returns a list that gains each kernel as it is compiled.

    A launch still raises if it needs more shared memory than the device has.
    """
    gpu, device = TARGETS[arch]
    target.of = lambda _: device
    utilities = SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": device.shared_memory},
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda _: None,
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            utils=utilities,
            get_current_target=lambda: gpu,
            get_current_device=lambda: arch,
            get_current_stream=lambda _: 0,
            get_active_torch_device=lambda: torch.device("cpu"),
            launcher_cls=lambda *_: lambda *_: None,
        )
    )
    compiled, compile_source = [], triton.compiler.compile

    def record(*args, **kwargs):
        compiled.append(compile_source(*args, **kwargs))
        return compiled[-1]

    triton.compiler.compile = record
    return compiled


def describe(kernel):
    """A compiled kernel's name, resources and matrix instructions."""
    if "amdgcn" in kernel.asm:
        code = usage = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    else:
        code, patterns = kernel.asm["ptx"], (r"REG:(\d+)", r"STACK:(\d+)")
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(kernel.asm["cubin"])
            binary.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    registers, spilled = (int(re.search(pattern, usage)[1]) for pattern in patterns)
    return {
        "name": kernel.name,
        "registers": registers,
        "spilled": spilled,
        "shared": kernel.metadata.shared,
        "matrix": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)[\w.:]*", code))),
    }
