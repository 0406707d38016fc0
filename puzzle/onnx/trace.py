"""A net's ops in eval mode, traced at one choice of sizes for its free axes."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from puzzle.core.nesting import arraysIn, leaves, mapArrays, mapLeaves, shapesOf
from puzzle.core.tolerance import tolerating
from puzzle.errors import ExportError, PuzzleError
from puzzle.modules import MaxUnpool2D, Module
from puzzle.modules.passes import capture
from puzzle.modules.tracing import DryTrace
from puzzle.onnx import arranging, maps, products, resampling
from puzzle.onnx.builder import Rules, asText
from puzzle.onnx.expressions import applicationOf, expression
from puzzle.onnx.varying import CannotFollowError, merged
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.algebra.structure import forAnySize
from puzzle.ops.arrange import LookUp
from puzzle.ops.attention import Attend
from puzzle.ops.op import Op, Spec
from puzzle.ops.recurrent import Recur
from puzzle.plan.trace import NO_SEQUEL, Array, Sequel

RULES: Rules = {**arranging.RULES, **maps.RULES, **products.RULES, **resampling.RULES, Expression: expression}

# By an op and the place of its operand. All other operands are floats.
OPERAND_TYPES: dict[tuple[type, int], type] = {(LookUp, 0): np.int64, (Attend, 3): np.bool_, (Recur, 2): np.int64}

Sizes = dict[str, int]  # By the name of each free axis.
BATCH = "batch"

# These decide an output in eval mode, but no trace sees what they do.
UNTRACED = ("__call__", "updateData", "evalMode")
# The fields of ops that only fusion and training set.
UNEXPORTED_FIELDS = ("relu", "pool", "adds", "clamp", "tracks", "dropout")


def located(module: Module, path: str) -> str:
    return asText(f"{type(module).__name__} at '{path}'") if path else f"{type(module).__name__} (the net itself)"


def described(sizes: Sizes) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in sizes.items())


def advice(axes: Iterable[str]) -> str:
    if (names := list(axes)) == [BATCH]:
        return "give the batch size in the shape, and export with fixedBatch=True (--fixed-batch)"
    return f"give a number for {' and '.join(map(repr, names))} in the shape"


def refusals(module: Module, path: str = "") -> Iterator[str]:
    """A sentence for each outermost module that cannot be traced."""
    if reason := _whyUntraceable(module):
        yield f"{located(module, path)} {reason}"
        return
    for name, child in module._parts():
        yield from refusals(child, f"{path}.{name}" if path else name)


class ExportTrace(DryTrace):
    """Of a net whose inputs have these shapes, with a size for each name. It keeps a `failure`, and raises none."""

    servesAnySize = True

    def __init__(self, net: Module, shapes: Any, sizes: Sizes, types: Sequence[type] = ()) -> None:
        super().__init__(net)
        self.sizes, self._floats = sizes, np.dtype(net.calctype)
        self.outputs: list[Array] = []
        self._inputOf: dict[int, Any] = {}  # By the id of each module so far.
        dtypes = (self._floats if dtype is np.float32 else np.dtype(dtype) for dtype in types)

        def standIn(shape: tuple[Any, ...]) -> Array:
            return Array(self, Spec(tuple(sizes.get(size, size) for size in shape), next(dtypes, self._floats)))

        given = mapLeaves(standIn, shapes)
        self.inputSlots = [array.slot for array in leaves(given)]
        token = forAnySize.set(True)
        try:
            with tolerating() as caught:
                self.outputs = list(arraysIn(capture(net, given, self)))
        finally:
            forAnySize.reset(token)
        self.failure = (self.failure or (net, caught[0])) if caught else None
        self.values = self.givenValues() | {x.slot: x.values for x in self.outputs if x.values is not None}
        self.constantShapes = [getattr(value, "shape", ()) for value in self.values.values()]

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        if type(op) not in RULES or any(getattr(op, field, None) for field in UNEXPORTED_FIELDS):
            raise ExportError(f"it applies {type(op).__name__}, for which there is no ONNX rule")
        if not isinstance(op, Expression):  # A layer computes in floats, whatever it is given.
            operands = [x if (type(op), n) in OPERAND_TYPES else self._asFloats(x) for n, x in enumerate(operands)]
        return super().apply(op, operands)

    def run(self, sequel: Sequel = NO_SEQUEL) -> NoReturn:
        raise ExportError("its forward reads values, so no one graph does what it does")

    def outputOf(self, module: Module, data: Any) -> Any:
        if id(module) not in self.paths and (reason := _whyUntraceable(module)):  # A `forward` may call any module.
            raise ExportError(f"it {reason}")
        self._inputOf[id(module)] = data
        if _isLambda(module):
            result = cast(Any, module)._onStandIns(data, self.input)
            return mapArrays(lambda array: self.input(self._asFloats(array)), result)
        if not isinstance(module, MaxUnpool2D):
            module._builtInBase.checkDataShape(module, shapesOf(data))
            return type(module)._ownForward(module, data)
        if (source := self._inputOf.get(id(module.maxpool2d))) is None:
            raise ExportError("its MaxPool2D must run before it, in the net that is exported")
        pooled = module.maxpool2d.dataShapeFrom(source.shape)
        module._expect(data.shape == pooled, f"{pooled}, like the output of its pool", data.shape)
        return maps.Unpool(module.maxpool2d._window())(source, data)

    def pathOf(self, module: Module) -> str:
        return self.paths.get(id(module), type(module).__name__)

    def refusal(self, module: Module, cause: object) -> ExportError:
        return ExportError(f"cannot export {located(module, self.pathOf(module))}: {cause}")

    def explained(self, sentence: str) -> ExportError:
        """The refusal for its failure, whose cause takes the place of {} in the sentence."""
        assert self.failure is not None
        module, error = self.failure
        cause = asText(str(error).removeprefix(f"{module}: "))
        cause = cause if isinstance(error, PuzzleError) else f"{type(error).__name__}: {cause}"
        refusal = self.refusal(module, sentence.replace("{}", cause))
        refusal.__cause__ = error
        return refusal

    def usersCode(self) -> list[Any]:
        """The methods and attributes of the modules whose pass the user wrote."""
        own = [module for module in self.modules if module._hasUsersForward or _isLambda(module)]
        scopes = {id(scope): scope for x in own for scope in (x, *type(x).__mro__) if not _isOurClass(scope)}
        return [item for scope in scopes.values() for key, item in vars(scope).items() if key != "__firstlineno__"]

    def checkAlike(self, other: "ExportTrace") -> None:
        """The two must have the same ops in the same slots. Only numbers may differ."""
        shorter, longer = sorted([self._steps(), other._steps()], key=len)
        for (_, step), (owner, otherStep) in zip(shorter, longer, strict=False):
            if step[0] != otherStep[0] or not _areAlike(step[1], otherStep[1]):
                axes = [axis for axis, size in self.sizes.items() if size != other.sizes[axis]]
                cause = f"it does one thing with {described(self.sizes)} and another with {described(other.sizes)}"
                raise self.refusal(owner, f"{cause}; {advice(axes)}" if axes else "it does another thing at each call")

    def _steps(self) -> list[tuple[Module, Any]]:
        """For each op the module to blame, its wiring and itself; and then the same for the outputs."""
        forms = [spec and (len(spec[0]), spec[1]) for spec in self.specs]
        steps: list[tuple[Module, Any]] = [
            (owner, ((operands, [forms[slot] for slot in (*operands, *results) if slot in range(len(forms))]), op))
            for owner, (op, operands, results, _) in zip(self.owners, self.noted, strict=True)
        ]
        return [*steps, (self.modules[0], ([array.slot for array in self.outputs], None))]

    def _asFloats(self, x: Any) -> Any:
        return x.astype(self._floats) if isinstance(x, Array) and x.dtype.kind != "f" else x


def mergedOp(ops: Sequence[Op]) -> Any:
    """From that of each trace. An expression becomes an `Application`."""
    return merged([applicationOf(op) if isinstance(op, Expression) else op for op in ops])


def _areAlike(op: Op, other: Op) -> bool:
    try:
        return op is other or mergedOp([op, other]) is not None
    except CannotFollowError:
        return False


def _isLambda(module: Module | None) -> bool:
    """The class is in `puzzle.autodiff`, which export does not load."""
    return hasattr(module, "_onStandIns")


def _isOurClass(scope: Any) -> bool:
    return isinstance(scope, type) and scope.__module__.startswith(("puzzle.", "builtins"))


def _whyUntraceable(module: Module) -> str | None:
    if type(module)._ownForward is None and not (isinstance(module, MaxUnpool2D) or _isLambda(module)):
        return "has a forward pass in Python, for which there is no ONNX rule"
    base = module._builtInBase
    for name in UNTRACED:
        if inspect.getattr_static(module, name) is not inspect.getattr_static(base, name):
            return f"replaces {base.__name__}.{name}, so its forward pass is unknown"
    return None
