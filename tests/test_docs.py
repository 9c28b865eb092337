"""The documentation's examples run, and its links and options exist."""

import re
from pathlib import Path

import pytest
import torch

from portable_nsa.cli import _COMMANDS, main
from portable_nsa.runtime import providers

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_local_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [name for name in map(name_of, PAGES[1:]) if f"({name})" not in readme] == []


def test_every_provider_is_documented():
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert [provider.name for provider in providers.PROVIDERS if f"`{provider.name}`" not in page] == []


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_option_is_documented(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    options = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    manual = "".join(page.read_text() for page in PAGES)
    assert options and [option for option in options if not re.search(rf"{option}\b", manual)] == []
