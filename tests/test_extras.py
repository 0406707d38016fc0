import runpy
import sys

import numpy as np
import pytest

import puzzle
from puzzle.core.extras import EXTRAS
from puzzle.cost import MSE
from puzzle.datasets.image_folder import ImageFolder
from puzzle.errors import MissingExtraError
from tests.handlers.test_handlers import trainerOf
from tests.helpers import ROOT, gain, runPython


def fit(**options):
    return trainerOf(gain(1), MSE()).fit(np.ones((1, 1)), np.ones((1, 1)), **options)


@pytest.mark.parametrize(
    ("package", "use"),
    [
        ("PIL", lambda: ImageFolder(".")),
        ("matplotlib", lambda: fit().plot()),
        ("sklearn", lambda: runpy.run_path(str(ROOT / "puzzle/sklearn/__init__.py"))),
        ("tensorboardX", lambda: fit(logDir="log")),
        ("huggingface_hub", lambda: puzzle.models.pretrained("timm/resnet18.a1_in1k")),
        ("tokenizers", lambda: puzzle.models.tokenizer(".")),
        ("safetensors", lambda: puzzle.checkpoint.saveSafetensors(gain(1), "net.safetensors")),
        ("safetensors", lambda: puzzle.checkpoint.loadSafetensors(gain(1), "net.safetensors")),
    ],
)
def test_a_missing_library_is_an_error_that_names_its_extra(package, use, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)

    with pytest.raises(MissingExtraError, match=rf'needs {package}.*pip install "\.\[{EXTRAS[package]}\]"'):
        use()
    assert not list(tmp_path.iterdir())


def test_importing_the_toolkit_imports_no_extra():
    loaded = runPython("import sys, puzzle, puzzle.cli, puzzle.compat; print(*sys.modules)").stdout.split()

    assert {*EXTRAS, "pandas", "torch"}.isdisjoint(loaded)


def test_the_parts_that_training_does_not_need_are_imported_at_their_first_use():
    program = "import sys, puzzle; print('puzzle.datasets' in sys.modules, puzzle.datasets.loadDigits.__name__)"
    assert runPython(program).stdout == "False loadDigits\n"
    assert "onnx" in dir(puzzle)
    assert not hasattr(puzzle, "dataset")
