"""Going on after code of others that may fail in any way."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def tolerating() -> Iterator[list[Exception]]:
    """Suppress any error but a lack of memory, which is no fault of that code, and which the user must hear of.

    It gives a list, in which the error is afterwards.
    """
    caught: list[Exception] = []
    try:
        yield caught
    except MemoryError:
        raise
    except Exception as error:
        caught.append(error)
