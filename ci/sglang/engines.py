"""The engines that test_engine.py judges. They start with the session, and run while the other tests do."""

import os

import pytest
import torch

from .. import engines
from .stand_ins import IS_OLD

EAGLE = {
    "speculative_algorithm": "EAGLE",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}
FP8, EAGER = {"kv_cache_dtype": "fp8_e4m3"}, {"disable_cuda_graph": True}
RAW_FP8 = FP8 | {"dsa_prefill_backend": "trtllm", "dsa_decode_backend": "trtllm"}  # SGLang's choice on a B200
# DP attention in 0.5.17 needs pinned memory, and so a GPU.
TWO_RANKS = {"tp_size": 2} if IS_OLD else {"tp_size": 2, "attn_dp_size": 2}
CPU_LAUNCHES = {"glm-eagle-fp8-two-ranks": EAGLE | FP8 | TWO_RANKS, "deepseek-mixed": {"enable_mixed_chunk": True}}
GPU_LAUNCHES = {
    "deepseek-eagle-graphs": EAGLE,
    "deepseek-eagle-eager": EAGLE | EAGER,
    "glm-eagle-fp8-graphs": EAGLE | FP8,
    "glm-eagle-fp8-eager": EAGLE | FP8 | EAGER,
    "glm-raw-fp8-graphs": RAW_FP8,
}
LAUNCHES = GPU_LAUNCHES if torch.cuda.is_available() else CPU_LAUNCHES
# GLM-5.3-Flash has pages of 256. The other settings keep its linear layer's states small, and its images out.
FLASH = {"chunked_prefill_size": 256, "max_mamba_cache_size": 32, "enable_multimodal": False}
FLASH |= {"mamba_radix_cache_strategy": "extra_buffer"}
LAUNCHES |= {} if IS_OLD else {"flash-eagle": FLASH | EAGLE | EAGER, "flash-fp8": FLASH | FP8 | EAGER}
MODELS = sorted({name.partition("-")[0] for name in LAUNCHES})
REFUSED = {"deepseek-refused": {"enable_torch_compile": True}}


@pytest.fixture(scope="session", autouse=True)
def runs(request, installed):
    launches, paths = LAUNCHES | REFUSED, [str(installed), *filter(None, [os.environ.get("PYTHONPATH")])]

    def variables(name):
        cores = "|".join("0" * launches[name].get("tp_size", 1))  # or SGLang wants a NUMA node for each rank on a CPU
        return {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "SGLANG_CPU_OMP_THREADS_BIND": cores}

    with engines.started(request, "ci.sglang.serve", launches, variables) as runs:
        yield runs
