"""What a report says about the code that ran."""

import contextlib
import importlib.metadata
import json
import subprocess
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def commit() -> str | None:
    """The checkout's commit, with "+changes" if tracked files differ; or the one that pip installed from."""
    package = Path(__file__).resolve().parents[1]

    def git(*words: str) -> str:
        return subprocess.check_output(["git", "-C", package, *words], text=True, stderr=subprocess.DEVNULL).strip()

    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        git("ls-files", "--error-unmatch", "__init__.py")  # an installed copy may lie inside someone else's checkout
        return git("rev-parse", "HEAD") + ("+changes" if git("status", "--porcelain", "--untracked-files=no") else "")
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        origin = json.loads(importlib.metadata.distribution("portable-nsa").read_text("direct_url.json") or "{}")
        found: str | None = origin.get("vcs_info", {}).get("commit_id")
        return found
    return None


def driver() -> str | None:
    """The version of the GPU's kernel module, where Linux shows it."""
    for module in ("nvidia", "amdgpu"):
        with contextlib.suppress(OSError):
            return Path("/sys/module", module, "version").read_text().strip()
    return None


def versions(modules: Iterable[str]) -> dict[str, str]:
    """The version of each distribution that holds one of these top-level modules."""
    modules = set(modules)
    owners = importlib.metadata.packages_distributions() if modules else {}
    names = sorted({name for module in modules for name in owners.get(module, ()) if name})
    return {name: importlib.metadata.version(name) for name in names}
