"""Values for `optimizer.schedule`. Each maps the number of steps taken, which is batches, to a factor on the rate."""

import math
from collections.abc import Callable

from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.configurable import Configurable
from puzzle.errors import OptimizerError


class Schedule(Configurable):
    _refusal = OptimizerError


class StepDecay(Schedule):
    """Multiplies the rate by `factor` after each `every` steps."""

    def __init__(self, every: int, factor: float = 0.1) -> None:
        self.every = wholeNumber("StepDecay", "every", every, error=OptimizerError)
        self.factor = realNumber("StepDecay", "factor", factor, error=OptimizerError)

    def __call__(self, step: int) -> float:
        return self.factor ** (step // self.every)


class CosineDecay(Schedule):
    """Falls along half a cosine from 1 to `floor` over `steps` steps, and stays there."""

    def __init__(self, steps: int, floor: float = 0.0) -> None:
        self.steps = wholeNumber("CosineDecay", "steps", steps, error=OptimizerError)
        self.floor = realNumber("CosineDecay", "floor", floor, error=OptimizerError)

    def __call__(self, step: int) -> float:
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * min(step / self.steps, 1))) / 2


class WarmUp(Schedule):
    """Rises evenly from 1 / `steps` to 1 over `steps` steps. Another schedule may `then` start from its own step 0."""

    def __init__(self, steps: int, then: Callable[[int], float] | None = None) -> None:
        self.steps = wholeNumber("WarmUp", "steps", steps, 0, OptimizerError)
        if then is not None and not callable(then):
            raise OptimizerError(f"WarmUp: `then` must be a schedule or None, got {then!r}")
        self.then = then

    def __call__(self, step: int) -> float:
        if step < self.steps:
            return (step + 1) / self.steps
        return 1.0 if self.then is None else self.then(step - self.steps)
