"""Where a net's time and memory go."""

from puzzle.profiling.report import LayerProfile, Profile
from puzzle.profiling.timer import profile

__all__ = ["LayerProfile", "Profile", "profile"]
