"""`python -m puzzle.compat`."""

import json
import subprocess
import sys

import pytest

from tests.helpers import environment

REPORTER = """
import json, sys
from PuzzleLib.Modules import Linear
print(json.dumps([__name__, __file__, sys.argv[1:], sys.path, Linear(2, 3).numOfParams()]))
"""


@pytest.fixture
def launch(tmp_path):
    def run(*args, flags=(), **files):
        (tmp_path / "app").mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / "app" / f"{name}.py").write_text(text)
        command = [sys.executable, *flags, "-m", "puzzle.compat", *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=environment(), timeout=120)

    return run


@pytest.mark.parametrize(("program", "home"), [(["app/train.py"], "app"), (["-m", "app.train"], "")])
def test_a_program_runs_as_under_python_and_gets_all_later_arguments(program, home, launch, tmp_path):
    args = ["-m", "--help", "two words", "--", "3"]
    name, file, argv, path, size = json.loads(launch(*program, *args, train=REPORTER).stdout)

    assert (name, file, argv, size) == ("__main__", str(tmp_path / "app/train.py"), args, 9)
    assert path[0] == str(tmp_path / home)


def test_a_safe_path_stays_as_it_is(launch, tmp_path):
    path = json.loads(launch("app/train.py", flags=["-P"], train=REPORTER).stdout)[3]

    assert not [entry for entry in path if entry.startswith(str(tmp_path))]


@pytest.mark.parametrize(("code", "status", "said"), [("raise SystemExit(7)", 7, ""), ("1 / 0", 1, "ZeroDivision")])
def test_the_programs_exit_code_is_passed_on(code, status, said, launch):
    result = launch("app/train.py", train=code)

    assert result.returncode == status
    assert said in result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "name a script to run"),
        (["lost.py"], "there is no file 'lost.py'"),
        (["-m", "lost"], "there is no module 'lost'"),
        (["-m", "lost.train"], "there is no module 'lost.train'"),
    ],
)
def test_a_missing_program_is_a_usage_error(args, message, launch):
    result = launch(*args)

    assert result.returncode == 2
    assert result.stderr.endswith(f"error: {message}\n")


def test_a_package_that_lacks_a_dependency_is_not_called_missing(launch):
    assert "No module named 'lost'" in launch("-m", "app.train", __init__="import lost", train="").stderr


def test_a_script_that_installs_the_names_itself_can_spawn_children(launch):
    script = """
import multiprocessing, puzzle.compat
puzzle.compat.install()
from PuzzleLib.Modules import Linear

def work():
    print(Linear(2, 3).numOfParams())

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()
    child.join()
"""

    assert launch("app/train.py", train=script).stdout == "9\n"
