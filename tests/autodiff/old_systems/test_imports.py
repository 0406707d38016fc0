"""What `install()` and the command do with the names `minpy`, `aurora` and `neon`."""

import importlib
import subprocess
import sys

import pytest

import puzzle.autodiff.numpy
from puzzle.compat.on_demand import LANDMARKS
from tests.autodiff.old_systems.support import oldSystems
from tests.helpers import environment

everySystem = pytest.mark.parametrize("system", LANDMARKS)


@pytest.fixture(autouse=True)
def paths():
    with oldSystems():
        yield


@pytest.fixture
def write(tmp_path, monkeypatch):
    """A function that puts a file where Python looks for modules."""
    monkeypatch.syspath_prepend(tmp_path)

    def put(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    return put


def test_one_script_may_use_all_four_systems_and_loads_each_when_it_imports_it(tmp_path):
    (tmp_path / "old.py").write_text(
        """
import sys
from PuzzleLib.Modules import Linear
assert not [name for name in sys.modules if {"minpy", "aurora", "neon", "optree", "symbolic"} & {*name.split(".")}]

import minpy.numpy as np
from minpy.core import grad
assert "puzzle.autodiff.symbolic" not in sys.modules

import aurora.autodiff as ad
from neon.backends import gen_backend

x = ad.Variable("x")
print(Linear(2, 3).numOfParams(), grad(np.square)(2), *ad.Executor([x * x]).run({x: 3}))
print((gen_backend().ones((2, 2))[0] + 4).asnumpyarray())
"""
    )
    command = [sys.executable, "-m", "puzzle.compat", "old.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=environment(), timeout=120)

    assert (result.stdout, result.stderr) == ("9 4.0 9.0\n[[5. 5.]]\n", "")


@everySystem
def test_every_path_can_be_imported_and_is_an_attribute_after_a_bare_import(system):
    root = importlib.import_module(system)
    for path in importlib.import_module(f"puzzle.compat.{system}").PARTS:
        assert eval(path, {system: root}) is importlib.import_module(path)


def test_minpys_numpy_is_ours_and_keeps_its_name():
    import minpy.numpy.random

    assert (minpy.numpy, minpy.numpy.random) == (puzzle.autodiff.numpy, puzzle.autodiff.numpy.random)
    assert minpy.numpy.__spec__.name == "puzzle.autodiff.numpy"


@pytest.mark.parametrize(
    ("statement", "missing"),
    [
        ("from minpy.nn.solver import Solver", "minpy.nn"),
        ("from minpy.core import function", "minpy.core.function"),
        ("import minpy; minpy.set_global_policy('only_numpy')", "minpy.set_global_policy"),
        ("import aurora; aurora.datasets.MNIST", "aurora.datasets"),
        ("from neon.layers import Affine", "neon.layers"),
        ("from neon.backends.nervanagpu import NervanaGPU", "neon.backends.nervanagpu"),
    ],
)
def test_a_missing_name_is_named_with_the_page_to_read(statement, missing):
    with pytest.raises((ImportError, AttributeError), match=f"{missing} is not provided .*; docs/autodiff.md lists"):
        exec(statement)


@everySystem
@pytest.mark.parametrize(
    ("file", "path"), [("{}.py", "{}"), ("{}/__init__.py", "{}"), ("{}/backends/mine.py", "{}.backends.mine")]
)
def test_a_namesake_of_the_users_is_not_shadowed(file, path, system, write):
    write(file.format(system), "owner = 'user'")

    assert importlib.import_module(path.format(system)).owner == "user"
    with pytest.raises(ModuleNotFoundError, match="No module named"):
        importlib.import_module(f"{system}.core")


def test_a_namesake_that_was_imported_first_stays(write):
    write("aurora/__init__.py")
    write("aurora/nn.py", "owner = 'user'")
    import aurora

    with oldSystems():
        import aurora.nn

        assert aurora.nn.owner == "user"


@everySystem
@pytest.mark.parametrize("isTheOriginal", [False, True])
def test_neither_the_original_nor_a_folder_of_data_is_in_the_way(isTheOriginal, system, write):
    for name in ("__init__.py", LANDMARKS[system]) if isTheOriginal else ("runs/weights.bin",):
        write(f"{system}/{name}", "raise ImportError('its back end is gone')")

    assert type(importlib.import_module(system)).__module__ == "puzzle.compat.part"
