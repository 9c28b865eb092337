"""Kernels are built once and kept whole, and step aside where they cannot be built."""

import re
from unittest import mock

import pytest
import torch

pytest.importorskip("cuda.bindings")

from support.hopper import H100, launched

import portable_nsa as nsa
from portable_nsa.backends.cuda.jit import nvrtc, structs
from portable_nsa.bench.workloads import WORKLOADS
from portable_nsa.devices import target


@pytest.fixture
def uncompiled(forget, monkeypatch, tmp_path):
    """An H100 for which nothing has been compiled, in memory or on disk."""
    monkeypatch.setenv("PORTABLE_NSA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(target, "CPU", H100)


def providers_of_prefills(*lengths):
    config, found = WORKLOADS["1"].config, set()
    attn = nsa.SparseAttention(config, device="cpu", kernels={"plan": "reference"})
    for length in lengths:
        plan = attn.plan(nsa.Batch.extend(torch.zeros(1, 64, dtype=torch.int32), [0], [length]))
        lines = attn.explain(plan, nsa.Cache.allocate(config, 1, device="cpu")).splitlines()
        found |= {line.split()[1] for line in lines if not line.startswith((" ", "plan"))}
    return found


def test_a_kernel_that_does_not_compile_warns_once_and_is_not_compiled_again(uncompiled, monkeypatch):
    compiles = mock.Mock(side_effect=lambda *given, real=nvrtc.compile_source: real(*given, "--no-such-option"))
    monkeypatch.setattr(nvrtc, "compile_source", compiles)
    with pytest.warns() as caught:
        assert providers_of_prefills(1, 3, 700, 701, 702) == {"cuda"}
    names = sorted(call.args[0] for call in compiles.call_args_list)
    assert names == ["attend_few_heads", "score", "store", "topk"]
    assert (
        sorted(re.search(r"(\w+) steps aside.*does not compile.*no-such", str(each.message))[1] for each in caught)
        == names
    )


def test_a_missing_compiler_warns_once(uncompiled, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", mock.Mock(side_effect=RuntimeError("no libnvrtc")))
    with pytest.warns(RuntimeWarning, match="hopper steps aside.*no libnvrtc") as caught:
        assert providers_of_prefills(700, 701) == {"cuda"}
    assert len(caught) == 1


@pytest.mark.parametrize(("variable", "folder"), [("PORTABLE_NSA_CACHE_DIR", ""), ("XDG_CACHE_HOME", "portable_nsa")])
def test_a_tilde_in_the_cache_folder_is_the_home_folder(variable, folder, tmp_path, monkeypatch):
    monkeypatch.delenv("PORTABLE_NSA_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "~/kernels")
    nvrtc.build("empty", "sm_90", "", {})
    assert len(list((tmp_path / "kernels" / folder).glob("empty-*.cubin"))) == 1


def test_a_struct_is_filled_by_name_and_a_swapped_field_does_not_compile():
    pair = structs.Struct("Pair", "float first; i64 second;")
    assert pair.packer("second", first=0.0)(7) == pair.pack(first=0.0, second=7) == bytes(8) + (7).to_bytes(8, "little")
    with pytest.raises(TypeError, match="expected the fields"):
        pair.pack(first=0.0, third=7)
    (program, *_) = launched(WORKLOADS["1"].config, 1, 1, 64)
    text, headers = program.texts()
    swapped = headers["params.cuh"].replace("i64 limit, cache_slots;", "i64 cache_slots, limit;")
    with pytest.raises(nsa.UnsupportedError, match="static assertion failed"):
        nvrtc.compile_source(program.name, program.arch, text, headers | {"params.cuh": swapped})


def test_the_disk_cache_serves_whole_files_only(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTABLE_NSA_CACHE_DIR", str(tmp_path))
    source = 'extern "C" __global__ void empty() {}'
    cubin = nvrtc.build("empty", "sm_90", source, {})
    with mock.patch.object(nvrtc, "compile_source", side_effect=AssertionError("compiled again")):
        assert nvrtc.build("empty", "sm_90", source, {}) == cubin
    (path,) = tmp_path.iterdir()
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.write_bytes(path.read_bytes()[:-40])
    assert nvrtc.build("empty", "sm_90", source, {}) == cubin
    assert nvrtc.build("empty", "sm_90", source + " __device__ int other;", {}) != cubin
