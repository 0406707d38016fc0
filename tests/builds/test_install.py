"""The package, installed outside the checkout."""

import subprocess
import sys

import pytest

from tests.cli.test_cli import accuracyIn
from tests.helpers import ROOT, environment

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_on_the_tuned_path(origin, tmp_path):
    def run(*command):
        settings = environment(PYTHONPATH=None, PUZZLE_CACHE_DIR=tmp_path / "cache")
        return subprocess.check_output(command, cwd=tmp_path, env=settings, text=True)

    requirement = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (requirement,) = tmp_path.glob("dist/*-py3-none-any.whl")
    run(sys.executable, "-m", "venv", "venv")
    run(tmp_path / "venv/bin/pip", "install", "--quiet", requirement)

    assert accuracyIn(run(tmp_path / "venv/bin/puzzle", "demo")) >= 97
    assert run(tmp_path / "venv/bin/puzzle", "info").split()[-1] == "on"
    assert list(tmp_path.glob("venv/lib/*/site-packages/puzzle/datasets/data/NOTICE.md"))
