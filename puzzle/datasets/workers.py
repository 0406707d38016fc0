"""Running transformers on the shares of a chunk, in other processes."""

import contextlib
import functools
import pickle
import random
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from typing import Any

import numpy as np

from puzzle.core.ctrl_c import awaited
from puzzle.datasets.holders import checkConvertible
from puzzle.errors import DatasetError
from puzzle.kernels.random import globalRng

MOST_PROCESSES = 61 if sys.platform == "win32" else sys.maxsize  # Python refuses more there. They take turns.


class Workers:
    """A pool that starts when it is first needed, and again after it was closed or lost a process."""

    def __init__(self, owner: str, count: int) -> None:
        self.owner, self.count = owner, count
        self._pool: Executor | None = None

    def programOf(self, transformers: Sequence[Any]) -> bytes:
        try:
            return pickle.dumps(transformers)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise DatasetError(
                f"{self.owner}: a transformer cannot be sent to the workers ({error}); "
                "define it at the top level of a module, and keep no open files in it"
            ) from error

    def start(self, program: bytes, chunk: Any, rng: np.random.Generator) -> Callable[[], Any]:
        """Returns a function that waits for the transformed chunk."""
        jobs = [
            functools.partial(_work, program, share, index, rng.integers(1 << 32, size=6).tolist())
            for index, share in enumerate(_shares(chunk, self.count))
        ]
        with self._noticingDeaths():
            pool, futures = self._submitted(jobs)

        def wait() -> Any:
            with self._noticingDeaths():
                for index, job in enumerate(jobs):
                    # Ctrl-C has reached the workers too, and this process has chosen to go on.
                    if isinstance(awaited(futures[index]).exception(), KeyboardInterrupt) and pool is self._pool:
                        futures[index] = pool.submit(job)
                shares = [awaited(future).result() for future in futures]
            return self._joined(shares)

        return wait

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(cancel_futures=True)

    def _submitted(self, jobs: Sequence[Callable[[], Any]]) -> tuple[Executor, list[Future[Any]]]:
        """A pool that broke earlier is replaced. A Ctrl-C does that to one whose workers are still importing."""
        from concurrent.futures import ProcessPoolExecutor  # Unlike multiprocessing's pool, it notices a death.

        if pool := self._pool:
            with contextlib.suppress(BrokenExecutor):
                return pool, [pool.submit(job) for job in jobs]
            self.close()
        pool = self._pool = ProcessPoolExecutor(min(self.count, MOST_PROCESSES), initializer=_ignoreCtrlC)
        return pool, [pool.submit(job) for job in jobs]

    @contextlib.contextmanager
    def _noticingDeaths(self) -> Iterator[None]:
        try:
            yield
        except CancelledError:
            raise DatasetError(f"{self.owner}: the pool was closed before the chunk was ready") from None
        except BrokenExecutor as error:
            self.close()
            raise DatasetError(
                f"{self.owner}: a worker died. It crashed, ran out of memory, "
                "or imported a script that lacks `if __name__ == '__main__':`"
            ) from error

    def _joined(self, shares: list[Any]) -> Any:
        if any(share is None for share in shares):
            raise DatasetError(f"{self.owner}: a transformer must return its batch, got None")
        for share in shares:
            checkConvertible(f"{self.owner}'s transformer", share)
        try:
            if isinstance(shares[0], list | tuple):
                return tuple(np.concatenate(parts) for parts in zip(*shares, strict=True))
            return np.concatenate(shares)
        except ValueError as error:
            raise DatasetError(f"{self.owner}: the workers' batches cannot be joined along axis 0: {error}") from None


def _shares(chunk: Any, count: int) -> list[Any]:
    if chunk is None:
        return [None] * count
    if not isinstance(chunk, list | tuple):
        return np.array_split(chunk, min(count, len(chunk)))
    return [list(parts) for parts in zip(*(_shares(np.asarray(part), count) for part in chunk), strict=True)]


def _ignoreCtrlC() -> None:
    """An idle worker would die of it, and break the pool."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _transformersIn(program: bytes) -> Any:
    try:
        return pickle.loads(program)
    except (AttributeError, ImportError) as error:  # A worker that was not forked has only what it can import.
        raise DatasetError(
            f"A worker cannot find a transformer ({error}); define it at the top level of a file, "
            "and not in a notebook or under `if __name__ == '__main__':`"
        ) from error


def _work(program: bytes, batch: Any, index: int, entropy: list[int]) -> Any:
    """Seeds go with the share, not the process, so that scheduling changes nothing."""
    np.random.seed(entropy[:2])
    random.seed(entropy[2] << 32 | entropy[3])
    globalRng.seed(entropy[4] << 32 | entropy[5])
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for transformer in _transformersIn(program):
            batch = transformer(batch, index)
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:  # On its way back it would break the pool, and be lost.
            raise DatasetError(f"A transformer raised {type(error).__name__}: {error}") from error
        raise
    finally:
        _ignoreCtrlC()
    return batch
