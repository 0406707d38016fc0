"""Where 0.1.0 kept its private files. Its pickles name those paths, so they can still be imported."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "puzzle.autodiff.graph": "puzzle.ops.algebra.graph",
    "puzzle.compat.data": "puzzle.compat.habits",
    "puzzle.containers.wiring": "puzzle.containers.graph",
    "puzzle.device": "puzzle.core",
    "puzzle.handlers.": "puzzle.training.",
    "puzzle.gradient_check.": "puzzle.inspect.gradient_check.",
    "puzzle.kernels.conv_nd": "puzzle.kernels.conv",
    "puzzle.kernels.norm_block": "puzzle.kernels.norm",
    "puzzle.profiling.report": "puzzle.inspect.profiling",
    "puzzle.kernels.cpu": "puzzle.backends.cpu",
    "puzzle.ranks": "puzzle.optimizers.ranks",
    "puzzle.settings": "puzzle.core.settings",
}
# Each family of layers, and the files that it has taken in.
FAMILIES = {
    "activation": ("gated", "prelu", "softmax"),
    "arrange": ("pad", "reshape", "slice", "transpose"),
    "combine": ("concat",),
    "conv": ("deconv",),
    "linear": ("group_linear",),
    "noise": ("dropout",),
    "norm": ("group_norm", "local_norm"),
    "pointwise": ("cast", "mul_add_const", "penalty"),
    "pool": ("kmax_pool", "unpool"),
    "resample": ("spatial_tf", "upsample"),
}
MOVED |= {f"puzzle.modules.{old}": f"puzzle.modules.{family}" for family, files in FAMILIES.items() for old in files}
# These held only a handler's cache, which is left behind.
GONE = {f"puzzle.handlers.{name}" for name in ("dataflow", "fusion", "schedule", "shards", "stages")}


class Discarded:
    def __new__(cls, *args: object) -> "Discarded":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


class OldPaths:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(tuple(MOVED)) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in GONE:
            vars(module)["__getattr__"] = _discarded
        else:
            old = next(prefix for prefix in MOVED if name.startswith(prefix))
            sys.modules[name] = importlib.import_module(name.replace(old, MOVED[old], 1))


def _discarded(name: str) -> type[Discarded]:
    if not name[:1].isupper():
        raise AttributeError(name)
    return Discarded


sys.meta_path.insert(0, OldPaths())
