"""Ops and modules as a user would write them."""

import numpy as np

from puzzle import Variable
from puzzle.containers import Container, Sequential
from puzzle.kernels import elementwise
from puzzle.modules import Activation, Add, BatchNorm, Dropout, Linear, Module
from puzzle.ops import Op, Spec


class Gain(Op):
    """y = x * w along the last axis, in NumPy. A `fault` puts w's gradient off."""

    fault: float = 1.0

    def forward(self, x, w):
        return x.get() * w.get(), (x.get(), w.get())

    def backward(self, saved, dy, dx, dw):
        x, w = saved
        if dx is not None:
            dx.put(dy.get() * w)
        if dw is not None:
            dw.put(self.fault * (dy.get() * x).sum(axis=0))


@elementwise
def cubeForward(x, factor):
    return factor * x * x * x


@elementwise
def cubeBackward(g, x, factor):
    return 3 * factor * g * x * x


class Cube(Op):
    """On kernels, with a number for an operand."""

    def forward(self, x, factor):
        return cubeForward(x, factor), (x, factor)

    def backward(self, saved, dy, dx, dfactor):
        dx.put(cubeBackward(dy, *saved))


class Halves(Op):
    def infer(self, x):
        return [Spec((x.shape[0], x.shape[1] // 2), x.dtype)] * 2

    def forward(self, x):
        return np.split(x.get(), 2, axis=1), None

    def backward(self, saved, dy, dx):
        dx.put(np.concatenate([half.get() for half in dy], axis=1))


class Scale(Module):
    def __init__(self, size=4, fault=1.0, name=None):
        super().__init__(name)
        self.fault = fault
        self.setVar("W", Variable(np.random.uniform(0.5, 1.5, size).astype(np.float32)))

    def forward(self, x):
        return Gain(self.fault)(x, self.W)


class Cubed(Module):
    def forward(self, x):
        return Cube()(x, 0.1)


class Swapped(Module):
    """One result of an op is used twice, and the other not at all."""

    def forward(self, x):
        _, right = Halves()(x)
        return Join()(right, Cube()(right, 0.1))


class Join(Op):
    def infer(self, a, b):
        return Spec((a.shape[0], a.shape[1] + b.shape[1]), a.dtype)

    def forward(self, a, b):
        return np.concatenate([a.get(), b.get()], axis=1), a.shape[1]

    def backward(self, width, dy, da, db):
        da.put(dy[:, :width])
        db.put(dy[:, width:])


class OldSine(Module):
    """It has the three passes, and keeps its slope in a plain attribute."""

    def updateData(self, data):
        self.slope = np.cos(data.get())
        self.data = np.sin(data.get())

    def updateGrad(self, grad):
        self.grad = grad.get() * self.slope


class Twice(Container):
    def __init__(self, inner=None, name=None):
        super().__init__(name)
        self.append(inner or Sequential([Linear(4, 4), Activation("relu")]))

    def forward(self, x):
        return self["0"](self["0"](x))


class Branching(Container):
    def __init__(self, name=None):
        super().__init__(name)
        self.append(Linear(4, 4, name="up")).append(Linear(4, 4, name="down"))

    def forward(self, x):
        return self["up" if x.get().mean() > 0 else "down"](x)


class Borrowing(Container):
    """It hands an op its own variable, and one of its child's."""

    def __init__(self, name=None):
        super().__init__(name)
        self.append(Scale(name="inner"))
        self.setVar("G", Variable(np.full(4, 0.7, np.float32)))

    def forward(self, x):
        return Gain()(Gain()(self["inner"](x), self["inner"].W), self.G)


class Shifted(Container):
    """It gives its own variable to a child."""

    def __init__(self, name=None):
        super().__init__(name)
        self.append(Sequential([Linear(4, 4)]))
        self.setVar("P", Variable(np.full(4, 0.5, np.float32)))

    def forward(self, x):
        return x * self["0"](self.P)


class Arithmetic(Borrowing):
    """Its chain of operators is fused."""

    def forward(self, x):
        y = x * self.G + 0.5
        return y * y / 4 - x * self["inner"].W


class Residual(Sequential):
    def forward(self, x):
        return Add()([x, super().forward(x)])


class CubedLinear(Linear):
    def forward(self, x):
        return Cube()(super().forward(x), 0.1)


BLOCKS = {  # Each takes and gives (N, 4).
    "numpy op": Scale,
    "kernel op": Cubed,
    "list result": Swapped,
    "twice": Twice,
    "old module twice": lambda: Twice(Sequential([Linear(4, 4), OldSine()])),
    "norm and dropout twice": lambda: Twice(Sequential([Linear(4, 4), BatchNorm(4), Activation("relu"), Dropout(0.2)])),
    "branching": Branching,
    "borrowing": Borrowing,
    "arithmetic": Arithmetic,
    "variable for an input": Shifted,
    "subclass of Sequential": lambda: Residual([Linear(4, 4), Activation("tanh")]),
    "subclass of Linear": lambda: CubedLinear(4, 4),
}
