"""What `neon` holds."""

from typing import Any, ClassVar

import numpy as np

from puzzle.autodiff import optree
from puzzle.compat.on_demand import Parts
from puzzle.compat.part import membersOf
from puzzle.core.devices import cpu, gpu
from puzzle.errors import AutodiffError

# These chose among neon's own kernels and layers, and change no result of a tree.
IDLE_OPTIONS = {"cache_dir", "compat_mode", "deterministic", "deterministic_update", "max_devices"}


class NervanaObject:
    """The base of neon's classes, through which all find the last back end that was made."""

    be: ClassVar[Any] = None

    def __init__(self, name: str | None = None) -> None:
        self.name = name


def gen_backend(
    backend: str = "cpu",
    rng_seed: int | None = None,
    datatype: Any = np.float32,
    batch_size: int = 0,
    stochastic_round: bool | int = False,
    device_id: int = 0,
    **options: Any,
) -> optree.Backend:
    """A `Backend`, which also becomes `NervanaObject.be`. It keeps `batch_size` as `bsz`, and has a seeded `rng`."""
    if backend not in ("cpu", "mkl", "gpu"):
        raise AutodiffError(f'gen_backend: expected "cpu", "mkl" or "gpu", got {backend!r}')
    if stochastic_round:
        raise AutodiffError("gen_backend: stochastic rounding is not provided; leave stochastic_round out")
    if unknown := options.keys() - IDLE_OPTIONS:
        raise AutodiffError(f"gen_backend has no option {min(unknown)!r}")
    with gpu(device_id) if backend == "gpu" else cpu():
        be = optree.Backend(datatype)
    vars(be).update(bsz=batch_size, rng_seed=rng_seed, rng=np.random.RandomState(rng_seed))
    NervanaObject.be = be
    return be


PARTS: Parts = {
    "neon": {"NervanaObject": NervanaObject},
    "neon.backends": {"gen_backend": gen_backend},
    "neon.backends.autodiff": membersOf(optree, "Autodiff"),
    "neon.backends.backend": membersOf(optree, "Backend OpTreeNode Tensor"),
}
