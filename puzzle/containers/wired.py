"""Containers that only hand data from child to child."""

import functools
from collections.abc import Callable
from typing import Any

from puzzle.containers.container import Container
from puzzle.containers.wires import Shares, Wiring, gradShapeOf, totalOf
from puzzle.core.nesting import Nest, pin, unpinned
from puzzle.core.tolerance import tolerating
from puzzle.errors import ContainerError
from puzzle.modules.layer import plainShapes
from puzzle.modules.module import Module
from puzzle.modules.ownership import tellOfEvalMode
from puzzle.modules.passes import called, isOpaque
from puzzle.modules.tracing import dryRun
from puzzle.ops.op import currentTrace
from puzzle.variable import momentumAfterTies

Run = Callable[[Module, Any], Any]  # What a child gives for its input.


class MisfitError(ContainerError):
    """What a container has to hand on does not fit its wiring, which is no child's failure."""


class WiredContainer(Container):
    """A subclass says in `_forwardWith` how data goes through the children. Both passes and all shapes follow.

    Backward goes by what the children hold, since a program may run them itself, or run a slice of them backward.
    """

    _readerName = "input"  # What it calls those that take the items of a list.

    def forward(self, x: Any) -> Any:
        self._children()
        self._checkChildren()
        trace = currentTrace.get()
        begun: list[Module] = [] if trace is None else trace.modules
        run = functools.partial(_calledPlainly, begun) if trace is None else functools.partial(called, trace)
        earlier = len(begun)
        try:
            return self._forwardWith(x, run)
        except Exception as error:
            raise self._undoFailedPass(begun[earlier:], error) from error

    def updateData(self, data: Any) -> None:
        pin(data)
        if self._hasUsersForward:
            super().updateData(data)
        else:
            self.data = WiredContainer.forward(self, data)

    def checkDataShape(self, shape: Any) -> None:
        self._checkItems(shape)

    def dataShapeFrom(self, shape: Any) -> Any:
        self._checkItems(shape)
        return self._forwardWith(shape, lambda child, given: child.dataShapeFrom(given))

    def gradShapeFrom(self, shape: Any) -> Any:
        wiring = Wiring(self)
        if isinstance(wiring.outputs, list):
            self._expectItems(shape, len(wiring.outputs), "output")
        return wiring.sendBack(shape, functools.partial(gradShapeOf, wiring, shape))

    def optimizeForShape(self, shape: Any, memlimit: int | None = None) -> None:
        wiring = Wiring(self)
        feeding = {id(wiring.children[position]) for position in wiring.feeding}

        def optimize(child: Module, given: Any) -> Any:
            child.optimizeForShape(given, memlimit)
            return child.dataShapeFrom(given) if id(child) in feeding else None

        self._checkItems(shape)
        self._forwardWith(shape, optimize)
        if feeding:
            self._tuneFusedChildren(shape, memlimit)

    def _forwardWith(self, x: Any, run: Run) -> Any:
        """Its output, if run(child, input) gives each child's. They may be arrays, stand-ins, shapes or wires."""
        raise NotImplementedError

    def _firstChildren(self) -> Nest[Module] | None:
        """The child that takes its input, or those that take the items of that."""
        raise NotImplementedError

    def _passBack(self, grad: Any, updParamGrads: bool, updGrad: bool, scale: float, momentum: float) -> None:
        if self._hasUsersForward:
            return super()._passBack(grad, updParamGrads, updGrad, scale, momentum)
        grad = self._checkGradient(grad)
        pin(grad)
        self.grad = None
        if updParamGrads and not self.train:
            tellOfEvalMode(self)
        if updParamGrads and momentum != 1.0:
            momentum = momentumAfterTies([x for _, x in self._walk() if x.train], momentum)

        def backwardChild(position: int, child: Module, shares: Shares, isInner: bool) -> Any:
            try:
                given = totalOf(shares, child)
                given = unpinned(given) if child.inplace else given
                child.backward(given, updParamGrads, updGrad or isInner, scale, momentum)
                result = child._inputGradient() if isInner else child.grad
            except Exception as error:
                raise self._failure(position, child, error) from error
            if isinstance(result, list | tuple):  # Its items may be one array.
                pin(result)
            return result

        result = Wiring(self).sendBack(grad, backwardChild)
        self.grad = result if updGrad else None

    def _inputGradient(self) -> Any:
        """Where its `grad` has a gap, the child that left it is asked."""
        first = self._firstChildren() if _hasGap(self.grad) and not self._hasUsersForward else None
        if isinstance(first, list):
            return [child._inputGradient() for child in first]
        return self.grad if first is None else first._inputGradient()

    def _entrance(self) -> Module | None:
        first = self._firstChildren()
        return first if isinstance(first, Module) and not self._hasUsersPass() else None

    def _hasStockWiring(self) -> bool:
        return not (self._hasUsersForward or isOpaque(self))

    def _checkItems(self, shape: Any) -> None:
        self._children()
        if isinstance(first := self._firstChildren(), list):
            self._expectItems(shape, len(first), self._readerName)

    def _expectItems(self, shapes: Any, count: int, each: str) -> None:
        shapes = plainShapes(shapes)
        if not isinstance(shapes, list) or len(shapes) != count:
            got = f"a list of {len(shapes)}" if isinstance(shapes, list) else f"one array of shape {shapes}"
            raise ContainerError(f"{self}: expected a list of {count}, with an item for each {each}, got {got}")

    def _undoFailedPass(self, begun: list[Module], error: Exception) -> Exception:
        """Take back what the children before the failure have changed. Returns the error, restated to say where."""
        ids = set(map(id, begun))
        reached = [(position, child) for position, (_, child) in enumerate(self._parts()) if id(child) in ids]
        isOwn = isinstance(error, MisfitError) or not reached
        failure = ContainerError(str(error)) if isOwn else self._failure(*reached.pop(), error)
        for _, child in reversed(reached):
            child._undoForward()
        return failure

    def _tuneFusedChildren(self, shape: Any, memlimit: int | None) -> None:
        """A module of the user's that has no rule for its shape leaves the layers as they were tuned alone."""
        steps: list[Any] = []
        with tolerating():
            trace = dryRun(self, shape)[1]
            steps = [(step, trace.owners[step.members[0]]) for step, _ in trace.plan()[0] if len(step.members) > 1]
        for step, owner in steps:
            owner._tuneFused(step.op, trace.specs[step.operands[0]][0], memlimit)


def _calledPlainly(begun: list[Module], child: Module, data: Any) -> Any:
    begun.append(child)
    result = child(unpinned(data) if child.inplace else data)
    if child.gradUsesOutData or isinstance(result, list | tuple):
        pin(result)
    return result


def _hasGap(grad: Any) -> bool:
    return any(map(_hasGap, grad)) if isinstance(grad, list) else grad is None
