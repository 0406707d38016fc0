"""Finds the parts of a step that run in NumPy rather than in a tuned kernel."""

import sys

import pytest

from puzzle.core import settings
from puzzle.core.access import readable
from puzzle.core.devices import CPU, currentDevice
from puzzle.kernels import layout
from puzzle.kernels.dispatch import tunedPathIsOn


def numpyCallersIn(step):
    """The functions that take an array's values on its second run. A portable kernel goes by its own name."""
    if currentDevice() is not CPU or not tunedPathIsOn():
        pytest.skip("only the CPU's tuned kernels work without taking an array's values")
    callers = set()

    def watch(frame, event, _):
        """A single number for each map is too little to matter."""
        if event == "call" and frame.f_code is readable.__code__ and frame.f_locals["array"].shape[-2:] != (1, 1):
            caller = frame.f_back
            while caller.f_code.co_name in ("writable", "<listcomp>"):
                caller = caller.f_back
            isPortable = caller.f_code.co_qualname == "portable.<locals>.run"
            callers.add(caller.f_locals["function"].__name__ if isPortable else caller.f_code.co_qualname)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "FEWEST_MOVED", 1)  # NumPy gets small copies and sums, and in tests all are small.
        patch.setattr(settings, "replay", False)
        step()
        sys.setprofile(watch)
        try:
            step()
        finally:
            sys.setprofile(None)
    return callers
