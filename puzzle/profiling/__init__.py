"""Where a net's time and memory go."""

from puzzle.inspect.profiling import LayerProfile, Profile, profile

__all__ = ["LayerProfile", "Profile", "profile"]
