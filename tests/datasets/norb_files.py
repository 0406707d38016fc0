import struct

import numpy as np

from puzzle.datasets.norb import STEMS

LABELS = np.array([0, 4, 2, 1, 3], np.int32)
INFO = np.array([[4, 0, 0, 0], [9, 8, 34, 5], [6, 3, 2, 1], [0, 1, 4, 2], [5, 7, 10, 3]], np.int32)
PAIRS = np.random.default_rng(0).integers(256, size=(5, 2, 96, 96), dtype=np.uint8)


def matrixBytes(array):
    sizes = [*array.shape, 7, 7][: max(array.ndim, 3)]  # Those beyond its axes mean nothing.
    magic = 0x1E3D4C55 if array.dtype == np.uint8 else 0x1E3D4C54
    return struct.pack(f"<{2 + len(sizes)}i", magic, array.ndim, *sizes) + array.tobytes()


def writeNorb(folder):
    """Three samples for training and two for testing. Returns the training set's files by their kinds."""
    for stem, rows in zip(STEMS, [slice(3), slice(3, 5)], strict=True):
        for kind, array in ("dat", PAIRS), ("cat", LABELS), ("info", INFO):
            (folder / f"{stem}-{kind}.mat").write_bytes(matrixBytes(array[rows]))
    return {kind: folder / f"{STEMS[0]}-{kind}.mat" for kind in ("dat", "cat", "info")}
