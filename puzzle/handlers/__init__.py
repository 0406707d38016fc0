"""Running a net over data, batch by batch."""

from puzzle.errors import HandlerError
from puzzle.handlers.calculator import Calculator
from puzzle.handlers.handler import Handler
from puzzle.handlers.history import History
from puzzle.handlers.trainer import Trainer
from puzzle.handlers.validator import Validator

__all__ = ["Calculator", "Handler", "HandlerError", "History", "Trainer", "Validator"]
