"""What the built-in optimizers share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from puzzle.core.array import GPUArray
from puzzle.gpuarray import zeros
from puzzle.kernels.norm import statisticsType
from puzzle.kernels.scaling import stepCounts
from puzzle.kernels.updates import UpdateRule, toVectorAddVectorKer
from puzzle.optimizers.hooks import Hook, WeightDecay
from puzzle.optimizers.optimizer import Optimizer
from puzzle.optimizers.states import State, Step
from puzzle.plan.replay import Task
from puzzle.variable import Variable


class RuleOptimizer(Optimizer):
    """It applies one formula to a variable, its gradient, its states and some rates."""

    _rule: ClassVar[UpdateRule]
    _stateNames: ClassVar[tuple[str, ...]] = ()  # In the order that the rule takes them.

    def setupState(self, var: Variable) -> State:
        # A float16 variable gets float32 states, where the squares of small gradients do not vanish.
        return {name: zeros(var.data.shape, statisticsType(var.data.dtype)) for name in self._stateNames}

    def updateVar(self, var: Any, state: State, stream: None = None) -> None:
        self._rule.apply(var.data, var.grad, *(state[name] for name in self._stateNames), *self._rates(var))

    def _rates(self, var: Variable) -> tuple[float, ...]:
        """The rule's last arguments. They depend on the variable's settings, and not on its arrays."""
        raise NotImplementedError

    def _takeSteps(self, steps: list[Step], missed: dict[str, int]) -> None:
        """The rates are worked out first, once for variables with equal settings. Then the kernels can be replayed."""
        methods = [getattr(self.updateVar, "__func__", None), *(type(hook).__call__ for hook in self.hooks)]
        if not STOCK_METHODS.issuperset(methods) or stepCounts.get() is not None:
            return super()._takeSteps(steps, missed)
        settings: list[tuple[Any, ...]] = []
        arrays: list[Any] = []
        for var, state, path in steps:
            if var.updater is not None:
                return super()._takeSteps(steps, missed)
            settings.append((var.learnRate, var.momRate, var._wc, missed.get(path, 0)))
            arrays += var.data, var.grad, *state.values()
        examples = tuple(map(settings.index, settings))  # For each variable, the first one with its settings.
        decays = [hook for hook in self.hooks if isinstance(hook, WeightDecay)]

        numbers: list[float] = []
        places = {}  # For each example, where its numbers lie: the decays that are not zero, and then the rates.
        for example in dict.fromkeys(examples):
            var, first = steps[example][0], len(numbers)
            vars(self)["_missed"] = settings[example][-1]
            numbers += [rate for hook in decays if (rate := hook._rate(var))]
            middle = len(numbers)
            numbers += self._rates(var) if var.learnRate > 0 else ()
            places[example] = first, middle, len(numbers)

        def work(inputs: Sequence[GPUArray], numbers: Sequence[Any]) -> list[GPUArray]:
            for (var, state, _), (first, middle, end) in zip(steps, form, strict=True):
                if var.grad is not None and end > middle:
                    # An array of no dimensions would pass for one of the numbers.
                    operands = var.data, var.grad, *(state[name] for name in self._stateNames)
                    weights, grad, *rest = (array if array.ndim else array.reshape(1) for array in operands)
                    for rate in numbers[first:middle]:
                        toVectorAddVectorKer.apply(grad, weights, rate)
                    self._rule.apply(weights, grad, *rest, *numbers[middle:end])
            return []

        form = tuple(map(places.__getitem__, examples))
        self._replays.run(Task(form, arrays, (), numbers), work)
        return None


# A program may override these, or patch them, with code that must run at every step.
STOCK_METHODS = frozenset([RuleOptimizer.updateVar, Hook.__call__, WeightDecay.__call__])
