"""Where a net's time and memory go."""

from puzzle.inspect.profiling.report import LayerProfile, Profile
from puzzle.inspect.profiling.timer import profile

__all__ = ["LayerProfile", "Profile", "profile"]
