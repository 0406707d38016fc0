"""docs/puzzlelib.md."""

import pkgutil
import re
import sys

from puzzle.compat.names import NAMES
from tests.helpers import ROOT
from tests.test_docs import runPage

PAGE = (ROOT / "docs/puzzlelib.md").read_text(encoding="utf-8")


def test_the_example_runs(capsys):
    runPage("docs/puzzlelib.md")

    assert capsys.readouterr().out == "(3, 2)\n"


def test_the_table_has_every_part_and_only_those_that_exist():
    table = PAGE.partition("## What exists")[2].partition("\n## ")[0]
    paths = re.findall(r"^\| `([\w.]+)` \|", table, re.MULTILINE)

    assert all(f"PuzzleLib.{path}" in sys.modules for path in paths)
    assert {path.partition(".")[0] for path in paths} == {path.partition(".")[0] for path in NAMES} | {"Config"}


def test_puzzles_own_names_on_the_page_exist():
    for name in re.findall(r"`(puzzle\.[\w.]+)`", PAGE):
        pkgutil.resolve_name(name)
