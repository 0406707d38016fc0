import gzip
import struct

import numpy as np

from puzzle.datasets import loadDigits

TRAIN_SIZE = 1500


def idxBytes(array):
    return struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def writeDigits(folder, pattern="{}-{}-idx{}-ubyte", zipped=False, side=8):
    """The digits as MNIST-format files. Returns their pixels and labels."""
    images, labels = loadDigits()
    nearest = np.arange(side) * 8 // side
    pixels = np.rint(images[:, 0][:, nearest][:, :, nearest] * 255)
    for part, rows in (("train", slice(TRAIN_SIZE)), ("t10k", slice(TRAIN_SIZE, None))):
        for content, array in (("images", pixels[rows]), ("labels", labels[rows])):
            path = folder / pattern.format(part, content, array.ndim)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(gzip.compress(idxBytes(array)) if zipped else idxBytes(array))
    return pixels, labels
