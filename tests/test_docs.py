import inspect
import re
import runpy
import sys

import pytest

import puzzle
from tests.datasets.idx_files import writeDigits
from tests.helpers import ROOT


def runPage(name):
    namespace = {"__name__": "page"}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL):
        exec(block, namespace)
    return namespace


def test_the_readme_trains_a_classifier(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = runPage("README.md")
    lines = capsys.readouterr().out.splitlines()

    assert "Passed." in lines
    assert max(page["history"]["valAccuracy"]) > 0.9


def test_the_guide_fits_its_function():
    page = runPage("docs/guide.md")

    assert abs(page["predictions"] - page["y"]).mean() < 0.7 * abs(page["y"]).mean()


def test_the_example_module_is_right_in_float64():
    page = runPage("docs/extending.md")

    assert {(row.precision, row.verdict) for row in page["report"].rows} == {("float64", "ok")}
    assert page["twin"].getBlueprint() == page["net"].getBlueprint()
    assert float(page["twin"][1].beta) == 1.5


def test_the_page_for_users_of_pytorch_learns_by_hand_and_by_fit():
    page = runPage("docs/pytorch.md")

    assert page["loss"] < 1.5
    assert page["history"]["valAccuracy"][-1] > 0.85


def test_the_gpu_page_runs_on_any_device():
    page = runPage("docs/gpu.md")

    assert page["twin"].W.device is puzzle.cpu()
    assert page["trainer"].cost.getError() < 0.01


def test_the_autodiff_page_runs_and_its_assertions_hold():
    page = runPage("docs/autodiff.md")

    assert page["twin"](page["data"]).get().tolist() == page["net"](page["data"]).get().tolist()


def test_the_training_pages_learn_and_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = runPage("docs/distributed.md"), runPage("docs/distributed.md")

    assert max(runPage("docs/training.md")["history"]["valAccuracy"]) > 0.9
    assert first["history"]["accuracy"][-1] > 0.85
    assert second["history"] == first["history"]


def test_the_reference_is_up_to_date_and_has_every_public_class():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    packages = [package for package in vars(puzzle).values() if inspect.ismodule(package)]
    classes = {name for package in packages for name in getattr(package, "__all__", ()) if name[0].isupper()}

    assert page == runpy.run_path(str(ROOT / "docs/make_reference.py"))["render"](), "run `make reference`"
    assert classes <= set(re.findall(r"^### (\w+)$", page, re.MULTILINE))


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)(.+?)[#)]", (ROOT / page).read_text(encoding="utf-8"))

    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []


def test_the_fashion_example_learns_from_any_28x28_set(tmp_path, monkeypatch, capsys):
    writeDigits(tmp_path, side=28)
    monkeypatch.setattr(sys, "argv", ["fashion_mnist.py", str(tmp_path), "--epochs", "2"])
    runpy.run_path(str(ROOT / "examples/fashion_mnist.py"))

    assert float(re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)[-1]) > 75
