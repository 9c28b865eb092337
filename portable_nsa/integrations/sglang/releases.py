"""Which releases of SGLang the plugin takes over."""

import os
import re

from portable_nsa import UnsupportedError

ANY_VERSION = "PORTABLE_NSA_ANY_SGLANG"
VERSIONS = ("0.5.17", "1.0.1")
_RUN_ON_A_GPU = ("0.5.17",)


def check() -> None:
    if (switch := os.environ.get(ANY_VERSION, "")) not in ("", "0", "1"):
        raise UnsupportedError(f"expected {ANY_VERSION} to be 1 or 0, got {switch!r}")
    if switch != "1" and _release() not in VERSIONS:
        raise UnsupportedError(
            f"it supports SGLang {' and '.join(VERSIONS)}, but this is {_release()}. "
            f"{ANY_VERSION}=1 lets in any version whose functions have the signatures of those"
        )


def ran_on_a_gpu() -> bool:
    """What depends on the order of SGLang's launches is a default only in a release where that has been seen."""
    return _release() in _RUN_ON_A_GPU


def _release() -> str:
    """A post-release or a local build counts as its release. A nightly does not."""
    import sglang

    return re.sub(r"(\.post\d+)?(\+.*)?$", "", sglang.__version__)
