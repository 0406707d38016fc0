"""Devices, array storage and the memory pool. Internal: users reach these through `puzzle.gpuarray`."""

__all__: list[str] = []
