"""The plain passes of the containers whose `forward` only hands data from child to child."""

from typing import Any, NamedTuple

from puzzle.containers.container import Container
from puzzle.core.nesting import pin, unpinned
from puzzle.modules.module import Module
from puzzle.modules.ownership import tellOfEvalMode
from puzzle.modules.passes import isOpaque


class BackwardOptions(NamedTuple):
    updParamGrads: bool
    scale: float
    momentum: float


class WiredContainer(Container):
    """Its backward pass keeps no trace, but goes by what its children hold.

    A program may run the children itself, or run a slice of them backward.
    """

    def updateData(self, data: Any) -> None:
        pin(data)
        if self._hasUsersForward:
            super().updateData(data)
        else:
            self.data = type(self)._ownForward(self, data)

    def _passBack(self, grad: Any, updParamGrads: bool, updGrad: bool, scale: float, momentum: float) -> None:
        if self._hasUsersForward:
            return super()._passBack(grad, updParamGrads, updGrad, scale, momentum)
        grad = self._checkGradient(grad)
        pin(grad)
        self.grad = None
        if updParamGrads and not self.train:
            tellOfEvalMode(self)
        if momentum != 1.0 and updParamGrads and self._scaleTiedGradients(momentum):
            momentum = 1.0
        result = self._backwardChildren(grad, BackwardOptions(updParamGrads, scale, momentum), updGrad)
        self.grad = result if updGrad else None

    def _hasStockWiring(self) -> bool:
        return not (self._hasUsersForward or isOpaque(self))

    def _backwardChildren(self, grad: Any, options: BackwardOptions, updGrad: bool) -> Any:
        raise NotImplementedError

    def _backwardChild(
        self, index: int, child: Module, grad: Any, options: BackwardOptions, updGrad: bool, isInner: bool = False
    ) -> Any:
        """Returns the child's input gradient, which it must give if it `isInner`: if another child waits for it."""
        try:
            grad = unpinned(grad) if child.inplace else grad
            child.backward(grad, options.updParamGrads, updGrad or isInner, options.scale, options.momentum)
            return child._inputGradient() if isInner else child.grad
        except Exception as error:
            raise self._failure(index, child, error) from error

    def _scaleTiedGradients(self, momentum: float) -> bool:
        """If any variable is tied, apply `momentum` now, or each of its modules would apply it in turn."""
        if all(len(paths) == 1 for paths in self.getVarTable().values()):
            return False
        for var in {var for _, module in self._walk() if module.train for var in module.vars.values()}:
            var._scaleGradient(momentum)
        return True
