"""The time that `gradientCheck` takes on a net of ten million parameters."""

import time

import numpy as np

import puzzle
from benchmarks.nets import chain
from puzzle.cost import CrossEntropy
from puzzle.modules import Activation, BatchNorm2D, Conv2D, Dropout, Flatten, Linear, MaxPool2D, relu

if __name__ == "__main__":
    puzzle.seed(0)
    net = chain(
        *(Conv2D(3, 32, 3, pad=1), BatchNorm2D(32), Activation(relu), MaxPool2D(), Flatten()),
        *(Linear(8192, 1250), Activation(relu), Dropout(), Linear(1250, 10)),
    )
    start = time.perf_counter()
    report = puzzle.gradientCheck(net, np.random.randn(4, 3, 32, 32), np.arange(4), CrossEntropy())
    print(report, f"{net.numOfParams():,} parameters in {time.perf_counter() - start:.1f} s", sep="\n")
