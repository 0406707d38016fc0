"""Rules for activations, and for other modules that keep their input's shape."""

import math

import numpy as np

from puzzle import modules as m
from puzzle.onnx.arranging import sliceAlong
from puzzle.onnx.builder import Builder, Tensor, Value

OPERATORS = {
    m.sigmoid: "Sigmoid",
    m.tanh: "Tanh",
    m.relu: "Relu",
    m.leakyRelu: "LeakyRelu",
    m.elu: "Elu",
    m.softPlus: "Softplus",
    m.clip: "Clip",
}


def unchanged(graph: Builder, module: m.Module, x: Tensor) -> Value:
    return x


def activation(graph: Builder, module: m.Activation, x: Tensor) -> Value:
    def applied(values: Value) -> str:
        kind, args = OPERATORS[module.activation], module.actArgs
        if module.activation in (m.leakyRelu, m.elu):
            return graph.op(kind, values, alpha=float(args[0]))
        return graph.op(kind, values, *args)

    if module.slc is None:
        return applied(x)
    flat = graph.reshape(x, [-1])
    places = sliceAlong(graph, graph.countTo(graph.op("Size", x)), 0, module.slc)
    return graph.reshapeLike(graph.op("ScatterElements", flat, places, applied(graph.op("Gather", flat, places))), x)


def gelu(graph: Builder, module: m.Gelu, x: Tensor) -> Value:
    """In the order of operators that runtimes recognise and fuse."""
    gate = graph.op("Add", graph.op("Erf", graph.op("Div", x, math.sqrt(2))), 1)
    return graph.op("Mul", graph.op("Mul", x, gate), 0.5)


def siLU(graph: Builder, module: m.SiLU, x: Tensor) -> Value:
    return graph.op("Mul", x, graph.op("Sigmoid", x))


def pRelu(graph: Builder, module: m.PRelu, x: Tensor) -> Value:
    return graph.op("PRelu", x, graph.weight(module, "slopes", [-1, *[1] * (x.ndim - 2)]))


def softMax(graph: Builder, module: m.SoftMax, x: Tensor) -> Value:
    return graph.op("Softmax", x, axis=1)


def mulAddConst(graph: Builder, module: m.MulAddConst, x: Tensor) -> Value:
    scaled = x if module.a == 1 else graph.op("Mul", x, module.a)
    return scaled if module.b == 0 else graph.op("Add", scaled, module.b)


def cast(graph: Builder, module: m.Cast, x: Tensor) -> Value:
    """The model is float32 throughout, so all that is left of a cast is its rounding."""
    if module.outtype != m.DataType.float16 or module.intype == module.outtype:
        return x
    return graph.op("Cast", graph.op("Cast", x, to=np.float16), to=np.float32)
