"""The classic benchmark: a VGG-16 training step, before and after `optimizeForShape`."""

import argparse

import numpy as np

import puzzle
from puzzle.cost import CrossEntropy
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.models import loadVGG
from puzzle.optimizers import SGD

SHAPE = (16, 3, 224, 224)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, before and after (default: 5)")
    steps = parser.parse_args().steps

    puzzle.seed(0)
    net, optimizer = loadVGG(None, "16"), SGD()
    optimizer.setupOn(net)
    trainer = Trainer(net, CrossEntropy(maxlabels=1000), optimizer)
    batch = to_gpu(np.random.standard_normal(SHAPE).astype(np.float32)), to_gpu(np.random.randint(1000, size=SHAPE[0]))

    puzzle.timeKernel(trainer.train, batch, looplength=steps, logname="With the fixed rule", normalize=True)
    net.optimizeForShape(SHAPE)
    puzzle.timeKernel(trainer.train, batch, looplength=steps, logname="After optimizeForShape", normalize=True)


if __name__ == "__main__":
    main()
