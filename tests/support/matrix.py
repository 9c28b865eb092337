"""Runs the matrix's command, and reads what it prints."""

from ci import matrix
from portable_nsa.conformance.report import Report, Result, Status

PASSED, FAILED = Status.PASSED, Status.FAILED
LISTED = """
[targets.cpu]
vendor = "cpu"
[targets.h100]
vendor = "nvidia"
card = "H100"
[targets.h200]
vendor = "nvidia"
card = "H200"
[targets.mi355x]
vendor = "amd"
card = "MI355X"
"""


def report(target, cases, **fields):
    results = [Result("native", case, status, "wrong" * (status is FAILED)) for case, status in cases.items()]
    fields = {"evidence": "hardware", "environment": {}, "commit": "abc", "started": "2026-01-01"} | fields
    return Report(target=target, results=results, **fields)


class Output:
    def __init__(self, status, captured):
        self.status, self.text, self.errors = status, captured.out, captured.err
        table, *paragraphs = self.text.split("\n\n")
        header, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()] or [[], []]
        self.rows = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
        self.results = {name: row["result"] for name, row in self.rows.items()}
        self.findings = {
            heading.partition(" (")[0]: [line[2:] for line in lines if line.startswith("- ")]
            for heading, *lines in map(str.splitlines, paragraphs)
        }


def runner(tmp_path, capsys):
    def run(listed, *words):
        (tmp_path / "targets.toml").write_text(listed)
        status = matrix.main([*words, "--targets", str(tmp_path / "targets.toml"), "--out", str(tmp_path / "out")])
        return Output(status, capsys.readouterr())

    return run
