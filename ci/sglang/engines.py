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
import torch

from .stand_ins import IS_OLD

ROOT = Path(__file__).resolve().parents[2]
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
REFUSED = {"deepseek-refused": {"enable_torch_compile": True}}


class Run(NamedTuple):
    status: int
    log: str
    rounds: list
    expected: dict


@pytest.fixture(scope="session", autouse=True)
def runs(request, installed, tmp_path_factory):
    """Starts the selected launches, as many at once as the cores allow."""
    folder, launches = tmp_path_factory.mktemp("runs"), LAUNCHES | REFUSED
    paths = [str(installed), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PORTABLE_NSA": "1", "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    environment["PORTABLE_NSA_SHARE"] = "always"  # these prompts are too short for it to pay
    engines = []

    def run(name, checkpoints):
        model, log, result = checkpoints / name.partition("-")[0], folder / f"{name}.log", folder / f"{name}.json"
        command = [sys.executable, "-m", "ci.sglang.serve", model, result, json.dumps(launches[name])]
        # Without a list of cores, SGLang wants a NUMA node for each rank on a CPU.
        cores = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * launches[name].get("tp_size", 1))}
        with log.open("w") as output:
            engine = subprocess.Popen(
                command, cwd=ROOT, env=environment | cores, stdout=output, stderr=output, process_group=0
            )
        engines.append(engine)
        status = engine.wait()
        rounds = json.loads(result.read_text()) if result.exists() else []
        return Run(status, log.read_text(), rounds, json.loads((model / "expected.json").read_text()))

    selected = {item.callspec.params.get("name") for item in request.session.items if hasattr(item, "callspec")}
    pool = ThreadPoolExecutor(os.cpu_count())
    yield {
        name: pool.submit(run, name, request.getfixturevalue("checkpoints")) for name in launches if name in selected
    }
    pool.shutdown(wait=False, cancel_futures=True)
    for engine in engines:
        if engine.poll() is None:
            os.killpg(engine.pid, signal.SIGKILL)
