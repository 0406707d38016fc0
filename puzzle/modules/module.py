"""The base of every layer and container."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from puzzle import registry
from puzzle.checkpoint import hdf as files
from puzzle.checkpoint.blueprint import describe
from puzzle.checkpoint.state import loadState, saveNet
from puzzle.core import settings
from puzzle.core.array import GPUArray, allocate, misplaced, moveInto, numbersIn, to_gpu, upload, wrapForeign
from puzzle.core.columns import Columns, hasColumns
from puzzle.core.configurable import Configurable
from puzzle.core.devices import currentDevice
from puzzle.core.nesting import arraysIn, mapArrays, shapesOf, zerosLike
from puzzle.core.notices import warn, warnOnce
from puzzle.errors import ArrayError, ModuleError
from puzzle.kernels.layout import contiguous
from puzzle.kernels.random import globalRng
from puzzle.kernels.vector import addScaled
from puzzle.modules.construction import argumentsOf, changeOption, isOption, registered
from puzzle.modules.init_schemes import createTensorWithScheme
from puzzle.modules.last_call import LastCall, isNested
from puzzle.modules.outline import outlineOf
from puzzle.modules.ownership import tellOfEvalMode, tellOfLooseState, tellOfMissingGradients, tellOfStepInEvalMode
from puzzle.modules.passes import PlainPass, called, hasStockHalves, isOpaque, settleForward
from puzzle.modules.state import assignWeight, expose, exposeAgain, fittedStatistic, inUsersPass
from puzzle.modules.summary import Summary, summaryOf
from puzzle.modules.tracing import dryRun
from puzzle.modules.transient import Transient
from puzzle.node import Node
from puzzle.ops.op import currentTrace
from puzzle.plan.trace import Array
from puzzle.variable import Variable, momentumAfterTies

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

LAST_PASS = ("_outShapes", "_outVersion", "_givenColumns")  # What `reset` forgets, besides the transients.
FLOAT_TYPES = (np.float16, np.float32, np.float64)

_callNumbers = itertools.count(1)


class MemoryUnit(StrEnum):
    """The units of `paramSize`: 1024 bytes, or 1024 times that."""

    kb = "kb"
    mb = "mb"


class Module(Configurable):
    """A differentiable function with state.

    A subclass defines `forward`, which applies ops, and its backward pass follows from theirs. Or it overrides
    `updateData`, which sets `self.data`; `updateGrad`, which sets `self.grad`; and, if it has variables,
    `accGradParams`. Gradients are descent directions, so updates add them.
    """

    inData: Any = Transient()
    data: Any = Transient()
    grad: Any = Transient()
    _pass: Any = Transient()
    _lastCall: Any = Transient()

    inplace = False  # Writes its output over its input, and the input gradient over the output's.
    gradUsesOutData = False  # Its output must still be intact at the time of backward.
    movesData = False  # Its output is its input's memory.
    movesGrad = False  # Its input gradient is the output gradient's memory.
    anyLayout = False  # Set it to get arrays as the previous layer left them, rather than C-contiguous.

    # If set, `load` calls these with a name and a NumPy array, in place of its own copy.
    varLoader: Callable[[str, np.ndarray], object] | None = None
    attrLoader: Callable[[str, np.ndarray], object] | None = None

    createTensorWithScheme = staticmethod(createTensorWithScheme)

    _transients: ClassVar[tuple[str, ...]]
    _afterReset: ClassVar[dict[str, None]] = {}
    _refusal = ModuleError
    _ownForward: ClassVar[Any] = None  # The `forward` that a trace runs, if its passes follow from one.
    _impliedPasses: ClassVar[Any] = None  # The methods that it has as long as they do.
    _hasPlainPass: ClassVar[bool] = False  # Called by itself, it traces that `forward` too.
    _hasUsersForward: ClassVar[bool] = False
    _passesDataOn: ClassVar[bool] = False  # To its children, which convert it.
    _freshGradients: ClassVar[Mapping[str, str]] = {}  # For a variable, the attribute that shows its latest gradient.
    _callNumber = 0  # Of its last call as a whole, among those of all modules.
    _hasStockChecks: ClassVar[bool] = False
    _hasIgnoredForward: ClassVar[bool] = False  # A user's method of that name, which is taken for an older program's.
    _takesIndices: ClassVar[bool] = False  # So it must look at each input, and not only at its shape and type.
    _optionNames: ClassVar[tuple[str, ...]] = ()  # Among them are all that its passes read.
    _rereadsInput: ClassVar[bool] = True  # Backward goes by `inData`, whatever a subclass gave to `updateData`.
    _keepsArrays = False  # Even in a handler's step.
    _trainsVariables = True
    _parameterNames: ClassVar[Mapping[str, str]] = {}  # For each option that its constructor knows by another name.
    _derivedAttributes: ClassVar[tuple[str, ...]] = ()  # Attributes that its constructor works out from the options.
    _dependsOnMode: ClassVar[bool] = False  # Its output differs between train and eval mode.
    _unreadByBackward: ClassVar[tuple[str, ...]] = ()  # What a handler may free right after forward.
    _readsOutput: ClassVar[bool] = False  # Backward then checks that nothing has written to it.
    _usesBatchStatistics: ClassVar[bool] = False  # It may need more than one sample to train on.
    _takesLists: ClassVar[bool] = False
    _runsUsersCode: ClassVar[bool] = False  # Ours, but its passes are functions that it was given.
    _kernelAttrs: ClassVar[tuple[str, ...]] = ()  # The attributes that its kernels read, which must keep their form.
    _holdsArrays: ClassVar[bool] = True  # Whereas a container's attributes are notes, which `getAttr` reads.
    _childHolders: ClassVar[tuple[str, ...]] = ()  # The attributes that list its children.
    _sizeOptions: ClassVar[tuple[str, ...]] = ()  # Those that a program changes as it prunes the arrays by hand.
    _counters: ClassVar[tuple[str, ...]] = ()  # Integer attributes that a checkpoint keeps.
    _sampleAxis: int | None = None  # Where it takes the samples to lie, if it has a use for both the first two axes.
    _droppedGradients: bool | None = None  # Since it was last in train mode, with no word; None if with one.
    _call: tuple[tuple[Any, ...], dict[str, Any]] | dict[str, Any] | None = None  # Of its constructor.
    _changedOptions: tuple[str, ...] = ()  # Since then.
    _trainedColumns = Columns()  # Of the tables that it was trained on.
    _givenColumns: Columns | None = None  # With those of the last input, which count once it is trained on.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        registry.enrol(cls, cls._builtIn)
        cls._uncheckedNames = frozenset(("calctype", *cls._transients, *["train"] * cls._holdsArrays))
        cls._afterReset = dict.fromkeys((*cls._transients, *LAST_PASS))
        base: Any = next((base for base in cls.__mro__ if vars(base).get("_builtIn")), Module)
        settleForward(cls, base)
        if cls._hasUsersForward and (base is Module or base._passesDataOn) and cls.dataShapeFrom is base.dataShapeFrom:
            cls.dataShapeFrom = Module.dataShapeFrom  # type: ignore[method-assign]

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self.vars: dict[str, Variable] = {}
        self.attrs: dict[str, Any] = {}
        self.train = not settings.globalEvalMode
        self.frozen = False
        self.calctype: type[np.floating] = np.float32
        if (trace := currentTrace.get()) is not None and trace.owner is not None:  # No mode set later would reach it.
            vars(self).update(train=trace.owner.train, calctype=trace.owner.calctype)
        self._checkedForm: Any = None  # Of the last input that passed its checks.
        self._adoptions = 0  # How many containers have it as a child.
        self._inShapes: Any = None  # Of the last input; unlike the arrays, they outlast a reset.
        self._outShapes: Any = None
        self._outVersion: int | None = None
        Module.reset(self)
        if self._builtIn and not isinstance(name, str | None):
            warn(self, f"it has taken {name!r:.80} for its name; check the order of its arguments")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_pass": None} | state)
        exposeAgain(self)

    def __copy__(self) -> Self:
        """It shares the variables and the children, but not the lists and dicts of them."""
        twin = type(self).__new__(type(self))
        own = {
            name: copy.copy(state)
            for name in ("vars", "attrs", *self._childHolders)
            if (state := getattr(self, name)) is not None
        }
        vars(twin).update(vars(self), **own)
        return twin

    def __delattr__(self, name: str) -> None:
        if name in vars(self) or not (name in self.vars or name in self.attrs):
            super().__delattr__(name)

    def __str__(self) -> str:
        return f"Module {type(self).__name__} (name: {self.name})"

    def __repr__(self) -> str:
        return outlineOf(self)

    def __call__(self, data: Any) -> Any:
        """Run the forward pass. NumPy arrays are copied to the device and converted by value."""
        if (trace := currentTrace.get()) is not None:
            return called(trace, self, data)
        state = self.__dict__  # Writing to it is quicker than assigning, which is checked.
        state["_outShapes"] = state["_pass"] = None
        state["_callNumber"], earlier, state["_lastCall"] = next(_callNumbers), state.get("_lastCall"), None
        nesting = None if isNested.get() else isNested.set(True)
        token = None if self._builtIn and not self._runsUsersCode else inUsersPass.set(True)
        try:
            self.inData = data = self._checkInput(data if isinstance(data, GPUArray) else self._fromOutside(data))
            self.updateData(data)
        except ArrayError as error:
            raise ModuleError(f"{self}: {error}") from error
        finally:
            if token is not None:
                inUsersPass.reset(token)
            if nesting is not None:
                isNested.reset(nesting)
        if self.data is None:
            raise ModuleError(f"{self}: updateData must set self.data")
        state["_outShapes"] = shapesOf(self.data)
        state["_outVersion"] = self.data.version if self._builtIn and self._readsOutput else None
        state["_lastCall"] = None if nesting is None else LastCall(self, earlier)
        return self.data

    def backward(
        self, grad: Any, updParamGrads: bool = True, updGrad: bool = True, scale: float = 1.0, momentum: float = 0.0
    ) -> None:
        """Set `self.grad`; and, in train mode, each variable's gradient to momentum * old + scale * new."""
        call = None if isNested.get() else self.__dict__.get("_lastCall")
        call = call if call is not None and call.isCurrent(self) else None
        nesting = isNested.set(True)
        token = None if self._builtIn and not self._runsUsersCode else inUsersPass.set(True)
        try:
            if call is not None:
                call.beforeBackward(self, grad, updGrad, accumulates=updParamGrads and self.train and momentum != 0)
            self._passBack(grad, updParamGrads, updGrad, scale, momentum)
            if call is not None:
                call.afterBackward(self)
        except ArrayError as error:
            raise ModuleError(f"{self}: {error}") from error
        finally:
            if token is not None:
                inUsersPass.reset(token)
            isNested.reset(nesting)

    def forward(self, x: Any, /) -> Any:
        """Apply ops, and other modules, to the input, and return the output. To run the module, call it instead."""
        raise NotImplementedError(f"{self} does not define forward")

    def updateData(self, data: Any) -> None:
        if not self._hasPlainPass:
            raise NotImplementedError(f"{self} does not define updateData")
        self._pass = PlainPass(self, data)
        self.data = self._pass.result

    def updateGrad(self, grad: Any) -> None:
        if not self._hasPlainPass:
            raise NotImplementedError(f"{self} does not define updateGrad")
        self.grad = self._lastPass().backward(self, grad, True, False, 1.0, 1.0)

    def accGradParams(self, grad: Any, scale: float = 1.0, momentum: float = 0.0) -> None:
        """Set each variable's gradient to momentum * old + scale * new."""
        if self._hasPlainPass:
            self._lastPass().backward(self, grad, False, True, scale, momentum)
        elif self.vars and type(self).accGradParams is Module.accGradParams and "accGradParams" not in vars(self):
            tellOfMissingGradients(self)

    def dataShapeFrom(self, shape: Any) -> Any:
        """The output's shape, given the input's."""
        if not self._hasPlainPass or isOpaque(self):
            raise NotImplementedError(f"{self} does not define dataShapeFrom")
        return dryRun(self, shape, opens=False)[0]

    def gradShapeFrom(self, shape: Any) -> Any:
        """The input's shape, given the output's."""
        raise NotImplementedError(f"{self} does not define gradShapeFrom")

    def checkDataShape(self, shape: Any) -> None:
        """Raise `ModuleError` if the module cannot take this input."""

    def checkGradShape(self, shape: Any) -> None:
        if shape != self._outShapes:
            raise ModuleError(f"{self}: expected a gradient of shape {self._outShapes}, like its output, got {shape}")

    def checkDataType(self, dtype: Any) -> None:
        self._checkType("data", dtype)

    def checkGradType(self, dtype: Any) -> None:
        self._checkType("a gradient", dtype)

    def optimizeForShape(self, shape: Any, memlimit: int | None = None) -> None:
        """Time the algorithms that need at most `memlimit` bytes of workspace on this input, and keep the best.

        On a CPU the default is 128 MiB, or what the algorithm that would run otherwise needs.
        """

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
        if self._builtIn and isinstance(held := self.attrs.get(name), GPUArray) and name in self._kernelAttrs:
            attr = fittedStatistic(self, name, attr, held)
        self.attrs[name] = attr
        expose(self, name)

    def hasAttr(self, name: str) -> bool:
        return name in self.attrs

    def zeroGradParams(self) -> None:
        for var in self.getVarTable():
            if var.grad is not None:
                var.grad.fill(0)

    def updateParams(self, learnRate: float) -> None:
        """Add learnRate times its gradient to each variable, once."""
        tellOfStepInEvalMode(self)
        for var in self.getVarTable():
            if var.grad is not None and not var.frozen:
                addScaled(var.data, var.grad, float(learnRate), out=var.data)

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

    def summary(self, shape: Any) -> Summary:
        """Each layer's output shape, parameters and arithmetic, as a `Summary`, which prints as a table.

        `shape` includes the batch; for several inputs it is a list of shapes. The net is left as it was. Nothing
        runs unless a module of your own lacks `dataShapeFrom`; that one is tried on zeros, in eval mode.
        """
        return summaryOf(self, shape)

    def trainMode(self) -> None:
        if self._builtIn and self._holdsArrays:  # Assigning is slower, and each epoch does this for every layer.
            vars(self).update(train=True, _droppedGradients=False)
        else:
            self.train, self._droppedGradients = True, False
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
        for name in () if self._builtIn else self._transients:  # A user's class may have a property or a slot there.
            setattr(self, name, None)

    def node(self, *parents: Any) -> Node:
        """A `Node` that runs this module on the outputs of other nodes, for a `Graph`."""
        return Node(self, list(parents))

    def save(
        self,
        hdf: Any = None,
        varlinks: dict[Variable, int] | None = None,
        name: str | None = None,
        compress: str | None = None,
        assumeUniqueNames: bool = False,
        withBlueprint: bool = True,
        isRoot: bool = True,
    ) -> bytes | None:
        """Write a checkpoint to a path, atomically, or into an open h5py file; with neither, return its bytes.

        An open file is closed afterwards if `isRoot`. `name` stands for the module's own in the keys, and
        `assumeUniqueNames` leaves the containers out of them. Calls that share an open file and a dict as
        `varlinks` store a variable once.
        """
        tellOfLooseState(self)
        numbers = {} if varlinks is None else varlinks
        with files.closing(hdf, isRoot):
            return saveNet(self, hdf, numbers, name, compress, assumeUniqueNames, withBlueprint)

    def load(
        self,
        hdf: Any,
        initvars: dict[Variable, bool] | None = None,
        name: str | None = None,
        assumeUniqueNames: bool = False,
        isRoot: bool = True,
    ) -> None:
        """Fill the variables and attributes from a path, bytes or an open h5py file: all of them, or none.

        The arguments are as for `save`. Calls that share a dict as `initvars` read a variable once.
        """
        with files.closing(hdf, isRoot), files.explaining(self, "load", hdf), files.reading(hdf) as file:
            loadState(self, file, {} if initvars is None else initvars, name, assumeUniqueNames)

    def registerBlueprint(self, args: Mapping[str, Any], exclude: Iterable[str] | None = None) -> None:
        """Amend the recorded arguments: call it in the constructor with `locals()`. Excluded ones become None."""
        registered(self, args, exclude or ())

    def getBlueprint(self) -> dict[str, Any]:
        """The class's name, its arguments and a container's children, as data that JSON can hold."""
        return describe(self)

    def _noteCall(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = args, kwargs

    def _assignPublic(self, name: str, value: Any) -> None:
        state = vars(self)
        if state.get("_checkedForm"):
            state["_checkedForm"] = None
        if "attrs" not in state:  # Its constructor has not come to ours yet.
            object.__setattr__(self, name, value)
        elif name in self.vars:
            assignWeight(self, name, value)
        elif self._holdsArrays and name in self.attrs and self._builtIn:
            self.setAttr(name, value)
        elif self._holdsArrays and name in self.attrs:
            state.update({name: None}) if value is None else Module.setAttr(self, name, value)
        else:
            super()._assignPublic(name, value)

    def _changeAttribute(self, name: str, value: Any) -> None:
        if name == "name":
            if self._adoptions and value != self.name:
                warnOnce(self, "name", "its container, and so its checkpoint, keeps the name that it was added under")
            self._rename(value)
        elif name == "frozen" and bool(value) != self.frozen:
            self.freeze(bool(value))
        elif name not in self.vars and self._isOption(name):
            changeOption(self, name, value)
        elif name in self._derivedAttributes:
            self._refuseDerived(name, value)
        else:
            object.__setattr__(self, name, value)

    def _refuseDerived(self, name: str, value: Any) -> None:
        if not np.array_equal(value, getattr(self, name)):
            raise ModuleError(f"{self}: {name} follows from its other options, so change one of those instead")

    def _isOption(self, name: str) -> bool:
        return isOption(self, name)

    def _parameterFor(self, option: str) -> str:
        return self._parameterNames.get(option, option)

    def _asArgument(self, option: str, value: Any) -> Any:
        """A value of the attribute, as the constructor takes it."""
        return value

    def _resizeVar(self, name: str, var: Variable) -> None:
        Module.setVar(self, name, var) if self._sizeOptions else self.setVar(name, var)

    def _removeVar(self, name: str) -> None:
        if self._builtIn:
            raise ModuleError(f"{self}: it cannot do without {name}")
        del self.vars[name]
        vars(self)[name] = None

    def _learnsInUpdateGrad(self) -> bool:
        """A user's module with no `accGradParams` has only that method to find its variables' gradients in."""
        cls = type(self)
        hasOnlyThat = cls.accGradParams is Module.accGradParams and cls.updateGrad is not Module.updateGrad
        hasOnlyThat &= not self._hasPlainPass
        return hasOnlyThat and "accGradParams" not in vars(self) and any(var._learns for var in self.vars.values())

    def _fromOutside(self, data: Any) -> Any:
        if hasColumns(data):
            data, self._givenColumns = self._knownColumns().aligned(self, "data", data)
        return mapArrays(wrapForeign, data)

    def _hasUsersPass(self) -> bool:
        """Whether its forward pass is, or runs, a user's code."""
        passes = {"updateData", "__call__", "_ownForward"}
        definer = next(vars(cls) for cls in type(self).__mro__ if vars(cls).keys() & passes)
        return self._runsUsersCode or not definer.get("_builtIn")

    def _hasStockWiring(self) -> bool:
        """Whether its passes are ours, and only hand arrays from child to child."""
        return False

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

    def _arguments(self) -> dict[str, Any] | None:
        return argumentsOf(self)

    def _children(self) -> Mapping[str, Module] | None:
        return None

    def _parts(self) -> list[tuple[str, Module]]:
        """The modules that it runs, with their names, in running order if that is known."""
        return list((self._children() or {}).items())

    def _links(self) -> dict[str, str]:
        """For `repr`, how each of its parts is wired."""
        return {}

    def _kind(self) -> str:
        return type(self).__name__

    def _multiplyAdds(self, shape: Any) -> tuple[int, int, int]:
        """In a forward pass: of weights with the input; of weights with something computed inside; and of two such."""
        return 0, 0, 0

    def _wiring(self) -> dict[str, Any]:
        return {}

    @classmethod
    def _impliesPasses(cls) -> bool:
        """Whether it leaves its passes to follow from a `forward`."""
        return cls.updateData is Module.updateData

    @classmethod
    def _takesNodes(cls) -> bool:
        """Whether a blueprint's wiring must be turned into arguments of the constructor."""
        return False

    def _guessCounters(self) -> None:
        """Set `_counters` after loading a file that lacks them."""

    def _savedCounters(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self._counters}

    def _restoreCounters(self, counts: Mapping[str, int]) -> None:
        vars(self).update(counts)

    def _rebind(self, arrays: Mapping[Variable, tuple[GPUArray, GPUArray | None]]) -> None:
        """Give variables other data and gradients, in every module that holds them."""
        for var, (data, grad) in arrays.items():
            vars(var).update(data=data, grad=grad)
        for _, module in self._walk():
            for name in module.vars.keys() & vars(module).keys():
                expose(module, name)

    def _rename(self, name: str) -> None:
        object.__setattr__(self, "name", name)

    def _modulesRead(self) -> Iterable[Module]:
        """Other modules whose arrays it reads in mid-step."""
        return ()

    def _walk(self, path: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all inside it, parents first, with their dotted paths."""
        yield path, self

    def _blame(self, culprit: Module, error: Exception) -> Exception:
        """The error of a module that is this one or lies inside it, restated to say where."""
        return error

    def _tuneFused(self, op: Any, shape: Any, memlimit: int | None) -> None:
        """In `optimizeForShape` of a container: time the op that it will run as, with its neighbours fused to it."""

    def _undoForward(self) -> None:
        """Take back what the last forward pass changed for good, because the rest of its step failed."""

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

    def _checkInput(self, data: Any) -> Any:
        data = self._onDevice(data) if isinstance(data, GPUArray) else mapArrays(self._placed, data)
        isList = isinstance(data, list)
        self.checkDataType(mapArrays(_typeOf, data) if isList else data.dtype)
        if isList and self._builtIn and not self._takesLists:
            raise ModuleError(f"{self}: expected one array, got a list of {len(list(arraysIn(data)))}")
        shapes = shapesOf(data)
        self.checkDataShape(shapes)
        vars(self).update(_inShapes=shapes, _checkedForm=None)
        return data

    def _placed(self, array: Any) -> Any:
        """A stand-in is on the device already, unless it stands for a host array that a user's module has given."""
        if type(array) is not Array:
            return self._onDevice(array)
        if array.values is not None and not isinstance(array.values, GPUArray):
            array.replace(self._onDevice(array.values))
        return array

    def _passBack(self, grad: Any, updParamGrads: bool, updGrad: bool, scale: float, momentum: float) -> None:
        grad = self._checkGradient(grad)
        self.grad = None
        if self._hasPlainPass and hasStockHalves(self):  # Both at once, as they share much of their work.
            self.grad = self._lastPass().backward(self, grad, updGrad, updParamGrads and self.train, scale, momentum)
            updParamGrads = updParamGrads and not self.train
        elif updGrad or (updParamGrads and self.train and self._learnsInUpdateGrad()):
            self.updateGrad(grad)
            self.grad = self.grad if updGrad else None
        if updParamGrads and not self.train:
            tellOfEvalMode(self)
        elif updParamGrads:
            momentum = momentum if momentum == 1.0 else momentumAfterTies([self], momentum)
            self.accGradParams(grad, scale=scale, momentum=momentum)

    def _lastPass(self) -> PlainPass:
        """It is repeated if a subclass has its own `updateData`, or if `inData`, an option or a weight is another."""
        last: PlainPass | None = vars(self).get("_pass")
        given = self.inData if last is None or self._rereadsInput else last.given
        if last is not None and last.given is given and not last.isOutdated(self):
            return last
        own, generator = dict(vars(self)), dict(vars(globalRng))
        try:
            vars(globalRng).update(generator if last is None else last.generator)
            again = PlainPass(self, given, isRepeat=True)
            self._undoForward()
        finally:
            vars(globalRng).update(generator)
            vars(self).update(own)
        self._pass = again
        return again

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

    def _inputGradient(self) -> Any:
        """`grad`, for the module before this one. Indices have none, and zeros stand in for it."""
        if self.grad is not None:
            return self.grad
        if self.inData is None or any(array.dtype.kind == "f" for array in arraysIn(self.inData)):
            raise ModuleError(f"{self}: updateGrad must set self.grad, as the module before it needs the gradient")
        return mapArrays(zerosLike, self.inData)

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
        keepsIntegers = checker is not Module and (self._passesDataOn or not vars(checker).get("_builtIn"))
        return to_gpu(values) if keepsIntegers and values.dtype.kind != "f" else upload(values, np.dtype(self.calctype))

    def _checkType(self, what: str, dtype: Any) -> None:
        if isinstance(dtype, list | tuple):
            for item in dtype:
                self._checkType(what, item)
        elif dtype != self.calctype:
            wanted = np.dtype(self.calctype)
            raise ModuleError(f"{self}: expected {what} of type {wanted}, got {dtype}; use astype(np.{wanted})")


Module._afterReset = dict.fromkeys((*Module._transients, *LAST_PASS))
Module._builtIn = False  # A bare one is only ever the base of a user's own.


def _typeOf(array: GPUArray) -> np.dtype:
    return array.dtype
