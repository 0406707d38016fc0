"""Writes a release's files, and what it computes from them: `python -m tests.released.saved.write FOLDER`."""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np

import puzzle
from puzzle import optimizers
from puzzle.checkpoint import saveSafetensors
from tests.released.saved.nets import AS_SAFETENSORS, NETS, modulesIn
from tests.released.saved.observing import evaluation, onDevice, stateOf, trainingPass, withPrefix
from tests.released.saved.training import HYPERPARAMETERS, STEPS, classifier, fit, regressor, takeSteps

INPUT_SHAPES = {
    "vectors": [(5, 6)],
    "lines": [(3, 4, 11)],
    "images": [(3, 3, 6, 7)],
    "volumes": [(2, 2, 3, 4, 6)],
    "wired": [(3, 2, 4, 5), (3, 4)],
}
STOP_AFTER_BATCHES = 12  # Two epochs of five batches, and two of the third.


def normal(shape):
    return np.random.normal(size=shape).astype(np.float32)


def inputsFor(name):
    if name == "sentences":
        return [np.random.randint(-1, 4, (3, 5)).astype(np.int32)]
    return [normal(shape) for shape in INPUT_SHAPES[name]]


def writeNet(folder, name):
    puzzle.seed(10)
    net = NETS[name]()
    fixed = {var for module in modulesIn(net) if not getattr(module, "affine", True) for var in module.getVarTable()}
    for var in net.getVarTable():  # Biases of zero and scales of one would hide a value that is not loaded.
        if var not in fixed:
            var.data.set(var.data.get() + normal(var.data.shape) / 4)
    for _ in range(3):  # To move the running statistics.
        net(onDevice(inputsFor(name)))
    net.setAttr("epoch", 7)
    net.save(folder / f"{name}.hdf")
    if name in AS_SAFETENSORS:
        saveSafetensors(net, folder / f"{name}.safetensors")

    inputs = inputsFor(name)
    state, outputs = stateOf(net), evaluation(net, inputs)
    gradients = [normal(output.shape) for output in outputs.values()]
    arrays = withPrefix("inputs", dict(enumerate(inputs))) | withPrefix("gradients", dict(enumerate(gradients)))
    arrays |= withPrefix("state", state) | withPrefix("evaluation", outputs)
    np.savez(folder / f"{name}.npz", **arrays, **withPrefix("training", trainingPass(net, inputs, gradients)))


def writeOptimizers(folder):
    puzzle.seed(11)
    batch = {"data": normal((6, 3)), "target": normal((6, 2))}
    arrays = withPrefix("batch", batch)
    for name, layout in itertools.product(HYPERPARAMETERS, ["local", "global"]):
        puzzle.seed(12)
        net, optimizer = regressor(), getattr(optimizers, name)(**HYPERPARAMETERS[name])
        optimizer.setupOn(net, useGlobalState=layout == "global")
        net["head"].freeze()  # Adam's file counts the steps that a variable missed.
        takeSteps(net, optimizer, **batch, count=1)
        net["head"].unfreeze()
        takeSteps(net, optimizer, **batch, count=STEPS - 1)
        if layout == "local":  # The weights are the same with either.
            net.save(folder / f"{name}.net.hdf", compress=None)
        optimizer.save(folder / f"{name}.{layout}.hdf")
        takeSteps(net, optimizer, **batch, count=STEPS)
        arrays |= withPrefix(f"{name}.{layout}", stateOf(net))
    np.savez(folder / "expected.npz", **arrays)


def writeRun(folder):
    """Validation has wrong labels, so learning makes it worse, and the best epoch is one that only the file has."""
    puzzle.seed(13)
    labels, patterns = np.random.randint(0, 3, 37), normal((3, 1, 6, 6))
    samples = {"data": patterns[labels] + normal((37, 1, 6, 6)), "labels": labels}
    samples |= {"heldData": samples["data"][:16], "heldLabels": (labels[:16] + 1) % 3}
    batches = itertools.count(1)

    def stopInTime(trainer):
        if next(batches) == STOP_AFTER_BATCHES:
            trainer.stop()

    puzzle.seed(14)
    fit(classifier(), samples, folder / "stopped.hdf", stopInTime)

    puzzle.seed(14)
    net = classifier()
    with tempfile.TemporaryDirectory() as scratch:  # What is expected comes from a run that was never stopped.
        history, last = fit(net, samples, Path(scratch, "whole.hdf"))
    assert history["bestEpoch"] <= 2, "the best epoch must come before the stop"
    arrays = withPrefix("samples", samples) | withPrefix("history", history)
    np.savez(folder / "expected.npz", **arrays, **withPrefix("last", last), **withPrefix("best", stateOf(net)))


def writeAll(folder):
    for part in ("nets", "optimizers", "run"):
        (folder / part).mkdir(parents=True)  # It fails rather than replace frozen files.
    for name in NETS:
        writeNet(folder / "nets", name)
    writeOptimizers(folder / "optimizers")
    writeRun(folder / "run")


if __name__ == "__main__":
    writeAll(Path(sys.argv[1]))
