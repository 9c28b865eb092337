"""vLLM's plugin. With PORTABLE_NSA=1, the library serves DeepSeek Sparse Attention in place of vLLM's kernels."""

from .. import plugins

VERSIONS = ("0.36.0",)


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    plugins.switch_on("vLLM", VERSIONS, _take_over)


def _take_over() -> None:
    from . import takeover

    takeover.apply()
