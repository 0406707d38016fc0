"""The nets of the frozen files. Between them they have every module class, with options that are not the defaults."""

import numpy as np

import puzzle
import puzzle.autodiff.numpy as anp
from puzzle import modules as m
from puzzle.autodiff import Lambda
from puzzle.containers import Container, Graph, Parallel, Sequential
from puzzle.gpuarray import to_gpu


@puzzle.register("released.exchange")
def exchange(items, modules):
    return items[::-1]


@puzzle.register("released.reverse")
def reverse(shapes):
    return shapes[::-1]


@puzzle.register("released.ripple")
def ripple(x):
    return x + anp.sin(x) / 2


class UsersGain(m.Module):
    """y = x * gain + offset, as a user writes a layer: with a variable, an attribute and the three passes."""

    def __init__(self, size, name=None):
        super().__init__(name)
        self.setVar("gain", puzzle.Variable(to_gpu(np.ones(size, np.float32))))
        self.setAttr("offset", to_gpu(np.random.normal(size=size).astype(np.float32)))

    def updateData(self, data):
        self.data = to_gpu(data.get() * self.gain.get() + self.offset.get())

    def updateGrad(self, grad):
        self.grad = to_gpu(grad.get() * self.gain.get())

    def accGradParams(self, grad, scale=1.0, momentum=0.0):
        total = self.getVar("gain").grad
        total.set(momentum * total.get() + scale * (self.inData.get() * grad.get()).sum(0))


class UsersWrapper(Container):
    """A container as a user writes one, which hands both passes to its child."""

    def __init__(self, size, name=None):
        super().__init__(name)
        self.append(m.Linear(size, size, name="inner"))

    def updateData(self, data):
        self.data = self["inner"](data)

    def backward(self, grad, updParamGrads=True, updGrad=True, scale=1.0, momentum=0.0):
        self["inner"].backward(grad, updParamGrads, updGrad, scale, momentum)
        self.grad = self["inner"].grad


def filled(container, *children):
    container.extend(children)
    return container


def chain(*children, name=None):
    return filled(Sequential(name), *children)


def fork(*branches):
    return m.Replicate(len(branches)), filled(Parallel(), *branches)


def squash():
    """Between a bias and a norm, which would otherwise leave that bias a gradient of nothing but rounding."""
    return m.Activation("tanh")


def vectors():
    encode, decode = m.Linear(6, 8, name="encode"), m.Linear(8, 6, useBias=False, transpose=True, name="decode")
    decode.setVar("W", encode.getVar("W"))
    activations = [m.Activation(kind) for kind in ("sigmoid", "tanh", "relu", "softPlus")]
    activations += [m.Activation("leakyRelu", args=(0.2,)), m.Activation("elu", args=(0.7,))]
    activations += [m.Activation("clip", args=(-0.5, 0.8)), m.Activation("tanh", slc=slice(3, 20))]
    return chain(
        encode,
        squash(),
        m.BatchNorm(8, epsilon=1e-2, initFactor=0.8, minFactor=0.05, name="norm"),
        *fork(*activations, m.Gelu(), m.SiLU(), m.PRelu(8, sharedMaps=True), Lambda(ripple)),
        m.Add(),
        m.MulAddConst(0.2, -0.3),
        m.Dropout(0.25, slicing=slice(2, 30)),
        m.NoiseInjector("mul", "gaussian", (1.0, 0.1)),
        m.Penalty("l2", 0.3),
        decode,
        m.Cast("float32", "float64"),
        m.Cast("float64", "float32"),
        UsersGain(6),
        UsersWrapper(6),
        m.SoftMax(),
        name="vectors",
    )


def lines():
    return chain(
        m.Pad1D((2, 1), "reflect"),
        m.Conv1D(4, 6, 3, stride=2, pad=1, dilation=2, groups=2),
        squash(),
        m.BatchNorm1D(6, epsilon=1e-3, minFactor=0.3),
        m.Deconv1D(6, 4, 3, stride=2, pad=1, postpad=1, groups=2),
        *fork(m.MaxPool1D(3, 2, 1), m.AvgPool1D(3, 2, 1, includePad=False)),
        m.Mul(),
        m.KMaxPool(3, 2),
        m.GroupLinear(4, 3, 5, transpW=True),
        m.Tile(1, 2),
        m.GroupNorm(2, 8, epsilon=1e-2),
        m.Sum(1, useWeights=False),
    )


def images():
    pool = m.MaxPool2D((3, 2), (3, 2), (1, 0))
    norms = m.CrossMapLRN(3, 0.5, 0.6, 1.5), m.MapLRN(3, 0.4, 0.7, 1.2), m.LCN(3, 0.6, 0.8, 1.1, includePad=False)
    return chain(
        m.Pad2D((1, 0, 0, 2), fillValue=0.3),
        m.Conv2D(3, 4, (3, 2), stride=(1, 2), pad=(1, 0), useBias=False),
        m.BatchNorm2D(4, epsilon=1e-3, minFactor=0.4),
        m.PRelu(4),
        *fork(*norms, m.SubtractMean(3, includePad=False), m.AvgPool2D(3, 1, (1, 0), includePad=False)),
        m.DepthConcat(),
        m.Conv2D(20, 4, 3, pad=2, dilation=2, groups=2),
        pool,
        squash(),
        m.InstanceNorm2D(4, epsilon=1e-2),
        m.MaxUnpool2D(pool),
        m.Deconv2D(4, 3, (2, 3), stride=(1, 2), pad=(0, 1), postpad=(0, 1)),
        m.Dropout2D(0.3),
        m.Upsample2D(3, "linear"),
        m.Slice()[:, :, 1::4, ::-5],
        m.Flatten(),
        name="images",
    )


def volumes():
    return chain(
        m.Conv3D(2, 4, (2, 3, 2), stride=(1, 1, 2), pad=(1, 1, 0)),
        squash(),
        m.BatchNorm3D(4, epsilon=1e-2, affine=False),
        *fork(m.MaxPool3D(3, 2, 1), m.AvgPool3D(3, 2, 1, includePad=False)),
        m.Concat(1),
        m.Deconv3D(8, 2, 2, stride=2, pad=1, dilation=2, postpad=1),
        m.Upsample3D(3),
        m.MoveAxis(4, 1),
        m.GlobalAvgPool(keepdims=True),
        name="volumes",
    )


def sentences():
    return chain(
        m.Embedder({"thé": 2, "a": 0, "猫": 1, "b": 3}, 5, 4, name="words"),
        m.MultiHeadAttention(4, 2, causal=True, dropout=0.2),
        m.LayerNorm(4, epsilon=1e-2),
        m.SwapAxes(0, 1),
        m.RNN(4, 3, layers=2, mode="lstm", direction="bi", dropout=0.2, getSequences=True),
        m.RNN(6, 4, mode="gru", getSequences=True),
        *fork(m.RNN(4, 3, mode="tanh", direction="bi"), m.RNN(4, 2, mode="relu")),
        m.ToList(),
        m.Concat(1),
        name="sentences",
    )


def wired():
    """A graph of two inputs and two outputs, with slots, a nested container and a tie."""
    picture, code = m.Identity(name="picture").node(), m.Linear(4, 11, name="code").node()
    parts = m.Split(1, (6, 2, 3), name="parts").node(code)
    theta = chain(m.Select(0), m.Reshape((0, 2, 3)), name="theta").node((parts, 0))
    warped = m.SpatialTf((2, 3, 4), name="warp").node(picture, theta)
    turned = m.Transpose((0, 2, 3, 1), name="turn").node(warped)
    weighted = m.Sum(1, name="weigh").node(turned, (parts, 2))

    one, other = m.Linear(2, 2, name="one"), m.Linear(2, 2, name="other")
    other.setVar("W", one.getVar("W"))
    glue = m.Glue(None, exchange, exchange, reverse, reverse)
    twins = chain(glue, m.Select(1), one, m.Activation("tanh"), other, name="twins").node((parts, [1, 2]))
    return Graph([picture, code], [weighted, twins], name="wired")


NETS = {build.__name__: build for build in (vectors, lines, images, volumes, sentences, wired)}
AS_SAFETENSORS = ("lines", "wired")  # One has statistics, and the other a tie.


def modulesIn(net):
    yield net
    for child in net.modules.values() if isinstance(net, Container) else ():
        yield from modulesIn(child)
