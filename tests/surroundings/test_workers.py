"""A terminal sends its signals to a provider's workers too."""

import subprocess
import sys

import pytest

from tests.helpers import environment
from tests.systems import OWN_TERMINAL, STOP_SIGNAL, wineLacks

pytestmark = pytest.mark.cpuOnly

PROGRAM = """
import os, signal, sys, time
import numpy as np
from puzzle.cost import MSE
from puzzle.datasets import Serial
from puzzle.handlers import Trainer
from puzzle.modules import Linear
from puzzle.optimizers import SGD

def signalOnce(batch, threadidx):
    os.makedirs(f"started{threadidx}", exist_ok=True)
    if not threadidx and not os.path.exists("sent"):
        os.mkdir("sent")
        while not os.path.exists("started1"):
            time.sleep(0.02)
        time.sleep(0.3)  # Until the other worker is idle.
        number = int(sys.argv[1])
        if sys.platform == "win32":
            number = signal.CTRL_C_EVENT if number == signal.SIGINT else signal.CTRL_BREAK_EVENT
        os.kill(0, number)
        time.sleep(100)
    return batch

if __name__ == "__main__":
    (optimizer := SGD()).setupOn(net := Linear(1, 1))
    with Serial(np.ones((4, 1), "f"), np.ones((4, 1), "f"), numofthreads=2) as provider:
        provider.addTransformer(signalOnce)
        try:
            Trainer(net, MSE(), optimizer).fit(provider.batches(2), epochs=2, checkpoint=sys.argv[2] or None)
        except BaseException as error:
            print(repr(error), len(list(provider.batches(2))))
"""


@pytest.mark.parametrize(
    ("number", "checkpoint", "stop"),
    [
        (2, "", "KeyboardInterrupt()"),
        (2, "run.hdf", "KeyboardInterrupt()"),
        pytest.param(int(STOP_SIGNAL), "run.hdf", f"SystemExit({128 + STOP_SIGNAL})", marks=wineLacks("Ctrl-Break")),
    ],
)
def test_a_signal_stops_the_run_and_the_provider_works_on(number, checkpoint, stop, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "program.py", str(number), checkpoint]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=environment(), timeout=90, **OWN_TERMINAL
    )

    assert result.stdout == f"{stop} 2\n", result.stderr
    assert "Traceback" not in result.stderr
