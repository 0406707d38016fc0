"""The exceptions that the toolkit raises for bad input."""

__all__ = [
    "ArrayError",
    "AutodiffError",
    "BlueprintError",
    "CheckpointError",
    "ContainerError",
    "CostError",
    "DatasetError",
    "DeviceError",
    "DistributedError",
    "DivergenceError",
    "ExportError",
    "HandlerError",
    "MissingExtraError",
    "ModuleError",
    "NoGradientFuncError",
    "NodeError",
    "OptimizerError",
    "PuzzleError",
]


class PuzzleError(ValueError):
    """The base of every error below, and the error for a bad setting."""


class ArrayError(PuzzleError):
    """An array or a kernel was given the wrong shape, type or geometry."""


class AutodiffError(ArrayError):
    """Automatic differentiation was given something that it cannot follow."""


class NoGradientFuncError(AutodiffError):
    """A gradient was asked through an operation that has no derivative."""


class DeviceError(PuzzleError):
    """The device that was asked for is not there."""


class ModuleError(PuzzleError):
    """A module was built or called wrongly."""


class ContainerError(ModuleError):
    """A container was put together wrongly, or a child raised something other than a `ModuleError`."""


class NodeError(ContainerError):
    """A graph's node was given something other than a module and parents."""


class CheckpointError(ContainerError):
    """A checkpoint cannot be written, or read, or does not fit. Its bases are those that PuzzleLib programs catch."""


class BlueprintError(CheckpointError):
    """A net cannot be rebuilt from its blueprint."""


class CostError(PuzzleError):
    """A prediction and its target do not fit the cost."""


class OptimizerError(PuzzleError):
    """An optimizer was configured or used wrongly."""


class HandlerError(PuzzleError):
    """Data cannot be cut into batches."""


class DivergenceError(HandlerError):
    """The loss became NaN or infinite."""


class DistributedError(PuzzleError):
    """The ranks of a job cannot go on together."""


class DatasetError(PuzzleError):
    """A data file is missing or damaged."""


class ExportError(PuzzleError):
    """A net holds something that the other format cannot express."""


class MissingExtraError(PuzzleError, ImportError):
    """A feature needs a library or a program that is not installed."""
