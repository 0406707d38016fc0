import contextlib
import sys

from puzzle.compat.on_demand import LANDMARKS
from tests.compat.support import installed


@contextlib.contextmanager
def oldSystems():
    """The three systems' import paths, for a block only."""
    with installed():
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] in LANDMARKS]:
                del sys.modules[name]
