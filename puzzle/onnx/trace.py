"""A net's ops in eval mode, traced at several batch sizes to find which axes follow the batch."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from puzzle.core.nesting import arraysIn, leaves, mapLeaves, shapesOf
from puzzle.core.tolerance import tolerating
from puzzle.errors import ExportError, ModuleError, PuzzleError
from puzzle.modules import MaxUnpool2D, Module
from puzzle.modules.passes import capture
from puzzle.modules.tracing import DryTrace
from puzzle.onnx import arranging, maps, products
from puzzle.onnx.builder import FIXING, Rules, asText
from puzzle.onnx.expressions import expression, isResizing
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.dense import GroupDense
from puzzle.ops.op import Op
from puzzle.plan.trace import NO_SEQUEL, Array, Sequel

RULES: Rules = {**arranging.RULES, **maps.RULES, **products.RULES, Expression: expression}

# These decide an output in eval mode, but no trace sees what they do.
UNTRACED = ("__call__", "updateData", "evalMode")
# The fields of ops that only fusion and training set.
UNEXPORTED_FIELDS = ("relu", "pool", "adds", "clamp", "tracks", "dropout")


def located(module: Module, path: str) -> str:
    return asText(f"{type(module).__name__} at '{path}'") if path else f"{type(module).__name__} (the net itself)"


def refusals(module: Module, path: str = "") -> Iterator[str]:
    """A sentence for each outermost module that cannot be traced."""
    if reason := _whyUntraceable(module):
        yield f"{located(module, path)} {reason}"
        return
    for name, child in module._parts():
        yield from refusals(child, f"{path}.{name}" if path else name)


class ExportTrace(DryTrace):
    """Of a net whose inputs have these shapes, with `batch` for each None. It keeps a `failure`, and raises none."""

    def __init__(self, net: Module, shapes: Any, batch: int) -> None:
        super().__init__(net)
        self.batch = batch
        self.outputs: list[Array] = []
        self._inputOf: dict[int, Any] = {}  # By the id of each module so far.
        given = self.inputsOf(mapLeaves(lambda shape: tuple(size or batch for size in shape), shapes), net.calctype)
        self.inputSlots = [array.slot for array in leaves(given)]
        with tolerating() as caught:
            self.outputs = list(arraysIn(capture(net, given, self)))
        self.failure = (self.failure or (net, caught[0])) if caught else None
        self.values = self.givenValues() | {x.slot: x.values for x in self.outputs if x.values is not None}

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        if type(op) not in RULES or any(getattr(op, field, None) for field in UNEXPORTED_FIELDS):
            raise ExportError(f"it applies {type(op).__name__}, for which there is no ONNX rule")
        return super().apply(op, operands)

    def run(self, sequel: Sequel = NO_SEQUEL) -> NoReturn:
        raise ExportError("its forward reads values, so no one graph does what it does")

    def outputOf(self, module: Module, data: Any) -> Any:
        if id(module) not in self.paths and (reason := _whyUntraceable(module)):  # A `forward` may call any module.
            raise ExportError(f"it {reason}")
        self._inputOf[id(module)] = data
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


def tracesOf(net: Module, shapes: Any, batches: Sequence[int]) -> list[ExportTrace]:
    """Traces that have the same ops in the same slots."""
    traces: list[ExportTrace] = []
    for batch in batches:
        traces.append(ExportTrace(net, shapes, batch))
        if not any(trace.failure for trace in traces):  # At once, as such a net may take long over a large batch.
            _checkAlike(_opsOf, traces[0], traces[-1])
    _raiseFirstFailure(traces)

    # A reshape to the shape that an array has anyway is no op, so a small batch may have fewer.
    longest = max(len(trace.noted) for trace in traces)
    whole = [trace for trace in traces if len(trace.noted) == longest]
    traces = whole if len(whole) > 2 else traces  # It takes three to see that a size grows evenly.
    for trace in traces:
        _checkAlike(_wiringOf, traces[0], trace)
    return traces


def _opsOf(trace: ExportTrace) -> Iterator[tuple[Module, Any]]:
    """With the shapes of their constants, but with no size that follows the batch."""
    for owner, (op, operands, *_) in zip(trace.owners, trace.noted, strict=True):
        if not isResizing(op):
            sizeless = (op.groupsFirst, op.transpose) if type(op) is GroupDense else op
            yield owner, (sizeless, [trace.specs[slot] for slot in operands if slot in trace.values])
    yield trace.modules[0], len(trace.outputs)


def _wiringOf(trace: ExportTrace) -> Iterator[tuple[Module, Any]]:
    for owner, (_, operands, results, _) in zip(trace.owners, trace.noted, strict=True):
        yield owner, (operands, [len(trace.specs[slot][0]) for slot in results])
    yield trace.modules[0], [array.slot for array in trace.outputs]


def _checkAlike(itemsOf: Callable[..., Iterator[tuple[Module, Any]]], first: ExportTrace, other: ExportTrace) -> None:
    """Each item comes with the module to blame for it."""
    shorter, longer = sorted([list(itemsOf(first)), list(itemsOf(other))], key=len)
    for (_, item), (owner, otherItem) in zip(shorter, longer, strict=False):
        if item != otherItem:
            cause = f"it does one thing with a batch of {first.batch} and another with {other.batch}; {FIXING}"
            raise first.refusal(owner, cause)


def _raiseFirstFailure(traces: list[ExportTrace]) -> None:
    if not (failed := [trace for trace in traces if trace.failure]):
        return
    first = min(failed, key=lambda trace: len(trace.modules))
    assert first.failure is not None
    module, error = first.failure
    cause = asText(str(error).removeprefix(f"{module}: "))
    if not isinstance(error, PuzzleError):
        cause = f"{type(error).__name__}: {cause}"
    if any(not trace.failure or len(trace.modules) > len(first.modules) for trace in traces):
        cause = f"it ties the net to certain batch sizes (with {first.batch}: {cause}); {FIXING}"
    elif len(traces) > 1 and isinstance(error, ModuleError):
        cause = f"with a batch of {first.batch}, {cause}; if the net takes only another, {FIXING}"
    raise first.refusal(module, cause) from error


def _whyUntraceable(module: Module) -> str | None:
    if type(module)._ownForward is None and not isinstance(module, MaxUnpool2D):
        return "has a forward pass in Python, for which there is no ONNX rule"
    base = module._builtInBase
    for name in UNTRACED:
        if inspect.getattr_static(module, name) is not inspect.getattr_static(base, name):
            return f"replaces {base.__name__}.{name}, so its forward pass is unknown"
    return None
