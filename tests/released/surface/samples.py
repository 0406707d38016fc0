"""An instance of each class, since only an instance shows the attributes that its constructor sets."""

import functools
import inspect
import tempfile
from pathlib import Path

import numpy as np

import puzzle
from puzzle import autodiff, cost, datasets, distributed, handlers, kernels, optimizers
from puzzle import modules as m
from puzzle.autodiff import optree, symbolic
from puzzle.gpuarray import zeros
from tests.released.saved.nets import NETS, modulesIn

RETURNED = {
    "summary": lambda: m.Linear(2, 2).summary((1, 2)),
    "elementwise": lambda: kernels.elementwise(lambda x: x + 1),
}


def imageFolder():
    with tempfile.TemporaryDirectory() as root:
        Path(root, "cats").mkdir()
        Path(root, "cats/pixel.pgm").write_bytes(b"P5 1 1 255 x")
        return datasets.ImageFolder(root)


def withArguments():
    net, optimizer, data, backend = m.Linear(2, 2), optimizers.SGD(), np.ones((4, 2), np.float32), optree.Backend()
    optimizer.setupOn(net)
    variable, parameter = symbolic.Variable("x"), symbolic.Parameter("w", data)
    report, profile = puzzle.gradientCheck(net, data, data, cost.MSE()), puzzle.profile(net, data, rounds=1)
    return [
        *(module for build in NETS.values() for module in modulesIn(build())),
        m.Identity().node(),
        puzzle.Variable(zeros(2)),
        zeros(2),
        report,
        report.rows[0],
        profile,
        profile.layers[0],
        puzzle.statistics.confusion(np.array([0, 1]), np.array([0, 1])),
        distributed.NodeInfo(distributed.world()),
        autodiff.cpu(),
        cost.CTC(0),
        *(kind(1) for kind in (optimizers.ClipGradNorm, optimizers.WeightDecay)),
        *(kind(2) for kind in (optimizers.CosineDecay, optimizers.StepDecay, optimizers.WarmUp)),
        handlers.Handler(net),
        handlers.Calculator(net),
        handlers.Validator(net, cost.MSE()),
        handlers.Trainer(net, cost.MSE(), optimizer),
        imageFolder(),
        datasets.Serial(data),
        datasets.Merger([data]),
        autodiff.Function(net, {"x": (4, 2)}),
        autodiff.LambdaCost(lambda pred, target: (pred - target).sum()),
        backend,
        backend.array(data),
        optree.Autodiff(backend.array(data) * 2, backend),
        variable,
        parameter,
        variable + parameter,
        symbolic.Executor([variable]),
        *(kind(symbolic.reduce_sum(parameter), [parameter]) for kind in (symbolic.SGD, symbolic.Adam)),
    ]


@functools.cache
def samplesByClass():
    return {type(sample): sample for sample in reversed(withArguments())}


def needsNoArguments(cls):
    try:
        inspect.signature(cls).bind()
    except (TypeError, ValueError):
        return False
    return True


@functools.cache
def sampleOf(cls):
    """Failing one of the class itself, one of its nearest base that has any; or None."""
    for base in cls.__mro__[:-1]:
        if base in samplesByClass():
            return samplesByClass()[base]
        if needsNoArguments(base):
            return base()
    return None
