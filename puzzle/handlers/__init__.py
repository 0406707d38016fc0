"""Running a net over data, batch by batch."""

from puzzle.errors import HandlerError
from puzzle.training import predictor as _predictor  # noqa: F401  It supplies Module.predict.
from puzzle.training.calculator import Calculator
from puzzle.training.handler import Handler
from puzzle.training.history import History
from puzzle.training.trainer import Trainer
from puzzle.training.validator import Validator

__all__ = ["Calculator", "Handler", "HandlerError", "History", "Trainer", "Validator"]
