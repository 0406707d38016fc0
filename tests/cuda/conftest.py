"""These tests need a GPU: the stand-in of `make test-cuda`, or a real one with `make test-gpu`."""

import sys

import pytest

import puzzle

STANDS_IN = "tests.cuda.stand_in.plugin" in sys.modules

if puzzle.currentDevice() is puzzle.cpu():
    collect_ignore_glob = ["test_*.py", "stand_in"]
elif not STANDS_IN:
    collect_ignore_glob = ["test_compilation.py", "test_stand_in.py"]


@pytest.fixture
def events():
    """The stand-in's counts of waits, launches and library calls, from zero."""
    if not STANDS_IN:
        pytest.skip("only the stand-in can tell")
    from tests.cuda.stand_in import machine

    machine.events.clear()
    return machine.events
