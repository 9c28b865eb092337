"""SGLang's plugin. With PORTABLE_NSA=1, the library serves DeepSeek Sparse Attention in place of SGLang's kernels."""

from .. import plugins


def register() -> None:
    """The `sglang.srt.plugins` entry point, which SGLang calls in each of its processes."""
    plugins.switch_on("SGLang", _take_over)


def _take_over() -> None:
    from . import releases

    releases.check()
    from . import takeover

    takeover.apply()
