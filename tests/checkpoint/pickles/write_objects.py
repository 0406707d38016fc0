"""Run under 0.1.0, this wrote the pickle beside it: objects of every kind that have been used, and what they give."""

import gzip
import pickle
from pathlib import Path

import numpy as np

import puzzle
from puzzle import cost, optimizers
from puzzle import modules as m
from puzzle.autodiff.optree import Backend
from puzzle.containers import Sequential
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.statistics import confusion
from tests.released.saved.nets import NETS
from tests.released.saved.observing import evaluation, trainingPass
from tests.released.saved.write import inputsFor, normal

FILE = Path(__file__).with_name("objects.pickle.gz")
OPTIMIZERS = ["SGD", "MomentumSGD", "NesterovSGD", "Adam", "AdamW", "AdaGrad", "AdaDelta", "RMSProp", "RMSPropGraves"]
X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)
LABELS = np.arange(8, dtype=np.int32) % 3
TARGETS = {"Abs": 3 * X, "MSE": X**2, "SmoothL1": X**2, "CrossEntropy": LABELS, "SVM": LABELS, "BCE": np.abs(X).round()}


def passes(net, inputs):
    gradients = [np.ones_like(output) for output in evaluation(net, inputs).values()]
    return list(trainingPass(net, inputs, gradients).values())


def steps(net, optimizer):
    Trainer(net, cost.CrossEntropy(), optimizer, batchsize=4).train(X, LABELS, random=False)
    return [variable.data.get() for variable in net.getVarTable()]


def scores(scorer, target):
    error, gradient = scorer(to_gpu(X), to_gpu(target))
    return [error, gradient.get(), scorer.getMeanError()]


def report(value):
    return [np.frombuffer(str(value).encode(), np.uint8)]


def squares(tensor):
    tensor[:] = tensor * tensor
    return [tensor.get()]


def objects():
    for name, build in NETS.items():
        yield name, passes, (build(), inputsFor(name))
    for name in (*OPTIMIZERS, "SMORMS3"):
        for together in (False, True):
            net, optimizer = Sequential().append(m.Linear(3, 3)), getattr(optimizers, name)()
            optimizer.addHook(optimizers.WeightDecay(0.01))
            optimizer.setupOn(net, useGlobalState=together)
            yield f"{name}, {together}", steps, (net, optimizer)
    for name, target in TARGETS.items():
        yield name, scores, (getattr(cost, name)(), target)
    yield "tensor", squares, (Backend().array(X),)
    yield "confusion", report, (confusion(LABELS, LABELS[::-1]),)
    yield "check", report, (puzzle.gradientCheck(m.Linear(3, 3), X, normal((8, 3)), cost.MSE()),)
    yield "profile", report, (puzzle.profile(m.Linear(3, 3), X),)


if __name__ == "__main__":
    puzzle.seed(0)
    stored = {}
    for name, use, arguments in objects():
        use(*arguments)
        pickled = pickle.dumps(arguments)
        stored[name] = use.__name__, pickled, [np.asarray(x).tolist() for x in use(*pickle.loads(pickled))]
    FILE.write_bytes(gzip.compress(pickle.dumps(stored)))
