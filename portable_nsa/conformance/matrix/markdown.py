"""Puts any text into Markdown so that it reads the same in a terminal and on GitHub."""

import re

from ..report import printable

# Words and punctuation that no Markdown gives a meaning to. An underscore has none inside a word; :this: is an emoji.
_PLAIN = re.compile(r"([A-Za-z]([A-Za-z0-9 ,./()+-]|:(?![\w+-]+:)|(?<=[A-Za-z0-9])_(?=[A-Za-z0-9]))*)?")


def inline(text: str) -> str:
    text = printable(" ".join(text.split()))
    if _PLAIN.fullmatch(text):
        return text
    ticks, gap = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{gap}{text}{gap}{ticks}"


def cell(text: str) -> str:
    """A table is cut at its bars before code spans are read."""
    return inline(text).replace("|", r"\|")


def block(text: str, indent: str) -> str:
    fence = _ticks(text, 3)
    return "\n".join(indent + line for line in (fence, *re.split("\r\n?|\n", printable(text)), fence))


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
