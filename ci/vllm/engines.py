"""The engines that test_engine.py judges. They start with the session, and run while the other tests do."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from ..small_models import ARCHITECTURES
from . import checkpoint
from .stand_ins import VENDOR

ROOT = Path(__file__).resolve().parents[2]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": checkpoint.DRAFT_STEPS}}
OVERLAP = {"enable_dbo": True, "dbo_prefill_token_threshold": 16, "dbo_decode_token_threshold": 4}
# By the model, the vendor whose model code runs, and the rest. The longest comes first.
LAUNCHES = {
    "glm-nvidia-mtp-fp8-overlap": MTP | OVERLAP | {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8_ds_mla"},
    "deepseek-nvidia-plain-sharing": {"tensor_parallel_size": 2},
    "deepseek-amd-mtp-fp8_raw": MTP | {"kv_cache_dtype": "fp8"},
}
REFUSED = {"glm-nvidia-refused": {"attention_backend": "FLASHMLA_SPARSE", "enable_lora": True}}


class Run(NamedTuple):
    status: int
    log: str
    found: dict
    expected: dict


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A folder with a checkpoint for each architecture."""
    folder = tmp_path_factory.mktemp("checkpoints")
    for name in ARCHITECTURES:
        checkpoint.write(folder / name, name)
    return folder


@pytest.fixture(scope="session", autouse=True)
def runs(request, installed, tmp_path_factory):
    """Starts the selected launches, as many at once as the cores allow."""
    folder, launches, engines = tmp_path_factory.mktemp("runs"), LAUNCHES | REFUSED, []

    def run(name, checkpoints):
        model, vendor, *_ = name.split("-")
        log, result = folder / f"{name}.log", folder / f"{name}.json"
        command = [sys.executable, "-m", "ci.vllm.serve", checkpoints / model, result, json.dumps(launches[name])]
        environment = os.environ | {"PORTABLE_NSA": "1", "PORTABLE_NSA_SHARE": "always", VENDOR: vendor}
        with log.open("w") as output:
            engine = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0)
        engines.append(engine)
        status = engine.wait()
        found = json.loads(result.read_text()) if result.exists() else {}
        return Run(status, log.read_text(), found, json.loads((checkpoints / model / "expected.json").read_text()))

    selected = {item.callspec.params.get("name") for item in request.session.items if hasattr(item, "callspec")}
    pool = ThreadPoolExecutor(os.cpu_count())
    yield {
        name: pool.submit(run, name, request.getfixturevalue("checkpoints")) for name in launches if name in selected
    }
    pool.shutdown(wait=False, cancel_futures=True)
    for engine in engines:
        if engine.poll() is None:
            os.killpg(engine.pid, signal.SIGKILL)
