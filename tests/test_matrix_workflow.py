"""Every target of the CI matrix has its place in CI and in the manual."""

import json

import pytest

from ci import github, matrix, running
from portable_nsa.conformance.matrix import targets


def test_the_workflow_and_the_manual_have_every_target():
    listed, _ = targets.load(matrix.TARGETS)
    jobs = json.loads(github.outputs(["mi355x"]).splitlines()[0].removeprefix("jobs="))
    hosted = {name: "ubuntu-latest" for name, target in listed.items() if target.card is None}
    assert {job["target"]: job["runner"] for job in jobs} == hosted | {"mi355x": ["self-hosted", "mi355x"]}
    with pytest.raises(SystemExit, match="got cpu"):
        github.outputs(["cpu"])
    manual = (running.ROOT / "docs/matrix.md").read_text()
    assert [name for name in listed if f"`{name}`" not in manual] == []
    script = (running.ROOT / ".ci/run").read_text()
    assert [name for name in hosted if name not in script] == []  # as run, or as left out
