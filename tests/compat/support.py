import contextlib
import sys
from unittest import mock

import numpy as np

from puzzle import compat
from puzzle.core import settings


@contextlib.contextmanager
def installed():
    """`compat.install()` for a block only, so that other tests meet puzzle's own defaults."""
    switches = {name: value for name, value in vars(settings).items() if not name.startswith("_")}
    with mock.patch.object(sys, "meta_path", list(sys.meta_path)), mock.patch.multiple(settings, **switches):
        compat.install()
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "PuzzleLib"]:
                del sys.modules[name]


with installed():
    from PuzzleLib.Backend import gpuarray


def drawn(rng, *shape, dtype=np.float32):
    """Normal values on the device."""
    return gpuarray.to_gpu(rng.standard_normal(shape).astype(dtype))


def wide(array):
    return array.get().astype(np.float64)


def trainerOf(kind, net, cost, optimizer, **options):
    optimizer.setupOn(net)
    return kind(net, cost, optimizer, **options)
