"""Where compiled kernels and tuning files are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "portable_nsa"
    return Path(os.path.expanduser(os.environ.get("PORTABLE_NSA_CACHE_DIR") or default))
