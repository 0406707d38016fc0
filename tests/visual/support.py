import shutil
from xml.etree import ElementTree

import pytest

needsDot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")

AWKWARD_NAMES = ["<b>bold</b>", 'say "a:b"', "back\\N\\", '\\"', "&amp; & $x^$", "{a|b}", "naïve"]
SVG = "{http://www.w3.org/2000/svg}"


def textsIn(path):
    return [element.text for element in ElementTree.parse(path).iter(f"{SVG}text")]


def arrowsIn(path):
    """Each as the first lines of its two boxes."""
    groups = [(group.get("class"), group) for group in ElementTree.parse(path).iter(f"{SVG}g")]
    boxes = {x.findtext(f"{SVG}title"): x.findtext(f"{SVG}text") for kind, x in groups if kind == "node"}
    return sorted(tuple(map(boxes.get, x.findtext(f"{SVG}title").split("->"))) for kind, x in groups if kind == "edge")
