"""The base of every layer and container."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from puzzle import registry
from puzzle.checkpoint import hdf as files
from puzzle.checkpoint.blueprint import describe
from puzzle.checkpoint.former_names import namedToFit
from puzzle.checkpoint.hdf import Place
from puzzle.checkpoint.state import entriesOf, loadState, missingKeys, saveNet
from puzzle.core import settings
from puzzle.core.array import GPUArray
from puzzle.core.nesting import arraysIn, mapArrays, shapesOf, zerosLike
from puzzle.core.notices import warn
from puzzle.errors import ArrayError, ModuleError
from puzzle.kernels.vector import addScaled
from puzzle.modules.checking import Checking
from puzzle.modules.forwards import hasStockHalves, isOpaque, settleForward
from puzzle.modules.init_schemes import createTensorWithScheme
from puzzle.modules.integers import withFloatsFor
from puzzle.modules.last_call import LastCall
from puzzle.modules.outline import outlineOf
from puzzle.modules.ownership import tellOfEvalMode, tellOfLooseState, tellOfMissingGradients, tellOfStepInEvalMode
from puzzle.modules.passes import called
from puzzle.modules.plain_pass import PlainPass, repeatedPass
from puzzle.modules.state import MemoryUnit as MemoryUnit  # Pickles name it here.
from puzzle.modules.state import inUsersPass
from puzzle.modules.summary import Summary, summaryOf
from puzzle.modules.tracing import dryRun, shapeTraceOf
from puzzle.modules.transient import Transient
from puzzle.node import Node
from puzzle.ops.op import currentTrace
from puzzle.variable import Variable, momentumAfterTies

LAST_PASS = ("_outShapes", "_outVersion", "_givenColumns")  # What `reset` forgets, besides the transients.

_callNumbers = itertools.count(1)


class Module(Checking):
    """A differentiable function with state.

    A subclass defines `forward`, which applies ops, and its backward pass follows from theirs. Or it overrides
    `updateData`, which sets `self.data`; `updateGrad`, which sets `self.grad`; and, if it has variables,
    `accGradParams`. Gradients are descent directions, so updates add them.
    """

    inData: Any = Transient()
    data: Any = Transient()
    grad: Any = Transient()
    _plainPass: Any = Transient()
    _lastCall: Any = Transient()

    inplace = False  # Writes its output over its input, and the input gradient over the output's.
    gradUsesOutData = False  # Its output must still be intact at the time of backward.
    movesData = False  # Its output is its input's memory.
    movesGrad = False  # Its input gradient is the output gradient's memory.

    # If set, `load` calls these with a name and a NumPy array, in place of its own copy.
    varLoader: Callable[[str, np.ndarray], object] | None = None
    attrLoader: Callable[[str, np.ndarray], object] | None = None

    createTensorWithScheme = staticmethod(createTensorWithScheme)
    acquireShapesFrom = staticmethod(shapesOf)

    _builtIn = False  # A bare one is only ever the base of a user's own.

    # How its passes run, which `settleForward` works out for each class.
    _ownForward: ClassVar[Any] = None  # The `forward` that a trace runs, if its passes follow from one.
    _impliedPasses: ClassVar[Any] = None  # The methods that it has as long as they do.
    _hasPlainPass: ClassVar[bool] = False  # Called by itself, it traces that `forward` too.
    _hasUsersForward: ClassVar[bool] = False
    _checksByForm: ClassVar[bool] = True  # Its checks go by an input's shape and type, so they need not be repeated.
    _keepsArrays = False  # Even in a handler's step.

    _runPredictor: ClassVar[Callable[[Module, Any, int, bool | str], Any]]  # `puzzle.handlers` supplies it.
    _cachedPredictor: Any = None

    # What a layer says of itself.
    _isModel: ClassVar[bool] = False  # Its `forward` is the user's, but is meant to wire layers, as a container does.
    _runsUsersCode: ClassVar[bool] = False  # Ours, but its passes are functions that it was given.
    _rereadsInput: ClassVar[bool] = True  # Backward goes by `inData`, whatever a subclass gave to `updateData`.
    _readsOutput: ClassVar[bool] = False  # Backward then checks that nothing has written to it.
    _freshGradients: ClassVar[Mapping[str, str]] = {}  # For a variable, the attribute that shows its latest gradient.
    _trainsVariables = True
    _dependsOnMode: ClassVar[bool] = False  # Its output differs between train and eval mode.
    _usesBatchStatistics: ClassVar[bool] = False  # It may need more than one sample to train on.
    _sampleAxis: int | None = None  # Where it takes the samples to lie, if it has a use for both the first two axes.

    _callNumber = 0  # Of its last call, among those of all modules.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        registry.enrol(cls, cls._builtIn)
        cls._uncheckedNames = frozenset(("calctype", *cls._transients, *["train"] * (not cls._isContainer)))
        cls._afterReset = dict.fromkeys((*cls._transients, *LAST_PASS))
        cls._redefined = tuple(name for name in cls._transients if not isinstance(getattr(cls, name), Transient))
        base: Any = next((base for base in cls.__mro__ if vars(base).get("_builtIn")), Module)
        cls._builtInBase = base
        settleForward(cls, baseHasPasses=base.updateData is not Module.updateData)
        if cls._hasUsersForward and (base is Module or base._isContainer) and cls.dataShapeFrom is base.dataShapeFrom:
            cls.dataShapeFrom = Module.dataShapeFrom  # type: ignore[method-assign]
        # An older program may take its `predict` from a mixin that it lists after our class.
        predicts = [vars(base)["predict"] for base in cls.__mro__ if "predict" in vars(base)]
        if len(predicts) > 1 and predicts[0] is Module.predict:
            cls.predict = predicts[1]  # type: ignore[method-assign]

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self.vars, self.attrs = {}, {}
        self.train, self.frozen = not settings.globalEvalMode, False
        self.calctype = np.float32
        if (trace := currentTrace.get()) is not None and trace.owner is not None:  # No mode set later would reach it.
            vars(self).update(train=trace.owner.train, calctype=trace.owner.calctype)
        Module.reset(self)
        if self._builtIn and not isinstance(name, str | None):
            warn(self, f"it has taken {name!r:.80} for its name; check the order of its arguments")

    def __str__(self) -> str:
        return f"Module {type(self).__name__} (name: {self.name})"

    def __repr__(self) -> str:
        return outlineOf(self)

    def __call__(self, data: Any) -> Any:
        """Run the forward pass. NumPy arrays are copied to the device and converted by value."""
        if (trace := currentTrace.get()) is not None:
            return called(trace, self, data)
        state = self.__dict__  # Writing to it is quicker than assigning, which is checked.
        state["_outShapes"] = state["_plainPass"] = None
        state["_callNumber"], earlier, state["_lastCall"] = next(_callNumbers), state.get("_lastCall"), None
        outer = inUsersPass.get()
        token = inUsersPass.set(outer or self._runsUsersCode or not self._builtIn)
        try:
            data = withFloatsFor(self, data)
            self.inData = data = self._checkInput(data if isinstance(data, GPUArray) else self._fromOutside(data))
            self.updateData(data)
        except ArrayError as error:
            raise ModuleError(f"{self}: {error}") from error
        finally:
            inUsersPass.reset(token)
        if self.data is None:
            raise ModuleError(f"{self}: updateData must set self.data")
        state["_outShapes"] = shapesOf(self.data)
        state["_outVersion"] = self.data.version if self._builtIn and self._readsOutput else None
        state["_lastCall"] = LastCall(self, earlier) if outer is None else None
        return self.data

    def backward(
        self, grad: Any, updParamGrads: bool = True, updGrad: bool = True, scale: float = 1.0, momentum: float = 0.0
    ) -> None:
        """Set `self.grad`; and, in train mode, each variable's gradient to momentum * old + scale * new."""
        outer, last = inUsersPass.get(), self.__dict__.get("_lastCall")
        call = last if outer is None and last is not None and last.isCurrent(self) else None
        token = inUsersPass.set(outer or self._runsUsersCode or not self._builtIn)
        try:
            if call is not None:
                call.beforeBackward(self, grad, updGrad, accumulates=updParamGrads and self.train and momentum != 0)
            grad, self.grad = self._checkGradient(grad), None
            if updParamGrads and not self.train:
                tellOfEvalMode(self)
            self._passBack(grad, updParamGrads, updGrad, scale, momentum)
            if call is not None:
                call.afterBackward(self)
        except ArrayError as error:
            raise ModuleError(f"{self}: {error}") from error
        finally:
            inUsersPass.reset(token)

    def forward(self, x: Any, /, *more: Any, **options: Any) -> Any:
        """Apply ops, and other modules, to the input, and return the output. To run the module, call it instead.

        Only a `Model` may name several inputs.
        """
        raise NotImplementedError(f"{self} does not define forward")

    def updateData(self, data: Any) -> None:
        if not self._hasPlainPass:
            raise NotImplementedError(f"{self} does not define updateData or forward")
        self._plainPass = PlainPass(self, data)
        self.data = self._plainPass.result

    def updateGrad(self, grad: Any) -> None:
        if not self._hasPlainPass:
            raise NotImplementedError(f"{self} does not define updateGrad")
        self.grad = self._lastPass().backward(self, grad, True, False, 1.0, 1.0)

    def accGradParams(self, grad: Any, scale: float = 1.0, momentum: float = 0.0) -> None:
        """Set each variable's gradient to momentum * old + scale * new."""
        if self._hasPlainPass:
            self._lastPass().backward(self, grad, False, True, scale, momentum)
        elif self.vars and not _overrides(self, "accGradParams"):
            tellOfMissingGradients(self)

    def dataShapeFrom(self, shape: Any) -> Any:
        """The output's shape, given the input's."""
        if not self._hasPlainPass or isOpaque(self):
            raise NotImplementedError(f"{self} does not define dataShapeFrom")
        return shapeTraceOf(self, shape).shapes[id(self)][1] if self._isModel else dryRun(self, shape, opens=False)[0]

    def gradShapeFrom(self, shape: Any) -> Any:
        """The input's shape, given the output's."""
        raise NotImplementedError(f"{self} does not define gradShapeFrom")

    def optimizeForShape(self, shape: Any, memlimit: int | None = None) -> None:
        """Time the algorithms that need at most `memlimit` bytes of workspace on this input, and keep the best.

        On a CPU the default is 128 MiB, or what the algorithm that would run otherwise needs.
        """

    def updateParams(self, learnRate: float) -> None:
        """Add learnRate times its gradient to each variable, once."""
        tellOfStepInEvalMode(self)
        for var in self.getVarTable():
            if var.grad is not None and not var.frozen:
                addScaled(var.data, var.grad, float(learnRate), out=var.data)

    def predict(self, data: Any, batchsize: int = 128, *, mixedPrecision: bool | str = False) -> Any:
        """The outputs in eval mode, as a NumPy array or a list of them, computed in fused batches along axis 0.

        The data is whatever a handler takes: an array, a table, data on disk, a list of those for several inputs,
        or an iterable of batches. The labels of a data set or of PyTorch's `DataLoader` are dropped.
        Each layer then has the mode that it had before, and no statistic has moved.
        `mixedPrecision` may be "bfloat16", as for a `Calculator`.
        """
        return Module._runPredictor(self, data, batchsize, mixedPrecision)

    def summary(self, shape: Any) -> Summary:
        """Each layer's output shape, parameters and arithmetic, as a `Summary`, which prints as a table.

        `shape` includes the batch; for several inputs it is a list of shapes. The net is left as it was. Nothing
        runs unless a module of your own lacks `dataShapeFrom`; that one is tried on zeros, in eval mode.
        """
        return summaryOf(self, shape)

    def node(self, *parents: Any) -> Node:
        """A `Node` that runs this module on the outputs of other nodes, for a `Graph`."""
        return Node(self, list(parents))

    def save(
        self,
        hdf: Place = None,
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
        hdf: Place,
        initvars: dict[Variable, bool] | None = None,
        name: str | None = None,
        assumeUniqueNames: bool = False,
        isRoot: bool = True,
    ) -> None:
        """Fill the variables and attributes from a path, bytes or an open h5py file: all of them, or none.

        The arguments are as for `save`. Calls that share a dict as `initvars` read a variable once.
        """
        with files.closing(hdf, isRoot), files.explaining(self, "load", hdf), files.reading(hdf) as file:
            net = namedToFit(self, lambda named: not missingKeys(entriesOf(named, name, assumeUniqueNames), file))
            loadState(net, file, {} if initvars is None else initvars, name, assumeUniqueNames)

    def getBlueprint(self) -> dict[str, Any]:
        """The class's name, its arguments and a container's children, as data that JSON can hold."""
        return describe(self)

    @staticmethod
    def repeat(val: Any, ntimes: int) -> tuple[Any, ...]:
        """For a layer's options: one number `ntimes` over, or a sequence of them, as a tuple."""
        return tuple(val) if np.ndim(val) else (val,) * ntimes

    def _learnsInUpdateGrad(self) -> bool:
        """A user's module with no `accGradParams` has only that method to find its variables' gradients in."""
        hasOnlyThat = _overrides(self, "updateGrad") and not (_overrides(self, "accGradParams") or self._hasPlainPass)
        return hasOnlyThat and any(var._learns for var in self.vars.values())

    def _hasUsersPass(self) -> bool:
        """Whether its forward pass is, or runs, a user's code."""
        passes = {"updateData", "__call__", "_ownForward"}
        definer = next(vars(cls) for cls in type(self).__mro__ if vars(cls).keys() & passes)
        return self._runsUsersCode or not definer.get("_builtIn")

    def _hasStockWiring(self) -> bool:
        """Whether its passes are ours, and only hand arrays from child to child."""
        return self._isContainer and not (self._hasUsersForward or isOpaque(self))

    def _inputsNeeded(self) -> int:
        """The fewest items that its input may have, as far as that is known. One stands for a lone array."""
        return 1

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
    def _takesNodes(cls) -> bool:
        """Whether a blueprint's wiring must be turned into arguments of the constructor."""
        return False

    def _modulesRead(self) -> Iterable[Module]:
        """Other modules whose arrays it reads in mid-step."""
        return ()

    def _blame(self, culprit: Module, error: Exception) -> Exception:
        """The error of a module that is this one or lies inside it, restated to say where."""
        return error

    def _undoForward(self) -> None:
        """Take back what the last forward pass changed for good, because the rest of its step failed."""

    def _passBack(self, grad: Any, updParamGrads: bool, updGrad: bool, scale: float, momentum: float) -> None:
        learns = updParamGrads and self.train
        if self._hasPlainPass and hasStockHalves(self):  # Both at once, as they share much of their work.
            self.grad = self._lastPass().backward(self, grad, updGrad, learns, scale, momentum)
            return
        if updGrad or (learns and self._learnsInUpdateGrad()):
            self.updateGrad(grad)
            self.grad = self.grad if updGrad else None
        if learns:
            momentum = momentum if momentum == 1.0 else momentumAfterTies([self], momentum)
            self.accGradParams(grad, scale=scale, momentum=momentum)

    def _lastPass(self) -> PlainPass:
        """It is repeated if a subclass has its own `updateData`, or if `inData`, an option or a weight is another."""
        last: PlainPass | None = vars(self).get("_plainPass")
        given = self.inData if last is None or self._rereadsInput else last.given
        if last is None or last.given is not given or last.isOutdated(self):
            last = self._plainPass = repeatedPass(self, given, last)
        return last

    def _inputGradient(self) -> Any:
        """`grad`, for the module before this one. Indices have none, and zeros stand in for it."""
        if self.grad is not None:
            return self.grad
        if self.inData is None or any(array.dtype.kind == "f" for array in arraysIn(self.inData)):
            raise ModuleError(f"{self}: updateGrad must set self.grad, as the module before it needs the gradient")
        return mapArrays(zerosLike, self.inData)


Module._afterReset = dict.fromkeys((*Module._transients, *LAST_PASS))
Module._builtInBase = Module


def _overrides(module: Module, method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) is not getattr(Module, method)
