"""What the built-in layers share."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from puzzle.core.array import GPUArray, Shape, numbersIn, upload
from puzzle.core.host_copy import hostValues
from puzzle.core.nesting import Nest, leaves, mapLeaves
from puzzle.core.notices import warn
from puzzle.errors import ArrayError, ModuleError
from puzzle.modules.module import Module
from puzzle.modules.tracing import DryTrace
from puzzle.ops.op import Op, Spec
from puzzle.plan.trace import Array
from puzzle.variable import Variable

AXIS_NAMES = {0: "", 1: ", W", 2: ", H, W", 3: ", D, H, W"}


class LearningSwitch:
    """Declares a flag that, when it changes, sets the `learnRate` of the module's variables to 1 or 0."""

    def __set_name__(self, owner: Any, name: str) -> None:
        self.name = name

    def __set__(self, module: Module, value: bool) -> None:
        if bool(value) != bool(vars(module).get(self.name, True)):
            for var in module.vars.values():
                var.learnRate = float(bool(value))
        vars(module)[self.name] = value


class Layer(Module):
    """A subclass's `dataShapeFrom` raises for a shape that it cannot take, and so serves as its check."""

    _optionalVariables: ClassVar[tuple[str, ...]] = ()  # Those that its constructor may leave as None.
    _windowOptions: ClassVar[tuple[str, ...]] = ()  # The options that went through `perAxis`.

    def checkDataShape(self, shape: Any) -> None:
        self.dataShapeFrom(shape)

    def gradShapeFrom(self, shape: Any) -> Any:
        """The input's shape, given the output's. It takes a forward pass to know."""
        if (found := self._recalledInput(shape)) is None:
            raise ModuleError(f"{self}: its input's shape is known only after a forward pass that gives {shape}")
        return found

    def _recalledInput(self, outShape: Nest[Shape]) -> Any:
        """The last input's shape, if that or another batch of it gives this output; else None."""
        if self._inShapes is not None:
            batch = leaves(plainShapes(outShape))[0][:1]
            for candidate in (self._inShapes, mapLeaves(lambda shape: (*batch, *shape[1:]), self._inShapes)):
                with contextlib.suppress(ModuleError):
                    if self.dataShapeFrom(candidate) == plainShapes(outShape):
                        return candidate
        return None

    def _shapeAfter(self, op: Op, *shapes: Shape) -> Shape:
        """The op's own shape rule, for operands of these shapes."""
        with self._blamed():
            result: Spec = op.infer(*(Spec(tuple(shape), np.dtype(self.calctype)) for shape in shapes))
        return result.shape

    def _asArgument(self, option: str, value: Any) -> Any:
        """A window over one axis is kept as that of an image of height one."""
        isWidened = getattr(self, "_rank", None) == 1 and option in self._windowOptions and np.shape(value) == (2,)
        return value[1] if isWidened else value

    def _changeAttribute(self, name: str, value: Any) -> None:
        if name in self._optionalVariables and value is not None and self._builtIn:  # It was built without this one.
            if not isinstance(value, Variable | GPUArray):
                value = upload(numbersIn(self, value, ModuleError), self._stateType())
            self.setVar(name, value if isinstance(value, Variable) else Variable(value))
        else:
            super()._changeAttribute(name, value)

    def _expect(self, fits: bool, wanted: object, shape: object) -> None:
        if not fits:
            raise ModuleError(f"{self}: expected data of shape {wanted}, got {shape}")

    def _expectVariable(self, name: str, fits: bool, wanted: object) -> None:
        if not fits:
            raise ModuleError(f"{self}: expected {name} of shape {wanted}, got {getattr(self, name).shape}")

    def _checkVariableTypes(self) -> None:
        for name, var in self.vars.items():
            if var.data.dtype != self.calctype:
                raise ModuleError(
                    f"{self}: it computes in {np.dtype(self.calctype)}, but its variable {name} is {var.data.dtype}; "
                    "call calcMode on every module that shares the variable"
                )

    def _expectMaps(self, shape: Shape, rank: int, maps: int | None = None) -> None:
        """(N, maps) and `rank` more axes."""
        if len(shape) != rank + 2 or maps not in (None, shape[1]):
            self._expect(False, f"(N, {maps or 'C'}{AXIS_NAMES[rank]})", shape)

    def _expectList(self, shapes: Any, count: int | None = None) -> list[Shape]:
        """The shapes of a flat list of arrays."""
        shapes = plainShapes(shapes)
        if not isinstance(shapes, list) or list in map(type, shapes) or count not in (None, len(shapes)):
            wanted = "a list of arrays" if count is None else f"a list of {count} arrays"
            got = f"arrays of shapes {shapes}" if isinstance(shapes, list) else f"one of shape {shapes}"
            raise ModuleError(f"{self}: expected {wanted}, got {got}")
        return shapes

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        """Restate a kernel's complaint as this module's."""
        try:
            yield
        except ArrayError as error:
            raise ModuleError(f"{self}: {error}") from None


class SameShapeLayer(Layer):
    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._checkShape(shape)
        return shape

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return shape

    def _checkShape(self, shape: Shape) -> None:
        """Raise for a shape that the module can never take."""

    def _setInplace(self, inplace: bool) -> None:
        self.inplace = inplace
        if inplace:
            warn(self, "it works in place, so it overwrites the arrays that it is given")

    def _checkSlice(self, name: str, part: slice | None) -> slice | None:
        if part is not None and not isinstance(part, slice):
            raise ModuleError(f"{self}: {name} must be a slice or None, got {part!r}")
        return part


class SingleOpLayer(Layer):
    """One op on one array, which also gives the output's shape."""

    _rereadsInput = False

    def forward(self, x: Array) -> Array:
        return self._op(x.shape)(x)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        return self._shapeAfter(self._op(shape), shape)

    def _op(self, shape: Shape) -> Op:
        """For an input of this shape. It raises for one that the op would not refuse, but the layer cannot take."""
        raise NotImplementedError


def valuesToCheck(x: Array) -> np.ndarray:
    """On the host, not to be written to. A trace that only follows shapes has none."""
    return np.empty(0) if isinstance(x.trace, DryTrace) else hostValues(x.read())


def plainShapes(shapes: Any) -> Any:
    """A tuple for one array's shape and lists above that, whichever sequences the caller used."""
    if len(shapes) and isinstance(shapes[0], list | tuple):
        return [plainShapes(shape) for shape in shapes]
    return tuple(shapes)
