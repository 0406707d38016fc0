"""Where a model's weights come from."""

from puzzle.errors import ModuleError
from puzzle.modules import InitScheme
from puzzle.modules.init_schemes import Scheme


def initialScheme(loader: str, modelpath: object, requested: Scheme, default: InitScheme) -> Scheme:
    """The scheme to build with: the model's `default`, unless the caller has a preference."""
    if modelpath is not None:
        raise ModuleError(
            f"{loader}: this release cannot read checkpoints, so modelpath must be None; got {modelpath!r}"
        )
    return default if requested == InitScheme.none else requested
