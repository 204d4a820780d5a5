"""The README and the pages under docs/, for the tests that run and check them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
PATHS = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^ *```(.*?)\n(.*?)^ *```$", re.S | re.M)


def text(page):
    return PATHS[page].read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", text(page))


def blocks(page, language):
    return [textwrap.dedent(code) for name, code in FENCE.findall(text(page)) if name == language]


def snippets(page):
    """The Python blocks. Unpack them, so that a new one fails until it has a name and a test."""
    return blocks(page, "python")


def table(page, heading):
    """The cells of each line of the tables whose first column has that heading."""
    found = re.findall(rf"^(\| {re.escape(heading)} \|.*?)(?:\n\n|\n\Z)", prose(page), re.S | re.M)
    assert found, f"{page} has no such table"
    return [
        [line[2:-2].split(" | ") for line in lines.splitlines() if line.startswith("| ")]
        for lines in found
    ]
