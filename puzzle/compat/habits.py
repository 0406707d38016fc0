"""The ways of PuzzleLib that its programs are tuned to, as thin layers over puzzle's classes."""

import enum
import math
from collections.abc import Callable
from typing import Any

import puzzle
from puzzle import checkpoint, cost, handlers, modules, optimizers
from puzzle.checkpoint.hdf import Place
from puzzle.compat import visual
from puzzle.compat.loaders import Cifar10Loader as Cifar10Loader  # Pickles name these two here.
from puzzle.compat.loaders import MnistLoader as MnistLoader
from puzzle.containers import Sequential
from puzzle.core.array import GPUArray
from puzzle.core.console import say
from puzzle.core.nesting import isNest, lengthOf, mapArrays
from puzzle.datasets.validation import confusionOf
from puzzle.gradient_check import GradientReport
from puzzle.kernels.ctc import ctcLoss
from puzzle.kernels.portable import asType
from puzzle.variable import Variable


class FactorType(enum.StrEnum):
    """The fan in an `initscheme` pair."""

    in_ = "in"
    out = "out"
    avg = "avg"


class SumsOverPositions(cost.Cost):
    """The gradient of a spatial prediction is summed over the positions, though the error is their mean."""

    def calcGrad(self, pred: GPUArray, target: GPUArray) -> Any:
        grad, positions = super().calcGrad(pred, target), math.prod(pred.shape[2:])
        return grad if positions == 1 else grad * positions


class CrossEntropy(SumsOverPositions, cost.CrossEntropy):
    pass


class SVM(SumsOverPositions, cost.SVM):
    pass


class CTC(cost.CTC):
    """The gradient is summed over the samples, and is that of the logits even when the scores are probabilities."""

    def calcGrad(self, pred: list[GPUArray], target: list[GPUArray]) -> GPUArray:
        self._losses, descent = ctcLoss(*pred, *target, self.blank, self.normalized, True, 1.0)
        return asType(descent, pred[0].dtype)


class WeightDecay(optimizers.WeightDecay):
    """It spares a variable whose `wc` was never set."""

    def _factor(self, var: Variable) -> float:
        return var.wc


class Handler(handlers.Handler):
    """A program's own code may read any module in mid-step, so only steps without such code are fused."""

    @staticmethod
    def getDataSize(data: Any) -> int:
        return lengthOf(data)

    @staticmethod
    def parseShapeTree(data: Any, onData: Callable[..., Any], auxdata: Any = None) -> Any:
        """Map nested lists by onData(array), or by onData(array, aux) with the item at that place in `auxdata`."""
        if not (isinstance(data, list) or isNest(data)):
            return onData(data) if auxdata is None else onData(data, auxdata)
        others = [None] * len(data) if auxdata is None else auxdata
        return [Handler.parseShapeTree(item, onData, aux) for item, aux in zip(data, others, strict=True)]

    @staticmethod
    def sliceData(data: Any, idx: int, batchsize: int, postSlice: Callable[[Any], Any]) -> Any:
        return mapArrays(lambda array: postSlice(array[idx * batchsize : (idx + 1) * batchsize]), data)

    def _mayFuse(self) -> bool:
        parts = [self, getattr(self, "cost", None), getattr(self, "optimizer", None)]
        parts += [module for _, module in self.module._walk()] + [var.updater for var in self.module.getVarTable()]
        for part in parts:  # It grows on the way, since one Multi may hold another.
            if isinstance(part, modules.Glue) or not (part is None or getattr(part, "_builtIn", False)):
                return False
            parts += [*getattr(part, "costs", ()), *getattr(part, "hooks", ())]
        return super()._mayFuse()


class Trainer(Handler, handlers.Trainer):
    pass


class Validator(Handler, handlers.Validator):
    pass


class Calculator(Handler, handlers.Calculator):
    pass


class BlueprintFactory:
    def build(self, blueprint: dict[str, Any], log: bool = False) -> Any:
        return _logged(checkpoint.build(blueprint), log)


def load(hdf: Place, name: str | None = None, assumeUniqueNames: bool = False, log: bool = False) -> Any:
    return _logged(checkpoint.load(hdf, name, assumeUniqueNames), log)


def gradientCheck(mod: modules.Module, data: Any, target: Any, cost: cost.Cost, h: float = 1e-3) -> GradientReport:
    """Prints the report, since PuzzleLib's programs do not."""
    report = puzzle.gradientCheck(mod, data, target, cost, h)
    say(report)
    return report


def buildNet() -> Sequential:
    """The net of PuzzleLib's gradient check, for data of shape (N, 1, 6, 6)."""
    net = Sequential("test-net")
    net.extend([modules.Conv2D(1, 2, 3, initscheme="gaussian"), modules.AvgPool2D(2, 2), modules.BatchNorm2D(2)])
    net.extend([modules.Activation("relu"), modules.Conv2D(2, 1, 2, initscheme="gaussian"), modules.Flatten()])
    return net


def validate(
    net: modules.Module, valData: Any, valLabels: Any, dim: int = 0, batchsize: int = 128, log: bool = False
) -> tuple[float, float, float]:
    """A class that has no precision or no recall counts 1.0 in their means."""
    found = confusionOf(Calculator(net, batchsize=batchsize), valData, valLabels, dim, log)
    counts = found.counts.tolist()
    return visual.precision(counts, log=False)[0], visual.recall(counts, log=False)[0], found.accuracy


def _logged(net: Any, log: bool) -> Any:
    for path, module in net._walk() if log else ():
        say(f"Built {path or 'the net'}: {module}")
    return net
