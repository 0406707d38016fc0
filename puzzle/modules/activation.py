"""Activation functions, and the softmax."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, ClassVar

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.core.arguments import oneOf, wholeNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.core.notices import warn, warnOnce
from puzzle.errors import ModuleError
from puzzle.modules.construction import ConflictError
from puzzle.modules.layer import SameShapeLayer
from puzzle.modules.plain_pass import PlainPass
from puzzle.ops.activation import RULES, Activate, SlopeBelowZero, Softmax
from puzzle.ops.pointwise import spanOf
from puzzle.plan.trace import Array
from puzzle.variable import Variable


class ActivationType(StrEnum):
    """The functions of `Activation`. Each is also exported by its own name."""

    sigmoid = "sigmoid"
    tanh = "tanh"
    relu = "relu"
    leakyRelu = "leakyRelu"
    elu = "elu"
    softPlus = "softPlus"
    clip = "clip"


sigmoid, tanh, relu, leakyRelu, elu, softPlus, clip = ActivationType


class Activation(SameShapeLayer):
    """A function of each element, whose derivative is computed from the output.

    `args` are leakyRelu's slope (0.01), elu's depth (1), or clip's bounds (0, 6). `slc` confines the
    function to a slice of the flattened array, and the other elements pass through.
    """

    gradUsesOutData = True
    _readsOutput = True
    _parameterNames: ClassVar = {"actArgs": "args"}
    _derivedAttributes = ("actArgs",)  # Those that were not given follow the function.

    def __init__(
        self,
        activation: ActivationType | str,
        slc: slice | None = None,
        inplace: bool = False,
        name: str | None = None,
        args: Sequence[float] = (),
    ) -> None:
        super().__init__(name)
        self.activation = oneOf(self, "activation", activation, ActivationType)
        self.slc = self._checkSlice("slc", slc)

        defaults = RULES[self.activation].defaults
        self.actArgs = tuple(map(float, args)) or defaults
        if len(self.actArgs) != len(defaults):
            raise ConflictError(f"{self}: {activation} takes {len(defaults)} args, got {args!r}")
        if self.activation == clip and not self.actArgs[0] <= self.actArgs[1]:
            raise ModuleError(f"{self}: clip's args must be (low, high), got {args!r}")
        if self.activation in (leakyRelu, elu) and not self.actArgs[0] >= 0:  # The output would not show x's sign.
            raise ModuleError(f"{self}: {activation} needs an argument of at least 0, got {args!r}")
        self._setInplace(inplace)

    def forward(self, x: Array) -> Array:
        return Activate(self.activation, tuple(self.actArgs), self.slc and spanOf(self.slc))(x)

    def _changeAttribute(self, name: str, value: Any) -> None:
        super()._changeAttribute(name, value)
        if name == "actArgs" and isinstance(value, list):  # The program may go on to edit its list.
            vars(self)[name] = value

    def _kind(self) -> str:
        return str(self.activation)


class GatedActivation(SameShapeLayer):
    _rereadsInput = False

    def __init__(self, inplace: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self._setInplace(inplace)


class Gelu(GatedActivation):
    """y = x * P(Z < x) for a standard normal Z: the exact form, with erf. In place, it keeps a copy of x.

    With `approximate="tanh"` it is GPT-2's form, y = x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2.
    """

    approximate = "none"

    def __init__(self, inplace: bool = False, name: str | None = None, *, approximate: str = "none") -> None:
        super().__init__(inplace, name)
        if approximate not in ("none", "tanh"):
            raise ModuleError(f"{self}: approximate must be one of none, tanh, got {approximate!r}")
        if isinstance(inplace, str):
            warn(self, f"it has taken {inplace!r} for inplace; to choose a form, write approximate={inplace!r}")
        self.approximate = approximate

    def forward(self, x: Array) -> Array:
        return Activate("tanhGelu" if self.approximate == "tanh" else "gelu")(x)


class SiLU(GatedActivation):
    """y = x * sigmoid(x). In place, it keeps a copy of x."""

    def forward(self, x: Array) -> Array:
        return Activate("silu")(x)


class PRelu(SameShapeLayer):
    """y = x where x > 0, and elsewhere x times a learned slope for each map of (N, maps, ...).

    `slopes` is (maps,), or (1,) with `sharedMaps`, and starts at 0.25. With `inplace` there is no backward.
    """

    slopes: GPUArray

    def __init__(self, maps: int, inplace: bool = False, sharedMaps: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.maps, self.sharedMaps = wholeNumber(self, "maps", maps), sharedMaps
        reserveWeights(shape := (1 if sharedMaps else self.maps,))
        self.setVar("slopes", Variable(np.full(shape, 0.25, np.float32)))
        self._setInplace(inplace)

    def forward(self, x: Array) -> Array:
        return SlopeBelowZero()(x, self.slopes)

    def checkDataShape(self, shape: Shape) -> None:
        self._checkVariableTypes()
        wanted = (1 if self.sharedMaps else self.slopes.size,)
        self._expectVariable("slopes", self.slopes.shape == wanted, wanted)
        self._checkShape(shape)

    def _checkShape(self, shape: Shape) -> None:
        fits = len(shape) > 1 and (self.sharedMaps or shape[1] == self.slopes.size)
        self._expect(fits, f"(N, {'C' if self.sharedMaps else self.slopes.size}, ...)", shape)

    def _lastPass(self) -> PlainPass:
        if self.inplace:
            raise ModuleError(f"{self}: with inplace=True it has overwritten the input that backward needs")
        return super()._lastPass()


class SoftMax(SameShapeLayer):
    """y = exp(x) / the sum of exp(x) over axis 1, separately at each position of the later axes.

    `CrossEntropy` applies it itself, so a net that trains with that cost ends without one.
    """

    gradUsesOutData = True
    _readsOutput = True
    _rereadsInput = False

    def forward(self, x: Array) -> Array:
        if x.shape[1] == 1:
            warnOnce(self, "one class", "over one class it gives only ones; for two classes, give it two, or use BCE")
        return Softmax()(x)

    def _checkShape(self, shape: Shape) -> None:
        self._expect(len(shape) > 1, "(N, C, ...)", shape)

    def _checkGradient(self, grad: Any) -> Any:
        """PuzzleLib's programs may give it a gradient with more axes of one at the end."""
        shape = self._outShapes
        if isinstance(grad, GPUArray) and shape and grad.shape == shape + (1,) * (grad.ndim - len(shape)):
            grad = grad.reshape(shape) if grad.shape != shape else grad
        return super()._checkGradient(grad)
