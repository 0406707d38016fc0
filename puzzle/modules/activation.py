from collections.abc import Sequence
from enum import StrEnum
from typing import Any, ClassVar

from puzzle.core.arguments import oneOf
from puzzle.errors import ModuleError
from puzzle.modules.construction import ConflictError
from puzzle.modules.pointwise import PointwiseModule
from puzzle.ops.activation import RULES, Activate
from puzzle.ops.pointwise import spanOf
from puzzle.plan.trace import Array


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


class Activation(PointwiseModule):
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
