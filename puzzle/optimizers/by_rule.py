"""What the built-in optimizers share."""

from collections.abc import Callable, Sequence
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

    _updateRule: ClassVar[UpdateRule]
    _stateNames: ClassVar[tuple[str, ...]]  # In the order that the rule takes them.
    _stockUpdate: ClassVar[Callable[..., None]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Each rule gets methods of its own, since a program may borrow one, as in `SGD.updateVar(self, ...)`."""
        super().__init_subclass__(**kwargs)
        if "_ruleRates" not in vars(cls):
            return

        def setupState(self: Optimizer, var: Variable) -> State:
            return runningSums(var, *cls._stateNames)

        def updateVar(self: Any, var: Any, state: State, stream: None = None) -> None:
            isHeir = getattr(type(self), "_stockUpdate", None) is updateVar
            rule, states = (self if isHeir else cls)._updateRule, [state[name] for name in cls._stateNames]
            rule.apply(var.data, var.grad, *states, *cls._ruleRates(self, var))

        cls.updateVar = cls._stockUpdate = updateVar  # type: ignore[method-assign]
        if cls._stateNames and "setupState" not in vars(cls):
            cls.setupState = setupState  # type: ignore[method-assign]

    def _ruleRates(self, var: Variable) -> tuple[float, ...]:
        """The rule's last arguments. They depend on the variable's settings, and not on its arrays."""
        raise NotImplementedError

    def _takeSteps(self, steps: list[Step], missed: dict[str, int]) -> None:
        """The rates are worked out first, once for variables with equal settings. Then the kernels can be replayed."""
        areHooksStock = STOCK_HOOKS.issuperset([type(hook).__call__ for hook in self.hooks])
        if self.updateVar != self._stockUpdate or not areHooksStock or stepCounts.get() is not None:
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
            numbers += [rate for hook in decays if (rate := hook._decayRate(var))]
            middle = len(numbers)
            numbers += self._ruleRates(var) if var.learnRate > 0 else ()
            places[example] = first, middle, len(numbers)

        def work(inputs: Sequence[GPUArray], numbers: Sequence[Any]) -> list[GPUArray]:
            for (var, state, _), (first, middle, end) in zip(steps, form, strict=True):
                if var.grad is not None and end > middle:
                    # An array of no dimensions would pass for one of the numbers.
                    operands = var.data, var.grad, *(state[name] for name in self._stateNames)
                    weights, grad, *rest = (array if array.ndim else array.reshape(1) for array in operands)
                    for rate in numbers[first:middle]:
                        toVectorAddVectorKer.apply(grad, weights, rate)
                    self._updateRule.apply(weights, grad, *rest, *numbers[middle:end])
            return []

        form = tuple(map(places.__getitem__, examples))
        self._replays.run(Task(form, arrays, (), numbers), work)
        return None


def runningSums(var: Variable, *names: str) -> State:
    """Zeroed states, in float32 for a float16 variable, where the squares of small gradients would vanish."""
    return {name: zeros(var.data.shape, statisticsType(var.data.dtype)) for name in names}


# A program may override these, or patch them, with code that must run at every step.
STOCK_HOOKS = frozenset([Hook.__call__, WeightDecay.__call__])
