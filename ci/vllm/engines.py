"""The engines that test_engine.py judges. They start with the session, and run while the other tests do."""

import pytest
import torch

from .. import engines
from ..small_models import ARCHITECTURES
from . import checkpoint
from .stand_ins import VENDOR

TIMEOUT = 1200  # seconds
TWO_RANKS = {"tensor_parallel_size": 2}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": checkpoint.DRAFT_STEPS}}
OVERLAP = {"enable_dbo": True, "dbo_prefill_token_threshold": 16, "dbo_decode_token_threshold": 4}
SHARDS = {"attention_config": {"sparse_mla_shard_q_min_tokens": 16}}  # by default no prompt here is long enough
# By the model, the vendor whose model code runs, and the rest. The longest comes first.
CPU_LAUNCHES = {
    "glm-nvidia-mtp-fp8-overlap-shards": MTP | OVERLAP | SHARDS | TWO_RANKS | {"kv_cache_dtype": "fp8_ds_mla"},
    "deepseek-nvidia-plain-sharing": TWO_RANKS,
    "deepseek-amd-mtp-fp8_raw": MTP | {"kv_cache_dtype": "fp8"},
}
EAGER = {"compilation_config": {}, "gpu_memory_utilization": 0.05}
# Few, so that most steps are padded.
SIZES = {"prefill_cudagraph_capture_token_sizes": [32, 72], "decode_cudagraph_capture_request_sizes": [1, 4]}
GRAPHS = EAGER | {"enforce_eager": False, "compilation_config": SIZES}
FULL_GRAPHS = GRAPHS | {"compilation_config": SIZES | {"cudagraph_mode": "FULL"}}  # for prefills too
GPU_LAUNCHES = {
    "glm-nvidia-mtp-fp8-graphs": MTP | GRAPHS | {"kv_cache_dtype": "fp8_ds_mla"},
    "glm-nvidia-mtp-fp8-eager": MTP | EAGER | {"kv_cache_dtype": "fp8_ds_mla"},
    "deepseek-nvidia-mtp-plain-graphs": MTP | GRAPHS,
    "deepseek-nvidia-mtp-plain-full-graphs": MTP | FULL_GRAPHS,
    "deepseek-nvidia-mtp-plain-eager": MTP | EAGER,
}
LAUNCHES = GPU_LAUNCHES if torch.cuda.is_available() else CPU_LAUNCHES
REFUSED = {"glm-nvidia-refused": {"attention_backend": "FLASHMLA_SPARSE", "enable_lora": True}}


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A folder with a checkpoint for each architecture."""
    folder = tmp_path_factory.mktemp("checkpoints")
    for name in ARCHITECTURES:
        checkpoint.write(folder / name, name)
    return folder


@pytest.fixture(scope="session", autouse=True)
def runs(request, installed):
    launches = LAUNCHES | REFUSED
    with engines.started(request, "ci.vllm.serve", launches, lambda name: {VENDOR: name.split("-")[1]}) as runs:
        yield runs


def finished(runs, name):
    run = runs[name].result(TIMEOUT)
    assert run.status == 0 and run.found, run.log[-6000:]
    return run
