"""All that a release made public must still be there, and take the same calls. More may be added."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.released import FROZEN, HERE

RUN_CHECKER = "import runpy; runpy.run_module('tests.released.surface.check', run_name='__main__')"


def breachesAfter(change, listing=FROZEN / "surface.txt"):
    """`change` is code that alters the package, in the checker's process alone."""
    code = f"import argparse, sys, puzzle, puzzle.compat\n{textwrap.dedent(change)}\n{RUN_CHECKER}"
    command, environment = [sys.executable, "-c", code, listing], os.environ | {"PUZZLE_DEVICE": "cpu"}
    done = subprocess.run(command, cwd=HERE.parent.parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("listing", sorted(HERE.glob("*/surface.txt")), ids=lambda path: path.parent.name)
def test_the_released_surface_is_kept(listing):
    breaches = breachesAfter("", listing)

    assert not breaches, "\n".join(breaches)


# Each fault with the start of a line that must report it.
FAULTS = {
    "renamed argument": (
        "puzzle.modules.Module.updateParams = lambda self, rate: None",
        "puzzle.modules:Module.updateParams: the argument 'learnRate' is gone, renamed or moved",
    ),
    "renamed argument in one subclass": (
        "puzzle.modules.Gelu.freeze = lambda self, on=True: None",
        "puzzle.modules:Gelu.freeze: the argument 'frozen' is gone, renamed or moved",
    ),
    "shifted argument": (
        "puzzle.optimizers.StepDecay.__call__ = lambda self, first=0, step=0: 1",
        "puzzle.optimizers:StepDecay.__call__: the argument 'step' is gone, renamed or moved",
    ),
    "argument made keyword-only": (
        "puzzle.checkpoint.build = lambda *, blueprint: None",
        "puzzle.checkpoint:build: the argument 'blueprint' is gone, renamed or moved",
    ),
    "new required argument": (
        "puzzle.datasets.loadDigits = lambda folder: None",
        "puzzle.datasets:loadDigits: the new argument 'folder' has no default",
    ),
    "changed default": (
        "puzzle.gpu = lambda index=1: None",
        "puzzle:gpu: the default of 'index' was 0, and is 1",
    ),
    "dropped re-export": (
        "del puzzle.onnx.ExportError",
        "puzzle.onnx:ExportError: is gone",
    ),
    "name left out of __all__": (
        "puzzle.modules.__all__.remove('Tile')",
        "puzzle.modules:Tile: is no longer in __all__",
    ),
    "name lost to a submodule of PuzzleLib": (
        "puzzle.compat.install(); del sys.modules['PuzzleLib.Modules.Linear'].Gelu",
        "PuzzleLib.Modules.Linear:Gelu: is gone",
    ),
    "lost base": (
        "puzzle.errors.DivergenceError.__bases__ = (puzzle.errors.PuzzleError,)",
        "puzzle.errors:DivergenceError: is no longer a subclass of puzzle.errors:HandlerError",
    ),
    "lost instance attribute": (
        "puzzle.optimizers.WarmUp = type('WarmUp', (), {'__init__': lambda self, steps, then=None: None})",
        "puzzle.optimizers:WarmUp.steps: is gone",
    ),
    "lost operator": (
        "puzzle.autodiff.Array.__invert__ = None",
        "puzzle.autodiff:Array.__invert__: is gone",
    ),
    "renamed flag": (
        "add = argparse.ArgumentParser.add_argument\n"
        "argparse.ArgumentParser.add_argument = "
        "lambda self, flag, *more, **options: add(self, flag.replace('--draw', '--plot'), *more, **options)",
        "flag puzzle/show/--draw: is gone",
    ),
}


@pytest.fixture(scope="module")
def breachesOfAllFaults():
    return breachesAfter("\n".join(change for change, _ in FAULTS.values()))


@pytest.mark.parametrize("fault", FAULTS)
def test_the_checker_reports(fault, breachesOfAllFaults):
    assert any(line.startswith(FAULTS[fault][1]) for line in breachesOfAllFaults), breachesOfAllFaults


def test_the_checker_lets_additions_and_allowed_changes_in():
    change = """
        Module = puzzle.modules.Module
        puzzle.modules.Novel = type("Novel", (Module,), {})
        puzzle.modules.__all__.append("Novel")
        Module.novelMethod = lambda self, data: data
        Module.updateParams = lambda self, learnRate=0.1, decay=0.0, *, clip=None: None
        Module.save = lambda self, hdf=None, varlinks=None, name=None, compress=None, assumeUniqueNames=False, \\
            withBlueprint=True, isRoot=True: None
        puzzle.modules.Tile.__module__ = "puzzle.elsewhere"
        puzzle.optimizers.WarmUp.__init__ = lambda self, steps, then=None: None
        puzzle.optimizers.WarmUp.steps = puzzle.optimizers.WarmUp.then = property(lambda self: 1)
        puzzle.compat.install()
        sys.modules["PuzzleLib.Modules"].Gelu = type("Gelu", (puzzle.modules.Gelu,), {})
    """

    assert breachesAfter(change) == []
