"""SGLang's plugin. With PORTABLE_NSA=1, the library serves DeepSeek Sparse Attention in place of SGLang's kernels."""

import os
import traceback

from portable_nsa import UnsupportedError

SWITCH = "PORTABLE_NSA"


def register() -> None:
    """The `sglang.srt.plugins` entry point, which SGLang calls in each of its processes."""
    switch = os.environ.get(SWITCH, "")
    if switch in ("", "0"):
        return
    # SGLang logs a plugin's Exception and starts without the plugin. SystemExit gets past that.
    if switch != "1":
        raise SystemExit(f"portable_nsa: expected {SWITCH} to be 1 or 0, got {switch!r}")
    try:
        from . import releases

        releases.check()
        from . import takeover

        takeover.apply()
    except Exception as error:
        if not isinstance(error, UnsupportedError):
            traceback.print_exc()
        raise SystemExit(
            f"portable_nsa cannot take over SGLang's DSA: {error}. Unset {SWITCH} to run without it."
        ) from error
