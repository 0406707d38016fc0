"""Going on after code of others that may fail in any way."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def tolerating() -> Iterator[None]:
    """Suppress any error but a lack of memory, which is no fault of that code, and which the user must hear of."""
    try:
        yield
    except MemoryError:
        raise
    except Exception:
        pass
