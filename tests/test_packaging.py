"""Installed outside the checkout, the package is whole and the main job passes."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package_files(root):
    """Paths as the wheel should hold them."""
    return {
        f"{prefix}/{(Path(folder) / name).relative_to(root / tree)}"
        for tree, prefix in (("portable_nsa", "portable_nsa"), ("backends", "portable_nsa/backends"))
        for folder, _, names in os.walk(root / tree)
        for name in names
        if "__pycache__" not in folder and not name.startswith(".")
    }


def copy_source(folder):
    """Building in the checkout would leave files there."""
    pytest.importorskip("setuptools", minversion="70.1")
    for tree in ("portable_nsa", "backends"):
        shutil.copytree(ROOT / tree, folder / tree, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def install_and_run(requirement, folder):
    site = folder / "site"
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(path).resolve() != ROOT]
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *others])}}
    where = call(
        sys.executable, "-c", "import importlib.util as u; print(u.find_spec('portable_nsa').origin)", **options
    )
    assert Path(where.strip()).is_relative_to(site)
    job = "run", "--device", "cpu", "--context", "200", "--tree", "--tbo", "--json"
    assert json.loads(call(site / "bin" / "portable-nsa", *job, **options))["passed"]
    return site


def test_the_wheel_holds_the_whole_tree_and_runs(tmp_path):
    pytest.importorskip("build")
    source = copy_source(tmp_path / "source")
    expected = package_files(source)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # by way of the sdist
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert "portable_nsa/backends/cuda/tuned.py" in expected
    install_and_run(wheel, tmp_path)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_installed_from_a_git_url_it_runs(tmp_path):
    source = copy_source(tmp_path / "source")
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], ["commit", "-m", "Add the source"]):
        call(*git, *words)
    site = install_and_run(f"git+{source.as_uri()}", tmp_path)
    assert package_files(site) == package_files(source)


def test_torch_is_the_only_hard_dependency_and_aiter_is_none():
    assert [name.partition(">")[0] for name in PROJECT["project"]["dependencies"]] == ["torch"]
    extras = PROJECT["project"]["optional-dependencies"]
    assert not [name for names in extras.values() for name in names if name.startswith("aiter")]  # PyPI's is unrelated
    assert not [name for name in extras["test"] if name.startswith("triton")]  # it would replace a ROCm torch's own


def test_importing_touches_no_gpu_and_no_vendor_library():
    probe = "import sys, torch, portable_nsa; assert not torch.cuda.is_initialized(); print(*sys.modules)"
    loaded = call(sys.executable, "-c", probe, cwd=ROOT).split()
    unwanted = ("portable_nsa.backends", "portable_nsa.kernels", "flash_mla", "deep_gemm", "flashinfer", "matplotlib")
    assert not [name for name in loaded if name.startswith(unwanted)]
