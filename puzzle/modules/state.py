"""What a module keeps from pass to pass. `layer.W` and `norm.mean` are views of its `vars` and `attrs`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np

from puzzle.core.array import GPUArray, Shape, allocate, moveInto, numbersIn, upload, wrapForeign
from puzzle.core.columns import Columns
from puzzle.core.configurable import Configurable
from puzzle.core.introspection import usersFrame
from puzzle.core.notices import warnOnce
from puzzle.core.row_labels import isPandas, reordered
from puzzle.errors import ModuleError
from puzzle.kernels.layout import contiguous
from puzzle.kernels.portable import asType
from puzzle.ops.op import currentTrace
from puzzle.variable import Variable

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from puzzle.modules.module import Module

FLOAT_TYPES = (np.float16, np.float32, np.float64)

# Whether any of the passes that are under way is a user's own. None if it is the program that runs, and no pass.
inUsersPass = ContextVar[bool | None]("inUsersPass", default=None)


class MemoryUnit(StrEnum):
    """The units of `paramSize`: 1024 bytes, or 1024 times that."""

    kb = "kb"
    mb = "mb"


class Stateful(Configurable):
    """The base of `Module` that has its variables, attributes, modes and children."""

    name: str | None
    vars: dict[str, Variable]
    attrs: dict[str, Any]
    train: bool
    frozen: bool
    calctype: type[np.floating]

    _builtIn = False
    _refusal = ModuleError
    _transients: ClassVar[tuple[str, ...]]
    _redefined: ClassVar[tuple[str, ...]] = ()  # The transients for which a user's class has a property or a slot.
    _afterReset: ClassVar[dict[str, None]]
    _isContainer: ClassVar[bool] = False  # Its children convert its input, and its attributes are notes for `getAttr`.
    _childHolders: ClassVar[tuple[str, ...]] = ()  # The attributes that list its children.
    _sizeOptions: ClassVar[tuple[str, ...]] = ()  # Those that a program changes as it prunes the arrays by hand.
    _counters: ClassVar[tuple[str, ...]] = ()  # Integer attributes that a checkpoint keeps.
    _adoptions = 0  # How many containers have it as a child.
    _formerName: Callable[[str], str] | None = None  # From a child's name to its path in an earlier release's files.
    _checkedForm: Any = None  # Of the last input that passed its checks.
    # Whether eval mode has dropped its gradients since it was last in train mode; None if a warning said so.
    _droppedGradients: bool | None = None
    _trainedColumns = Columns()  # Of the tables that it was trained on.

    def __setstate__(self, state: dict[str, Any]) -> None:
        """This process's classes may have no views yet. What the original had assigned stays assigned."""
        vars(self).update({"_plainPass": None} | state)
        for name in (*self.vars, *(() if self._isContainer else self.attrs)):
            isVariable, own = name in self.vars, vars(self).get(name)
            if own is not None and not isVariable:
                self.attrs[name] = own
            expose(self, name)
            if own is not None and isVariable and own is not getattr(self.vars[name], "data", None):
                vars(self)[name] = own

    def __copy__(self) -> Self:
        """It shares the variables and the children, but not the lists and dicts of them."""
        twin = type(self).__new__(type(self))
        own = {name: copy.copy(getattr(self, name)) for name in ("vars", "attrs", *self._childHolders)}
        vars(twin).update(vars(self), **own)
        return twin

    def __delattr__(self, name: str) -> None:
        if name in vars(self) or not (name in self.vars or name in self.attrs):
            super().__delattr__(name)

    def setVar(self, name: str, var: Variable) -> None:
        """Register a variable, whose array is then `self.<name>`. Two modules given one variable are tied."""
        if not isinstance(var, Variable):
            raise ModuleError(f"{self}: setVar expected a Variable, got {type(var).__name__}")
        if self.frozen and self.vars.get(name) is not var:
            var.frozen = True
            var._scaleGradient(0)
        self.vars[name], self._checkedForm = var, None
        expose(self, name)

    def getVar(self, name: str) -> Variable:
        if name not in self.vars:
            raise ModuleError(f"{self}: no variable {name!r} among {list(self.vars)}")
        return self.vars[name]

    def getVarTable(self) -> dict[Variable, list[str]]:
        """Each distinct variable, with the paths that `getVar` finds it by."""
        table: dict[Variable, list[str]] = {}
        for path, module in self._walk():
            for name, var in module.vars.items():
                table.setdefault(var, []).append(f"{path}.{name}" if path else name)
        return table

    def setAttr(self, name: str, attr: Any) -> None:
        """Register state that is not trained, which is then `self.<name>`. Two modules may share an array."""
        self.attrs[name] = attr
        expose(self, name)

    def hasAttr(self, name: str) -> bool:
        return name in self.attrs

    def zeroGradParams(self) -> None:
        for var in self.getVarTable():
            if var.grad is not None:
                var.grad.fill(0)

    def freeze(self, frozen: bool = True) -> Self:
        """Hold the variables and running statistics of this module, and of all inside it, until `unfreeze`.

        Gradients still pass through. Batch norm uses its running statistics even in train mode; dropout goes on.
        """
        for var in self.getVarTable():
            if frozen or var.frozen:  # Any other may hold a gradient that awaits its step.
                var._scaleGradient(0)
            var.frozen = frozen
        for _, module in self._walk():
            object.__setattr__(module, "frozen", frozen)
        self.reset()
        return self

    def unfreeze(self) -> Self:
        return self.freeze(False)

    def numOfParams(self) -> int:
        return sum(var.data.size for var in self.getVarTable())

    def paramSize(self, unit: MemoryUnit | str | None = None) -> float:
        """The variables' size, in bytes unless a unit is given."""
        size = sum(var.data.nbytes for var in self.getVarTable())
        return size if unit is None else size / {MemoryUnit.kb: 1024, MemoryUnit.mb: 1024**2}[MemoryUnit(unit)]

    def trainMode(self) -> None:
        object.__setattr__(self, "train", True)  # Assigning is slower, and each epoch does this for every layer.
        vars(self)["_droppedGradients"] = False
        self.reset()

    def evalMode(self) -> None:
        self.train = False
        self.reset()

    def calcMode(self, T: DTypeLike) -> None:
        """Compute in float16, float32 or float64. Arrays are converted in place, and stay tied or shared."""
        dtype = self._convertVariables(T)
        for name, attr in self.attrs.items():
            if isinstance(attr, GPUArray) and attr.dtype.kind == "f" and attr.dtype != dtype:
                moveInto(attr, allocate(attr.shape, dtype, device=attr.device))
                self.setAttr(name, attr)
        self.reset()

    def reset(self) -> None:
        """Forget the last pass."""
        vars(self).update(self._afterReset)
        for name in self._redefined:
            setattr(self, name, None)

    def _assignPublic(self, name: str, value: Any) -> None:
        state = vars(self)
        if state.get("_checkedForm"):
            state["_checkedForm"] = None
        if "attrs" not in state:  # Its constructor has not come to ours yet.
            object.__setattr__(self, name, value)
        elif name in self.vars:
            assignWeight(self, name, value)
        elif self._isContainer or name not in self.attrs:
            super()._assignPublic(name, value)
        elif self._builtIn:
            self.setAttr(name, value)
        elif value is None:
            state[name] = None
        else:
            Stateful.setAttr(self, name, value)

    def _changeAttribute(self, name: str, value: Any) -> None:
        if name == "name":
            if self._adoptions and value != self.name:
                warnOnce(self, "name", "its container, and so its checkpoint, keeps the name that it was added under")
            self._rename(value)
        elif name == "frozen" and bool(value) != self.frozen:
            self.freeze(bool(value))
        else:
            object.__setattr__(self, name, value)

    def _removeVar(self, name: str) -> None:
        if self._builtIn:
            raise ModuleError(f"{self}: it cannot do without {name}")
        del self.vars[name]
        vars(self)[name] = None

    def _rebind(self, arrays: Mapping[Variable, tuple[GPUArray, GPUArray | None]]) -> None:
        """Give variables other data and gradients, in every module that holds them."""
        for var, (data, grad) in arrays.items():
            vars(var).update(data=data, grad=grad)
        for _, module in self._walk():
            for name in module.vars.keys() & vars(module).keys():
                expose(module, name)

    def _stateType(self) -> np.dtype:
        return np.dtype(self.calctype)

    def _convertVariables(self, calctype: DTypeLike) -> np.dtype:
        """Set `calctype`, and convert the module's own variables to the type that it returns."""
        wanted: np.dtype = np.dtype(calctype)
        if wanted.type not in FLOAT_TYPES:
            raise ModuleError(f"{self}: calcMode takes float16, float32 or float64, got {wanted}")
        self.calctype = wanted.type
        dtype = self._stateType()
        for name, var in self.vars.items():
            var._convert(dtype)
            expose(self, name)
        return dtype

    def _savedCounters(self) -> dict[str, int]:
        return {}

    def _restoreCounters(self, counts: Mapping[str, int]) -> None:
        """After loading a file, which may lack them."""

    def _children(self) -> Mapping[str, Module] | None:
        return None

    def _parts(self) -> list[tuple[str, Module]]:
        """The modules that it runs, with their names, in running order if that is known."""
        return list((self._children() or {}).items())

    def _walk(self, path: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all inside it, parents first, with their dotted paths."""
        yield path, cast("Module", self)

    def _rename(self, name: str) -> None:
        object.__setattr__(self, "name", name)

    def _entrance(self) -> Module | None:
        """The child that gets all of its input, if one does."""
        return None

    def _knownColumns(self) -> Columns:
        """A net that was put around a trained one goes by the names of that."""
        inner = None if self._trainedColumns.names else self._entrance()
        return self._trainedColumns if inner is None else inner._knownColumns()

    def _learnColumns(self, columns: Columns) -> None:
        self._trainedColumns = columns
        if (inner := self._entrance()) is not None and columns.ofData().names:
            inner._learnColumns(columns.ofData())


class StateView:
    """An instance's own attribute of the same name hides it, so modules without such state are not affected.

    A user's `forward` gets a stand-in for a variable, so that `self.W.T` and `2 * self.W` keep its gradient.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Stateful | None, owner: type | None = None) -> Any:
        if module is not None:
            if (var := module.vars.get(self.name)) is not None:
                trace = currentTrace.get()
                isForUser = trace is not None and trace.owner is not None and trace.owner._hasUsersForward
                return trace.weight(var.data) if isForUser else var.data
            if self.name in module.attrs:
                return module.attrs[self.name]
        raise AttributeError(f"{getattr(owner, '__name__', 'Module')!r} object has no attribute {self.name!r}")


def expose(module: Stateful, name: str) -> None:
    """Make `module.<name>` give the variable's array, or the attribute, of that name."""
    found = next((vars(cls)[name] for cls in type(module).__mro__ if name in vars(cls)), StateView(name))
    if isinstance(found, StateView):
        setattr(type(module), name, found)
        vars(module).pop(name, None)
    else:  # The class has a default or a property of its own there.
        object.__setattr__(module, name, module.vars[name].data if name in module.vars else module.attrs[name])


def assignWeight(module: Stateful, name: str, value: Any) -> None:
    """The variable gets the new array and keeps its ties, rates and optimizer's state. The old array is left alone."""
    var = module.vars[name]
    if value is var.data:
        expose(module, name)
    elif _isStandIn(module, name, value):
        object.__setattr__(module, name, value)
    elif isinstance(value, Variable):
        module.setVar(name, value)
    elif value is None:
        module._removeVar(name)
    elif not isinstance(value, GPUArray) or _isAlike(value.shape, var.data.shape):
        var.data = fitted(module, name, value, var.data)
        module.setVar(name, var)  # A subclass may keep views of it.
    else:
        fresh = Variable(value, withgrad=var.grad is not None, updater=var.updater, postUpdater=var.postUpdater)
        fresh.learnRate, fresh.momRate, fresh._wc, fresh.frozen = var.learnRate, var.momRate, var._wc, var.frozen
        Stateful.setVar(module, name, fresh) if module._sizeOptions else module.setVar(name, fresh)
        warnOnce(module, name, f"{name} goes from shape {var.data.shape} to {value.shape}, as a new variable")


def _isStandIn(module: Stateful, name: str, value: Any) -> bool:
    """A user's own code may run on a view, or on a rounded or normalised form, and go on training the variable."""
    if inUsersPass.get():
        return True
    frame = usersFrame()
    if module._builtIn or frame.f_locals.get("self") is not module or value is None:
        return False
    if isinstance(value, Variable):
        return value is module.vars[name]
    if not hasattr(value, "shape") or getattr(value, "_storage", None) is module.vars[name].data._storage:
        return True
    if not module._isBuilding:
        cure = f"if they should, call self.{name}.set(values) instead"
        warnOnce(module, name, f"its own code has assigned {name}, which training and saving do not follow; {cure}")
    return not module._isBuilding


def fitted(module: Stateful, name: str, value: Any, like: GPUArray) -> GPUArray:
    """The value as a device array that can stand for `like`; the very same array, if it can."""
    if isPandas(value) and (ordered := reordered(value, module._trainedColumns.names.get("data 0", []), 0)) is not None:
        value = ordered  # Its index names the columns that the layer was trained on.
    if not isinstance(value := wrapForeign(value), GPUArray) or value.device is not like.device:
        value = upload(numbersIn(module, value, ModuleError), like.dtype, device=like.device)
    if not _isAlike(value.shape, like.shape):
        raise ModuleError(f"{module}: expected {name} of shape {like.shape}, got {value.shape}")
    array = contiguous(asType(value, like.dtype))
    return array if array.shape == like.shape else array.reshape(like.shape)


def _isAlike(first: Shape, second: Shape) -> bool:
    """Other toolkits keep a bias as (maps,), without our axes of one. A row is still not a column."""
    return first == second or (len(first) != len(second) and _squeezed(first) == _squeezed(second))


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
