"""The command that docs/onnx.md gives for OpenVINO, in an environment of its own."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.models.resnet import residual
from tests.helpers import ROOT, assertClose, chain, environment, normal

INFERENCE = """
import numpy, openvino
model = openvino.Core().compile_model("model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
numpy.save("output.npy", model({"input": numpy.load("input.npy")})["output"])
"""


@pytest.mark.slow
def test_the_converted_model_gives_the_nets_outputs(rng, tmp_path):
    def run(program, *args):
        settings = environment(PYTHONPATH=None, OPENVINO_TELEMETRY_OPTOUT=1)
        subprocess.run([programs / program, *args], cwd=tmp_path, env=settings, check=True, timeout=900)

    block = residual(chain(m.Conv2D(8, 8, 3, pad=1), m.BatchNorm2D(8)), None)
    net = chain(m.Conv2D(3, 8, 3), m.MaxPool2D(), block, m.AvgPool2D(3, 2, 1), m.GlobalAvgPool(), m.Linear(8, 10))
    net(normal(rng, 4, 3, 32, 32))  # So that the batch norm has statistics.
    puzzle.onnx.export(net, ("n", 3, "h", "w"), tmp_path / "model.onnx")
    np.save(tmp_path / "input.npy", images := normal(rng, 5, 3, 45, 60))

    programs = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    # Its only other dependency is the package that sends its telemetry, and it works without that.
    run("pip", "install", "--quiet", "--no-deps", "openvino", "numpy", "packaging")
    (command,) = re.findall(r"^ovc .*", (ROOT / "docs/onnx.md").read_text(encoding="utf-8"), re.MULTILINE)
    run(*shlex.split(command, comments=True))
    run("python", "-c", INFERENCE)

    assertClose(np.load(tmp_path / "output.npy"), net.predict(images), 1e-4)
