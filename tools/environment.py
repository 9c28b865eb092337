"""Runs a Python that has torch and the named extras of pyproject.toml, installing into .venv whatever is missing.

    python3 tools/environment.py [EXTRA ...] -- ARGUMENT ...

A torch that is already installed is used as it is, and so is the Triton that came with it.
"""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / "bin" / "python"
TORCH, TRITON = "torch==2.13.0", "triton==3.6.0"


def find(python: str | Path, module: str) -> Path | None:
    """The file that this Python would import."""
    if not Path(python).exists():
        return None
    probe = f"import importlib.util; print(importlib.util.find_spec({module!r}).origin)"
    done = subprocess.run([python, "-c", probe], capture_output=True, text=True)
    return None if done.returncode else Path(done.stdout.strip()).resolve()


def prepare(extras: list[str]) -> str:
    own = find(sys.executable, "torch")
    if own and not extras:
        return sys.executable
    if not (kept := find(VENV_PYTHON, "torch")):
        create_venv()
    elif own and own != kept:
        sys.exit(f"{sys.executable} has the torch in {own.parent}, but {VENV} uses {kept.parent}. Delete {VENV}")
    wanted, stamp = requirements(extras), VENV / "installed.txt"
    installed = set(stamp.read_text().splitlines()) if stamp.exists() else set()
    if missing := [requirement for requirement in wanted if requirement not in installed]:
        install(*missing)
        stamp.write_text("\n".join(sorted({*installed, *missing})))
    if "test" in extras and sys.platform == "linux" and not find(VENV_PYTHON, "triton"):
        install(TRITON)
    return str(VENV_PYTHON)


def create_venv() -> None:
    if not find(VENV_PYTHON, "pip"):
        venv.create(VENV, with_pip=True, symlinks=True)
    if not find(sys.executable, "torch"):
        install(TORCH, "numpy")
        return
    # Unlike system_site_packages, this also reaches a torch that is in another virtual environment.
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(VENV)}))
    (packages / "outer.pth").write_text("".join(f"import site; site.addsitedir({name!r})\n" for name in folders))


def requirements(extras: list[str]) -> list[str]:
    import tomllib  # after the check of Python's version

    optional = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    return [requirement for extra in extras for requirement in optional[extra]]


def install(*packages: str) -> None:
    print(f"Installing into {VENV}: {', '.join(packages)}", file=sys.stderr)
    command = [str(VENV_PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *packages]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"pip could not install {', '.join(packages)}")


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"portable_nsa needs Python 3.11 or later, but {sys.executable} is older. Try: make PYTHON=python3.11")
    cut = sys.argv.index("--")
    python = prepare(sys.argv[1:cut])
    os.execv(python, [python, *sys.argv[cut + 1 :]])


if __name__ == "__main__":
    main()
