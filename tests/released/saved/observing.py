"""What a net holds and computes, as NumPy arrays by name. The writer stores it, and the tests compare it."""

import numpy as np

import puzzle
from puzzle import modules as m
from puzzle.gpuarray import to_gpu
from tests.released.saved.nets import modulesIn

BATCH_NORMS = (m.BatchNorm, m.BatchNorm1D, m.BatchNorm2D, m.BatchNorm3D)


def asList(item):
    return item if isinstance(item, list) else [item]


def onDevice(arrays):
    return [to_gpu(array) for array in arrays] if len(arrays) > 1 else to_gpu(arrays[0])


def numbered(prefix, arrays):
    return {f"{prefix} {number}": array.get() for number, array in enumerate(asList(arrays)) if array is not None}


def withPrefix(prefix, arrays):
    return {f"{prefix}/{key}": array for key, array in arrays.items()}


def stored(path, prefix):
    """The arrays that `withPrefix` named, from a file."""
    with np.load(path) as file:
        return {key.removeprefix(f"{prefix}/"): file[key] for key in file if key.startswith(f"{prefix}/")}


def variablesOf(net):
    """Each is named by all its paths, so a tie that is lost or made changes the names."""
    return {" = ".join(sorted(paths)): var for var, paths in net.getVarTable().items()}


def statisticsOf(net):
    statistics = {}
    for number, norm in enumerate(module for module in modulesIn(net) if isinstance(module, BATCH_NORMS)):
        values = {"mean": norm.mean.get(), "var": norm.var.get(), "batches": np.array(norm.numOfProps)}
        statistics |= {f"{key} of norm {number}": value for key, value in values.items()}
    return statistics


def stateOf(net):
    return {name: var.data.get() for name, var in variablesOf(net).items()} | statisticsOf(net)


def gradientOf(var):
    return np.zeros(var.data.shape, np.float32) if var.grad is None else var.grad.get()


def evaluation(net, inputs):
    net.evalMode()
    return numbered("output", net(onDevice(inputs)))


def trainingPass(net, inputs, outputGradients):
    puzzle.seed(1)
    net.trainMode()
    net.zeroGradParams()
    seen = numbered("output", net(onDevice(inputs)))
    net.backward(onDevice(outputGradients))
    seen |= {f"gradient of {name}": gradientOf(var) for name, var in variablesOf(net).items()}
    return seen | numbered("gradient of input", net.grad) | statisticsOf(net)
