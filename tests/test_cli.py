"""The command line, used as people use it."""

import contextlib
import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.cli import common, console, files, main
from portable_nsa.demo import server
from portable_nsa.runtime import providers

SMALL_MODEL = {
    "num_attention_heads": 4,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_topk": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0},
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def run_small(tmp_path, capsys):
    """Runs the job on a config saved with a BOM and CRLF, and returns the exit status and the report."""
    (tmp_path / "config.json").write_text(json.dumps(SMALL_MODEL, indent=2), encoding="utf-8-sig", newline="\r\n")

    def run(*options):
        status = main(["run", "--model", str(tmp_path), "--device", "cpu", "--context", "120", "--json", *options])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("options", [[], ["--tree"], ["--tbo"], ["--tree", "--tbo", "--drafts", "7"]], ids=" ".join)
def test_every_request_runs_to_its_budget_or_the_context_limit(run_small, options):
    status, report = run_small(*options)
    prefill, decode, verify = report["phases"]
    prompts = report["job"]["prompts"]
    assert (status, report["passed"], report["version"]) == (0, True, 1)
    assert report["config"]["scale"] == pytest.approx(0.1352338)
    assert len(set(prompts)) == 3 and report["job"]["stopped_by_context"] == 1
    assert prefill["tokens"] == sum(prompts) - 3
    assert decode["tokens"] + verify["tokens"] == sum(min(24, 120 - prompt) for prompt in prompts)
    assert decode["tokens_per_step"] == 1 and 1.5 < verify["tokens_per_step"] < 4
    assert all(phase["checked_tokens"] and 0 < phase["attend_error"] < 0.01 for phase in report["phases"])
    assert ("commit" in verify["kernels"]) == ("--tree" in options)


@pytest.mark.parametrize(
    "options",
    [
        "--requests 1 --tbo --tree",
        "--requests 9 --context 2",
        "--new-tokens 1",
        "--new-tokens 1000 --context 40",
        "--drafts 1 --tree",
        "--latent-format plain --index-format plain",
        "--latent-format fp8_raw --index-format fp8_preshuffled --tree",
    ],
)
def test_edges_of_the_options(run_small, options):
    status, report = run_small(*options.split())
    job = report["job"]
    assert status == 0
    emitted = sum(phase["tokens"] for phase in report["phases"][1:])
    assert emitted == sum(min(job["new_tokens"], job["context"] - prompt) for prompt in job["prompts"]) > 0


def after(monkeypatch, owner, name, spoil):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: spoil(original(*args, **options)))


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (lambda patch: after(patch, nsa.SparseAttention, "attend", lambda out: out * 1.02), "output of request"),
        (lambda patch: after(patch, nsa.SparseAttention, "select", lambda picks: picks // 2), "picks of request"),
        (lambda patch: after(patch, server, "accept", lambda r: r._replace(counts=r.counts * 0)), "accept: its counts"),
        (lambda patch: patch.setattr(nsa.SparseAttention, "commit", lambda *_: None), "request"),
    ],
    ids=["attend", "select", "accept", "commit"],
)
def test_a_planted_fault_fails_the_job(run_small, monkeypatch, plant, cause):
    plant(monkeypatch)
    status, report = run_small("--tree")
    assert (status, report["passed"]) == (1, False) and cause in report["mismatch"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run --model glm5", "--model: expected deepseek-v3.2, glm-5, or the path of a checkpoint, got 'glm5'"),
        ("run --model {folder}", "config.json: cannot be read: No such file"),
        ("run --model {folder}/cut.json", "cut.json: not valid JSON"),
        ("run --model {folder}/dense.json", "llama has no indexer"),
        ("run --tp 7", "tp: expected a divisor of the model's 64 heads, got 7"),
        ("run --requests 0", "--requests: expected an integer from 1"),
        ("run --context 2000000", "--context: expected an integer from 2 to 1048576"),
        ("run --context 1000000 --requests 16000", "the cache needs"),
        ("run --drafts 65", "--drafts: expected an integer from 1 to 64"),
        ("run --device tpu", "device: expected 'cpu', 'cuda' or 'cuda:N'"),
        ("run --kernels fastest", "kernels: expected one of 'auto'"),
        ("run --kernels softmax=portable", "kernels' operation: expected one of"),
        ("info --device cuda:99", "this torch sees"),
        ("bench --rows 11", "rows: expected one of"),
        ("bench --providers tensorrt", "providers: expected one of"),
        ("bench --peers tensorrt", "peers: expected one of"),
        ("bench --json {folder}/missing/report.json", "its folder is missing"),
        ("bench --json {folder}", "it is a folder"),
        ("bench --chart {folder}/chart.doc", "chart: expected a name that ends in .svg"),
        ("bench --json {folder}/same.svg --chart {folder}/same.svg", "--chart: expected another file"),
        ("bench --load {folder}/dense.json", "expected a report of"),
    ],
)
def test_bad_input_gets_one_line_with_the_cause(tmp_path, capsys, words, cause):
    (tmp_path / "cut.json").write_text('{"index_topk": 20')
    (tmp_path / "dense.json").write_text('{"model_type": "llama"}')
    assert main([word.format(folder=tmp_path) for word in words.split()]) == 2
    out, error = capsys.readouterr()
    assert not out and cause in error and error.count("\n") == 1


def test_running_out_of_host_memory_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr(server, "Model", lambda *_: torch.empty(1 << 60, dtype=torch.uint8, device="cpu"))
    assert main(["run", "--device", "cpu"]) == 2
    error = capsys.readouterr().err
    assert error == f"portable-nsa: error: the host is out of memory: you tried to allocate {1 << 60} bytes\n"
    monkeypatch.setattr(server, "Model", lambda *_: torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative dimension"):
        main(["run", "--device", "cpu"])


def test_a_forced_provider_never_falls_back(capsys):
    assert main(["run", "--device", "cpu", "--context", "64", "--kernels", "attend=hopper"]) == 2
    assert capsys.readouterr().err.splitlines()[1:] == ["  hopper: serves sm_90, not cpu"]


def test_a_closed_pipe_ends_the_command_quietly():
    command = [sys.executable, "-m", "portable_nsa", "info", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "BrokenPipeError" not in process.stderr.read()
    assert process.returncode == 141


def test_kernels_by_operation():
    choice = common.kernel_choice("portable,score=hopper")
    assert choice["score"] == "hopper" and choice["attend"] == "portable"
    assert common.kernel_choice("score=hopper")["attend"] == "auto"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    "words",
    [
        "run --device cpu --context 8 --requests 1 --json",
        "run --device cpu --context 8 --requests 1",
        "info --device cpu",
        "conformance --list",
        f"bench --load {Path(__file__).parents[1] / 'docs/results/h100.json'}",
        "--version",
    ],
    ids=["run-json", "run", "info", "conformance", "bench", "version"],
)
def test_output_to_a_full_disk_gets_one_line(words, capsys):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert main(words.split(maxsplit=2 if "--load" in words else -1)) == 2
    assert (
        capsys.readouterr().err == "portable-nsa: error: standard output: cannot be written: No space left on device\n"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", ">&-"])
def test_lost_output_ends_the_process_with_status_2(redirection):
    command = f'"$0" -m portable_nsa info --device cpu --json {redirection}'
    done = subprocess.run(["sh", "-c", command, sys.executable], capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr


def test_text_that_the_output_cannot_encode_is_escaped():
    with io.TextIOWrapper(io.BytesIO(), "ascii") as stream, contextlib.redirect_stdout(stream):
        assert console.run("program", lambda: print("\uffff \ud800") or 1) == 1
        assert stream.buffer.getvalue() == b"\\uffff \\ud800\n"


@pytest.mark.parametrize(
    ("call", "number"), [("fsync", errno.ENOSPC), ("replace", errno.EBUSY)], ids=["full", "mounted"]
)
def test_a_failed_write_keeps_the_old_file_and_costs_no_other(tmp_path, monkeypatch, call, number):
    first, second = tmp_path / "report.json", tmp_path / "report.xml"
    first.write_text("old")
    failing = mock.Mock(wraps=getattr(os, call), side_effect=[OSError(number, os.strerror(number)), mock.DEFAULT])
    monkeypatch.setattr(os, call, failing)
    troubles = files.write_each([(first, lambda: b"new"), (second, lambda: b"new")])
    assert troubles == [f"{first}: cannot be written: {os.strerror(number)}"]
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {first: "old", second: "new"}


def test_info_shows_a_broken_librarys_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "broken_provider.py").write_text("raise OSError('libcudart.so.12: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    broken = providers.Provider("broken", "broken_provider", native=False)
    monkeypatch.setattr(providers, "PROVIDERS", [broken, *providers.PROVIDERS])
    assert main(["info", "--device", "cpu"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"torch {torch.__version__}" in lines[0]
    assert "broken not usable: OSError: libcudart.so.12: no such file" in lines
    assert "hopper not usable: serves sm_90, not cpu" in lines
    assert "reference usable for plan, store, score, topk, attend, accept, commit" in lines


def test_the_default_job_on_a_cpu_selects_from_more_than_topk():
    command = [sys.executable, "-m", "portable_nsa", "run", "--device", "cpu", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["passed"] and max(report["job"]["prompts"]) > report["config"]["topk"] == 2048


@needs_gpu
@pytest.mark.parametrize("options", ["--model glm-5", "--model deepseek-v3.2 --tree --tbo"])
def test_the_job_replays_graphs_on_a_gpu(capsys, options):
    assert main(["run", "--requests", "9", "--context", "4096", "--kernels", "native", "--json", *options.split()]) == 0
    verify = json.loads(capsys.readouterr().out)["phases"][2]
    assert verify["graph"] and verify["tokens_per_step"] > 1.5 and "reference" not in verify["kernels"].values()
