import os
import sys

import pytest
import torch

from ..engines import ENTRY_POINTS, declare
from .engines import checkpoints, runs  # noqa: F401
from .stand_ins import VENDOR

# Unless told otherwise, vLLM reports its usage, and finds its own address by routing to a public one.
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
PRIVATE |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
ON_A_CPU = {
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or two ranks need two NUMA nodes
    "CUDA_VISIBLE_DEVICES": "",  # with this, vLLM keeps a Triton that has no driver
    "TRITON_INTERPRET": "1",
}
PROCESSES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
os.environ.update(PRIVATE | PROCESSES | ({} if torch.cuda.is_available() else ON_A_CPU) | {VENDOR: "nvidia"})


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Declares pyproject.toml's plugin and the stand-ins, so that vLLM finds them in a bare checkout."""
    groups = {
        "vllm.general_plugins": {"stand_ins": "ci.vllm.stand_ins:register", **ENTRY_POINTS["vllm.general_plugins"]},
        "vllm.platform_plugins": {"wheel_on_cpu": "ci.vllm.stand_ins:platform"},
    }
    folder = declare(tmp_path_factory.mktemp("installed"), groups)
    sys.path.insert(0, str(folder))
    paths = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    os.environ.update(PYTHONPATH=paths, VLLM_CACHE_ROOT=str(folder / "cache"), VLLM_CONFIG_ROOT=str(folder / "config"))
