"""The engines that test_engine.py judges. They start with the session, and run while the other tests do."""

import pytest

from .. import engines
from ..small_models import ARCHITECTURES
from . import checkpoint
from .stand_ins import VENDOR

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": checkpoint.DRAFT_STEPS}}
OVERLAP = {"enable_dbo": True, "dbo_prefill_token_threshold": 16, "dbo_decode_token_threshold": 4}
# By the model, the vendor whose model code runs, and the rest. The longest comes first.
LAUNCHES = {
    "glm-nvidia-mtp-fp8-overlap": MTP | OVERLAP | {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8_ds_mla"},
    "deepseek-nvidia-plain-sharing": {"tensor_parallel_size": 2},
    "deepseek-amd-mtp-fp8_raw": MTP | {"kv_cache_dtype": "fp8"},
}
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
