"""What a step costs besides its kernels' time: launches, and the first call's compiling."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time

import torch

from ..devices.target import current
from ..errors import UnsupportedError
from ..reference.compare import Mismatch
from ..runtime import dispatch
from .data import SharedCaches, WorkloadData
from .stages import Stages
from .timing import Call
from .workloads import WORKLOADS, K, Workload

LAUNCH_ROWS = ("2", "narrow-prefill", "wide-decode", "wide-prefill")
# With 128 heads a provider may compile a kernel for few tokens and another for many.
COLD = dataclasses.replace(WORKLOADS["9"], name="cold", contexts=(4 * K,) * 2)
_COMPILER_CACHES = (
    "PORTABLE_NSA_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "DG_JIT_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
)


def launches(device: torch.device, kernels: dispatch.Choice) -> dict[str, dict[str, int]]:
    """For each of LAUNCH_ROWS, the kernels, copies and fills that each call puts on the GPU."""
    if device.type != "cuda":
        raise UnsupportedError("launches are counted on a GPU only")
    return {name: _launches(Stages(_scene(WORKLOADS[name], device), kernels)) for name in LAUNCH_ROWS}


def first_call(device: torch.device, kernels: dispatch.Choice) -> dict[str, float]:
    """The seconds of a first plan and layer, in a new process whose compiler caches are empty."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: os.path.join(folder, name) for name in _COMPILER_CACHES}
        environment = os.environ | caches | {"PYTHONPATH": os.pathsep.join(sys.path)}
        choice = json.dumps(kernels if isinstance(kernels, str) else dict(kernels))
        command = [sys.executable, "-m", __name__, str(device), choice]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Mismatch(f"the first call failed: {done.stderr.strip() or f'exit status {done.returncode}'}")
    return {"seconds": float(done.stdout.split()[-1])}


def _scene(workload: Workload, device: torch.device) -> WorkloadData:
    return WorkloadData(workload, SharedCaches(device, sum(workload.pages)), copies=1)


def _launches(stages: Stages) -> dict[str, int]:
    data, plan = stages.data, stages.plans[0]
    latent, index_k = data.new_rows()
    calls = {
        "plan.update": lambda: plan.update(data.batches[0]),
        "store": lambda: stages.attn.store(plan, data.cache, latent, index_k),
        "select": lambda: stages.select(0),
        "attend": lambda: stages.attend(0),
    }
    counts = {name: _count(call) for name, call in calls.items()}
    stages.check()
    return counts


def _count(call: Call) -> int:
    call()  # a first call may prepare things
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        call()
        torch.cuda.synchronize()
    if count := sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events() or ()):
        return count
    raise UnsupportedError("torch's profiler sees no launches on this machine")


def _time_first_call(device: torch.device, kernels: dispatch.Choice) -> float:
    data = _scene(COLD, device)
    latent, index_k = data.new_rows()
    start = time.perf_counter()
    stages = Stages(data, kernels)
    stages.layer(latent, index_k).cpu()
    seconds = time.perf_counter() - start
    stages.check()
    return seconds


if __name__ == "__main__":
    device = torch.device(sys.argv[1])
    try:
        with current(device):
            print(_time_first_call(device, json.loads(sys.argv[2])))
    except (UnsupportedError, Mismatch) as error:
        sys.exit(str(error))
