"""SGLang's whole engine, started with the switch on, generates what transformers does."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import transformers

from tests.small_models import ARCHITECTURES

from .checkpoint import CONTEXT, NEW_TOKENS, verify_steps
from .conftest import ROOT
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
REFUSED = {"deepseek-refused": {"enable_torch_compile": True}}
TIMEOUT = 900  # seconds


class Run(NamedTuple):
    status: int
    log: str
    rounds: list
    expected: dict


@pytest.fixture(scope="module")
def runs(request, checkpoints, installed, tmp_path_factory):
    """Starts the selected launches, as many at once as the cores allow."""
    folder, launches = tmp_path_factory.mktemp("runs"), LAUNCHES | REFUSED
    paths = [str(installed), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PORTABLE_NSA": "1", "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}

    engines = []

    def run(name):
        model, log, result = checkpoints / name.partition("-")[0], folder / f"{name}.log", folder / f"{name}.json"
        command = [sys.executable, "-m", "ci.sglang.serve", model, result, json.dumps(launches[name])]
        cores = {
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * launches[name].get("tp_size", 1))
        }  # not a NUMA node each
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
    yield {name: pool.submit(run, name) for name in launches if name in selected}
    pool.shutdown(wait=False, cancel_futures=True)
    for engine in engines:
        if engine.poll() is None:
            os.killpg(engine.pid, signal.SIGKILL)


def finished(runs, name):
    run = runs[name].result(TIMEOUT)
    assert run.status == 0 and len(run.rounds) == 2, run.log[-6000:]
    return run


@pytest.mark.parametrize("name", LAUNCHES)
def test_greedy_tokens_are_those_of_transformers(runs, name):
    run = finished(runs, name)
    *whole, cut_short = run.expected["outputs"]
    for *outputs, at_the_limit in ([request["output_ids"] for request in round_] for round_ in run.rounds):
        assert outputs == whole
        assert at_the_limit == cut_short[: len(at_the_limit)]
        assert len(run.expected["prompts"][-1]) + len(at_the_limit) >= CONTEXT - 2  # SGLang keeps two positions back
    if "attn_dp_size" not in LAUNCHES[name]:  # there, a prompt's second visit goes to the other rank
        assert all(request["meta_info"]["cached_tokens"] for request in run.rounds[1])


@pytest.mark.parametrize("name", [name for name in LAUNCHES if "eagle" in name])
def test_exactly_the_right_drafts_are_accepted(runs, name):
    """The count holds only if the draft's attention is right too, at each of its steps."""
    for request in (request for round_ in finished(runs, name).rounds for request in round_):
        assert request["meta_info"]["spec_verify_ct"] == verify_steps(len(request["output_ids"])) < NEW_TOKENS / 2


@pytest.mark.parametrize("name", LAUNCHES)
def test_one_line_reports_the_takeover(runs, name):
    latent = "fp8_raw" if "raw" in name else "fp8" if "fp8" in name else "plain"
    heads = 8 // LAUNCHES[name].get("tp_size", 1) * LAUNCHES[name].get("attn_dp_size", 1)
    lines = re.findall(r"portable_nsa \S+ serves DSA in SGLang \S+: (.*) latent rows", finished(runs, name).log)
    assert lines == [f"{heads} heads a rank, {latent}"]


if torch.cuda.is_available():

    @pytest.mark.parametrize("name", LAUNCHES)
    def test_graphs_run_where_they_are_asked_for(runs, name):
        log, graphs = finished(runs, name).log, name.endswith("graphs")
        assert set(re.findall(r"Decode batch.*cuda graph: (\w+)", log)) == {str(graphs)}
        captured = re.findall(r"Capture (draft decode|draft extend) CUDA graph end", log)
        assert captured == (["draft decode", "draft extend"] if graphs and "eagle" in name else [])


@pytest.mark.parametrize("name", REFUSED)
def test_an_unsupported_option_stops_start_up_before_the_weights_load(runs, name):
    run = runs[name].result(TIMEOUT)
    assert run.status != 0 and not run.rounds
    assert "--enable-torch-compile asks for torch.compile" in run.log
    assert "Load weight begin" not in run.log


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_a_wrong_selection_would_change_the_tokens(checkpoints, model):
    """The tests above could fail: here the indexer's RoPE pairs the wrong values, as the other architecture's does."""
    architecture = getattr(transformers, f"{ARCHITECTURES[model]}ForCausalLM")  # 0.5.17 takes over the Auto classes
    wrong = architecture.from_pretrained(checkpoints / model, dtype=torch.float32).requires_grad_(False)
    order = torch.cat([torch.arange(64).view(32, 2).T.flatten(), torch.arange(64, 128)])
    for indexer in filter(None, (layer.self_attn.indexer for layer in wrong.model.layers)):
        for weight in (indexer.wk.weight, *indexer.wq_b.weight.split(128)):
            weight.copy_(weight[order])
    expected = json.loads((checkpoints / model / "expected.json").read_text())
    prompt, output = expected["prompts"][-1], expected["outputs"][-1]
    assert wrong(torch.tensor([prompt + output[:-1]])).logits[0, -NEW_TOKENS:].argmax(1).tolist() != output
