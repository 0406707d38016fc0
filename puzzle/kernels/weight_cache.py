"""What evaluation derives from weights, kept until they change."""

from typing import Any

from puzzle.core.access import addressOf
from puzzle.core.array import GPUArray
from puzzle.core.nesting import arraysIn
from puzzle.core.recording import currentRecording, spoil


class WeightCache:
    """One value under each name, with the stamp of what it was made from."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Any, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def find(self, name: str, stamp: Any) -> Any:
        entry = self._entries.get(name)
        if entry is not None and stamp is not None and entry[0] == stamp:
            if (recording := currentRecording.get()) is not None:  # Its key has the versions of the weights.
                arrays = list(arraysIn(entry[1]))
                recording.known.update(array._storage for array in arrays)
                recording.kept += arrays
                recording.nbytes += (nbytes := sum(array.nbytes for array in arrays))
                recording.cachedBytes += nbytes
            return entry[1]
        self._entries.pop(name, None)  # Its memory can then serve the new one.
        return None

    def keep(self, name: str, stamp: Any, value: Any) -> None:
        if stamp is not None and name not in self._entries:
            spoil()  # What lasts must not lie in an arena.
            self._entries[name] = stamp, value

    def clear(self) -> None:
        self._entries.clear()


def stampOf(settings: Any, *arrays: GPUArray | None) -> Any:
    """It differs after any write to the arrays. None if one is shared with another library, which may write unseen."""
    stamp = [settings]
    for array in arrays:
        if array is not None and array.version is None:
            return None
        stamp.append(None if array is None else (array._storage, array.version, addressOf(array), array.shape))
    return stamp
