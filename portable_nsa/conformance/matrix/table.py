"""The matrix as text, which is also valid Markdown: one table, and then the findings."""

from . import markdown, triage
from .triage import Kind
from .verdicts import COLUMNS, Matrix


def text(matrix: Matrix) -> str:
    paragraphs = [_table(matrix)]
    for kind in Kind:
        if causes := triage.by_cause(matrix.findings, kind):
            items = (
                f"- {markdown.inline(triage.heading(cause))}\n{markdown.block(cause[0].detail, '  ')}"
                for cause in causes
            )
            paragraphs.append("\n".join([f"{kind} ({sum(map(len, causes))}):", *items]))
    if matrix.commits:
        paragraphs.append(f"Warning: the reports are of different commits: {markdown.inline(matrix.commits)}")
    if not matrix.ran:
        paragraphs.append("No target ran.")
    return "\n\n".join(paragraphs)


def _table(matrix: Matrix) -> str:
    rows = [list(COLUMNS)]
    rows += [[cell if cell.isdecimal() else markdown.cell(cell) for cell in row.cells()] for row in matrix.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
