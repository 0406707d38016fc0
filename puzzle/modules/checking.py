"""What a module does with an input or a gradient before a pass: it puts them on the device, and checks them."""

import operator
from typing import Any, ClassVar

import numpy as np

from puzzle.core.access import misplaced
from puzzle.core.array import GPUArray, numbersIn, to_gpu, upload, wrapForeign
from puzzle.core.columns import Columns, hasColumns
from puzzle.core.devices import currentDevice
from puzzle.core.nesting import arraysIn, mapArrays, shapesOf
from puzzle.errors import ModuleError
from puzzle.kernels.layout import contiguous
from puzzle.modules.construction import Rebuildable
from puzzle.plan.trace import Array

_typeOf = operator.attrgetter("dtype")


class Checking(Rebuildable):
    """The base of `Module` that has its checks."""

    data: Any
    anyLayout = False  # Set it to get arrays as the previous layer left them, rather than C-contiguous.

    _builtIn = False
    _takesLists: ClassVar[bool] = False

    # Of its last call.
    _inShapes: Any = None  # Unlike the rest, they outlast a reset.
    _outShapes: Any = None
    _outVersion: int | None = None
    _givenColumns: Columns | None = None  # They count once it is trained on.

    def checkDataShape(self, shape: Any) -> None:
        """Raise `ModuleError` if the module cannot take this input."""

    def checkGradShape(self, shape: Any) -> None:
        if shape != self._outShapes:
            raise ModuleError(f"{self}: expected a gradient of shape {self._outShapes}, like its output, got {shape}")

    def checkDataType(self, dtype: Any) -> None:
        self._checkType("data", dtype)

    def checkGradType(self, dtype: Any) -> None:
        self._checkType("a gradient", dtype)

    @staticmethod
    def acquireDtypesFrom(data: Any) -> Any:
        """The arrays' types, in lists that are nested as the data is."""
        return mapArrays(_typeOf, data)

    def _fromOutside(self, data: Any) -> Any:
        if hasColumns(data):
            data, self._givenColumns = self._knownColumns().aligned(self, "data", data)
        return mapArrays(wrapForeign, data)

    def _checkInput(self, data: Any) -> Any:
        if isinstance(data, GPUArray):
            data = self._onDevice(data)
        else:
            data = self._placedInput(data) if type(data) is Array else mapArrays(self._placedInput, data)
        isList = isinstance(data, list)
        self.checkDataType(mapArrays(_typeOf, data) if isList else data.dtype)
        if isList and self._builtIn and not self._takesLists:
            raise ModuleError(f"{self}: expected one array, got a list of {len(list(arraysIn(data)))}")
        shapes = shapesOf(data)
        self.checkDataShape(shapes)
        vars(self).update(_inShapes=shapes, _checkedForm=None)
        return data

    def _placedInput(self, array: Any) -> Any:
        """A stand-in is on the device already, unless it stands for a host array that a user's module has given."""
        if type(array) is not Array:
            return self._onDevice(array)
        if array.values is not None and not isinstance(array.values, GPUArray):
            array.replace(self._onDevice(array.values))
        return array

    def _checkGradient(self, grad: Any) -> Any:
        if self._outShapes is None:
            raise ModuleError(f"{self}: backward needs a forward pass before it, and after any reset or change of mode")
        if self._givenColumns is not None and self.train:
            self._learnColumns(self._givenColumns)
        if self._outVersion is not None:
            self._checkIntact(self.data, self._outVersion)
        grad = mapArrays(self._onDevice, grad if isinstance(grad, GPUArray) else mapArrays(wrapForeign, grad))
        self.checkGradType(mapArrays(_typeOf, grad))
        self.checkGradShape(shapesOf(grad))
        return grad

    def _checkIntact(self, output: GPUArray, version: int | None) -> None:
        if output.version not in (version, None):
            raise ModuleError(f"{self}: its output was overwritten, but backward needs it; change a copy instead")

    def _onDevice(self, array: Any) -> GPUArray:
        if isinstance(array, GPUArray):
            if array._storage.device is not currentDevice():
                raise ModuleError(f"{self}: {misplaced(array)}")
            return array if self._builtIn or self.anyLayout else contiguous(array)
        values = numbersIn(self, array, ModuleError)

        # A user's module with a type check of its own may want integers as they are, as indices.
        checker = next(cls for cls in type(self).__mro__ if "checkDataType" in vars(cls))
        keepsIntegers = checker is not Checking and (self._isContainer or not vars(checker).get("_builtIn"))
        return to_gpu(values) if keepsIntegers and values.dtype.kind != "f" else upload(values, np.dtype(self.calctype))

    def _checkType(self, what: str, dtype: Any) -> None:
        if isinstance(dtype, list | tuple):
            for item in dtype:
                self._checkType(what, item)
        elif dtype != self.calctype:
            wanted = np.dtype(self.calctype)
            raise ModuleError(f"{self}: expected {what} of type {wanted}, got {dtype}; use astype(np.{wanted})")
