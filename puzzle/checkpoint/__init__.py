"""Checkpoints in HDF5, in the format that docs/checkpoints.md describes."""

from puzzle.checkpoint.rebuild import build, load
from puzzle.checkpoint.tensors import loadSafetensors, saveSafetensors
from puzzle.errors import BlueprintError, CheckpointError

__all__ = ["BlueprintError", "CheckpointError", "build", "load", "loadSafetensors", "saveSafetensors"]
