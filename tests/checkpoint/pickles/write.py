"""Run under 0.1.0, this wrote the pickle beside it: handlers that have run, and what they give next."""

import pickle
from pathlib import Path

import numpy as np

import puzzle
from puzzle import modules as m
from puzzle.containers import Parallel, Sequential
from puzzle.cost import CrossEntropy
from puzzle.handlers import Calculator, Trainer
from puzzle.optimizers import Adam

FILE = Path(__file__).with_name("handlers.pickle")


def goOn(trainer, calculator, x, y):
    puzzle.seed(1)
    trainer.train(x, y)
    return calculator.calcFromHost(x)


if __name__ == "__main__":
    puzzle.seed(0)
    x, y, fork, net = np.random.randn(24, 2, 6, 6).astype(np.float32), np.arange(24) % 3, Parallel(), Sequential()
    fork.extend([m.BatchNorm2D(3), m.Identity()])
    net.extend([m.Conv2D(2, 3, 3), m.Activation(m.relu), m.MaxPool2D(), m.Replicate(2), fork, m.Add()])
    net.extend([m.Activation(m.relu), m.Dropout(), m.Flatten(), m.Linear(12, 4), m.Activation(m.relu), m.Linear(4, 3)])
    (optimizer := Adam()).setupOn(net)
    state = Trainer(net, CrossEntropy(), optimizer, batchsize=4), Calculator(net), x, y
    goOn(*state)
    FILE.write_bytes(pickle.dumps((pickle.dumps(state), goOn(*state).tolist())))
