"""Lets the library find the DeepGEMM that vLLM bundles under a name of its own."""

import contextlib
import importlib
import importlib.util
import sys


def offer_deep_gemm() -> None:
    """vLLM too prefers one that is installed, and goes on without a bundled one that fails to import."""
    if importlib.util.find_spec("deep_gemm") is None:
        with contextlib.suppress(ImportError, RuntimeError):
            sys.modules["deep_gemm"] = importlib.import_module("vllm.third_party.deep_gemm")
