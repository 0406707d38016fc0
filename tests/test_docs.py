import re
import runpy
import sys

import pytest

from tests.datasets.idx_files import writeDigits
from tests.helpers import ROOT


def runPage(name):
    namespace = {"__name__": "page"}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL):
        exec(block, namespace)
    return namespace


def test_the_readme_trains_a_classifier(capsys):
    runPage("README.md")
    *_, verdict, accuracy = capsys.readouterr().out.splitlines()

    assert verdict == "Passed."
    assert float(accuracy.split()[-1]) > 0.9


def test_the_guide_fits_its_function():
    page = runPage("docs/guide.md")

    assert abs(page["predictions"] - page["y"]).mean() < 0.7 * abs(page["y"]).mean()


def test_the_example_module_is_right_in_float64():
    report = runPage("docs/extending.md")["report"]

    assert {(row.precision, row.verdict) for row in report.rows} == {("float64", "ok")}


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)(.+?)\)", (ROOT / page).read_text(encoding="utf-8"))

    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []


def test_the_fashion_example_learns_from_any_28x28_set(tmp_path, monkeypatch, capsys):
    writeDigits(tmp_path, side=28)
    monkeypatch.setattr(sys, "argv", ["fashion_mnist.py", str(tmp_path), "--epochs", "2"])
    runpy.run_path(str(ROOT / "examples/fashion_mnist.py"))

    assert float(re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)[-1]) > 75
