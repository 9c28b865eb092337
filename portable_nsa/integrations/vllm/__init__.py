"""vLLM's plugin. With PORTABLE_NSA=1, the library serves DeepSeek Sparse Attention in place of vLLM's kernels."""

from portable_nsa import UnsupportedError

from .. import plugins

VERSION = "0.36.0"


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    plugins.switch_on("vLLM", _take_over)


def _take_over() -> None:
    import vllm

    if vllm.__version__.partition("+")[0] != VERSION:
        raise UnsupportedError(f"it supports vLLM {VERSION}, but this is {vllm.__version__}")
    from . import takeover

    takeover.apply()
