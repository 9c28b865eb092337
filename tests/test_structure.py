"""Imports run one way, and a new cache format is refused until a kernel is taught it."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.contract import formats
from portable_nsa.devices.target import Target
from portable_nsa.ops import Kernel
from portable_nsa.runtime import providers

ROOT = Path(__file__).resolve().parent.parent
# A module may import those of its own part, and of earlier ones.
PARTS = [
    *("errors", "devices", "inputs", "config", "contract", "cache", "batch", "ops", "plan", "tables"),
    *("reference", "kernels", "backends", "runtime", "attention", "speculation", "__init__"),
    *("integrations", "conformance", "bench", "tuning", "demo", "cli", "__main__"),
]


def imports():
    """For each module of the package, those that it imports anywhere in its text."""
    files = {}
    for tree, package in (("portable_nsa", "portable_nsa"), ("backends", "portable_nsa.backends")):
        for file in (ROOT / tree).rglob("*.py"):
            files[".".join([package, *file.relative_to(ROOT / tree).with_suffix("").parts])] = file
    graph = {}
    for module, file in files.items():
        graph[module] = set()
        for node in ast.walk(ast.parse(file.read_text())):
            paths = [[alias.name] for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                paths = [[f"{base}.{alias.name}", base] for alias in node.names]
            for path in paths:
                found = [name for each in path for name in (each, f"{each}.__init__") if name in files]
                graph[module].update(found[:1])
    return graph


def test_imports_run_one_way():
    graph = imports()
    assert "portable_nsa.runtime.dispatch" in graph["portable_nsa.attention"]
    rank = {module: PARTS.index(module.split(".")[1]) for module in graph}
    assert [(module, used) for module in graph for used in graph[module] if rank[used] > rank[module]] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises for a circle


def test_no_module_imports_a_test_and_ci_imports_nothing_of_the_tests():
    def imported(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                yield from (part for name in dotted for part in name.split("."))

    used = {file: set(imported(file)) for tree in ("tests", "ci", "tools") for file in (ROOT / tree).rglob("*.py")}
    assert "support" in used[ROOT / "tests/test_plan.py"]
    tests = {file.stem for file in used if file.stem.startswith("test_")}
    for file, names in used.items():
        barred = tests if file.is_relative_to(ROOT / "tests") else tests | {"tests", "support"}
        assert not names & barred, file


def test_the_engines_adapters_use_public_names_only():
    used = {used for module, each in imports().items() if ".integrations." in module for used in each}
    assert {name for name in used if ".integrations." not in name} == {"portable_nsa.__init__"}


@pytest.mark.parametrize("field", ["latent", "index"])
def test_an_unknown_format_is_refused_by_every_kernel(field, monkeypatch):
    known = formats.LATENT_FORMATS if field == "latent" else formats.INDEX_FORMATS
    monkeypatch.setitem(known, "fp4", type(known["fp8"])("fp4", fp8=True))
    config = nsa.Config.preset("glm-5", tp=8)
    attn = nsa.SparseAttention(config, device="cpu")
    cache = nsa.Cache.allocate(config, 1, device="cpu", **{f"{field}_format": "fp4"})
    plan = attn.plan(nsa.Batch.verify(torch.zeros(1, 1, dtype=torch.int32), [0], 2, parents=[-1, 0]))
    with pytest.raises(nsa.UnsupportedError, match=r"reference: takes .* not 'fp4'"):
        attn.store(plan, cache, torch.ones(2, 576).bfloat16(), torch.ones(2, 128).bfloat16())
    assert not cache.latent_pages.any() and not cache.index_pages.any()

    cards = Target("cuda", "sm_90", 132, 227 << 10), Target("rocm", "gfx950", 256, 160 << 10)
    loaded = [providers.load(provider, card) for provider in providers.PROVIDERS for card in cards]
    for operation in ("store", "attend" if field == "latent" else "score", "commit"):
        kernels = [each[operation] for each in loaded if not isinstance(each, str) and operation in each]
        for kernel in (*kernels, Kernel(print)):  # the last is anyone's that lists no formats
            (refusal,) = kernel.refusals(operation, attn._problems(plan, cache)[operation])
            assert refusal.endswith("not 'fp4'")
