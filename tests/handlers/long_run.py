"""A run with all that makes resuming hard: `python -m tests.handlers.long_run CHECKPOINT [STEP SIGNAL]`.

It prints the number of each step as it ends, and at last a digest of its state. After STEP it sends itself SIGNAL.
"""

import hashlib
import pickle
import signal
import sys

import numpy as np

import puzzle
from puzzle import modules as m
from puzzle.cost import CrossEntropy
from puzzle.handlers import Trainer
from puzzle.optimizers import Adam
from tests.helpers import chain, stateOf

EPOCHS, STEPS, EVERY = 6, 6 * 13, 4


def data(count=100):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=count)
    return (rng.normal(size=(count, 2, 8, 8)) + labels[:, None, None, None]).astype(np.float32), labels


def trainerOf(seed=1, optimizer=None, **options):
    puzzle.seed(seed)
    convolution = [m.Conv2D(2, 8, 3), m.BatchNorm2D(8), m.Activation(m.relu), m.MaxPool2D(), m.Flatten()]
    net = chain(*convolution, m.Dropout(0.3), m.Linear(72, 3))
    (optimizer := optimizer or Adam(0.01)).setupOn(net)
    return Trainer(net, CrossEntropy(), optimizer, **{"batchsize": 8, **options})


def outcomeOf(trainer):
    history = {name: values for name, values in trainer.history.items() if name != "seconds"}
    states = [np.array(array).tobytes() for state in trainer.optimizer.states.values() for array in state.values()]
    return stateOf(trainer.module), states, history, trainer.history.bestEpoch, trainer.optimizer.t, trainer.lossScale


def main(checkpoint, step=None, name=None, comm=None):
    def report(trainer):
        if not trainer.comm.rank:
            print(trainer.optimizer.t, flush=True)
        if str(trainer.optimizer.t) == step and trainer.comm.rank == trainer.comm.size - 1:
            signal.raise_signal(getattr(signal, name))

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits it as ignored.
    trainer = trainerOf(onBatchFinish=report, comm=comm)
    options = {"schedule": "cosine", "keepBest": True, "checkpoint": checkpoint, "checkpointEvery": EVERY}
    trainer.fit(*data(), EPOCHS, validation=data(30), **options)
    if not trainer.comm.rank:
        print(hashlib.sha256(pickle.dumps(outcomeOf(trainer))).hexdigest(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
