"""The nets of the stored files, and what the checkpoint tests share."""

import contextlib
import io
from pathlib import Path

import h5py
import numpy as np

from puzzle import modules as m
from puzzle.containers import Graph
from puzzle.cost import MSE
from tests.helpers import chain, flat, side

HERE = Path(__file__).parent


def mlp():
    return chain(m.Linear(8, 16), m.Activation("relu"), m.Linear(16, 12), m.Activation("tanh"), m.Linear(12, 3))


def convnet():
    first = m.Conv2D(3, 6, 3, pad=1, name="conv1"), m.BatchNorm2D(6, name="bn1"), m.Activation("relu"), m.MaxPool2D()
    second = m.Conv2D(6, 8, (3, 2), useBias=False, name="conv2"), m.BatchNorm2D(8, epsilon=1e-3, name="bn2")
    pooling = m.Activation("leakyRelu", args=(0.2,)), m.AvgPool2D(2, 2, 1), m.Flatten()
    return chain(*first, *second, *pooling, m.Linear(72, 5, name="fc"), m.SoftMax(), name="convnet")


def nested():
    left = m.Linear(9, 5, name="left1"), m.Activation("sigmoid", name="leftAct"), m.Linear(5, 3, name="left2")
    right = m.Linear(9, 6, useBias=False, name="right1"), m.Activation("elu", name="rightAct")
    branches = side(chain(*left, name="left"), chain(*right, name="right"), name="branches")
    start = m.Linear(7, 9, name="stem"), m.Replicate(2, name="fork")
    return chain(*start, branches, m.Concat(1, name="join"), m.Linear(9, 2, name="head"), name="nested")


def graph():
    inA, inB = m.Linear(10, 9, name="inA").node(), m.Linear(6, 5, name="inB").node()
    split = m.Split(1, (4, 3, 2), name="split").node(inA)
    act = m.Activation("relu", name="act").node(m.Concat(1, name="mix").node((split, [1, 2]), inB))
    body = chain(m.Linear(10, 4), m.Activation("tanh"), name="body").node(act)
    outputs = [m.Add(name="sum").node((split, 0), body), m.Linear(10, 2, name="aux").node(act)]
    return Graph([inA, inB], outputs, name="graph")


def tied():
    enc, dec = m.Linear(10, 6, name="enc"), m.Linear(6, 10, useBias=False, transpose=True, name="dec")
    mid1, mid2 = m.Linear(6, 6, name="mid1"), m.Linear(6, 6, name="mid2")
    for module, source, name in (mid2, mid1, "W"), (mid2, mid1, "b"), (dec, enc, "W"):
        module.setVar(name, source.getVar(name))
    return chain(enc, m.Activation("tanh"), mid1, m.Activation("softPlus"), mid2, dec, name="tied")


def tagger():
    """Word indices (N, 4) -> (N, 2), through most of what the format can hold."""
    embedder = m.Embedder({"thé": 2, "a": 0, "猫": 1}, 4, 3, name="words")
    rnn = m.RNN(3, 2, layers=2, mode="lstm", direction="bi", getSequences=True, name="lstm")
    reader = chain(embedder, m.SwapAxes(0, 1), rnn, m.RNN(4, 5, mode="gru", name="gru"), name="reader")

    norm = m.BatchNorm(5, name="norm").node()
    split = m.Split(1, (2, 2), name="split").node(m.Slice()[..., 1:].node(norm))
    twins = side(m.Linear(2, 2, name="one"), m.Linear(2, 2, name="other"), name="twins")
    twins.setVar("other.W", twins.getVar("one.W"))
    head = Graph(norm, m.Add().node(twins.node((split, [1, 0]))), name="head")
    return chain(reader, head, name="tagger")


def small(name=None, width=3):
    return chain(m.Linear(2, 5), m.BatchNorm(5), m.Linear(5, width), name=name)


def outputsOf(net, data):
    net.evalMode()
    return flat(net(data))


def step(net, optimizer, data, target):
    net.trainMode()
    optimizer.zeroGradParams()
    net.backward(MSE()(net(data), target, queryError=False), updGrad=False)
    optimizer.update()


def tiesOf(net):
    return sorted(sorted(paths) for paths in net.getVarTable().values() if len(paths) > 1)


def contentsOf(image):
    """Each key of a file, with its values, or None for a group."""
    with h5py.File(io.BytesIO(image)) as file:
        keys = []
        file.visit(keys.append)
        return {key: np.asarray(file[key][()]) if isinstance(file[key], h5py.Dataset) else None for key in keys}


def edited(image, changes):
    """A file with some datasets replaced, or removed if given as None."""
    stream = io.BytesIO(image)
    with h5py.File(stream, "r+") as file:
        for key, value in changes.items():
            with contextlib.suppress(KeyError):
                del file[key]
            if value is not None:
                file[key] = value
    return stream.getvalue()
