"""The documentation's examples run, and its links and options exist."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from portable_nsa.cli import _COMMANDS, main
from portable_nsa.runtime import providers

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's `python` blocks run in order, in one namespace. A fragment that cannot run is fenced as `py`."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    text, namespace = page.read_text(), {"__name__": "example"}
    for block in EXAMPLE.finditer(text):
        above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback has the page's line numbers
        exec(compile(above + block[1], str(page), "exec"), namespace)


def test_the_tutorials_provider_passes_conformance(tmp_path):
    page = (ROOT / "docs" / "writing-a-provider.md").read_text()
    (tmp_path / "torch_attend.py").write_text(EXAMPLE.search(page)[1])
    words = re.search(r"^portable-nsa (conformance .*)$", page, re.MULTILINE)[1].split()
    command = [sys.executable, "-m", "portable_nsa", *words, "--jobs", "1", "--json", "report.json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    statuses = [result["status"] for result in json.loads((tmp_path / "report.json").read_text())["results"]]
    assert statuses.count("passed") >= 5


def anchors(page):
    """Those that GitHub gives the page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_local_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = link.partition("#")
        file = page.parent / path if path else page
        if not file.exists() or (anchor and anchor not in anchors(file)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [name for name in map(name_of, PAGES[1:]) if f"({name})" not in readme] == []


def test_every_provider_is_documented():
    page = (ROOT / "docs" / "providers.md").read_text()
    assert [provider.name for provider in providers.PROVIDERS if f"`{provider.name}`" not in page] == []


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_option_is_documented(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    options = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    manual = "".join(page.read_text() for page in PAGES)
    assert options and [option for option in options if not re.search(rf"{option}\b", manual)] == []
