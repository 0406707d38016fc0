"""A handler that 0.1.0 pickled names classes of its cache, which are gone. This lets it load, without the cache."""

import sys
from typing import Any

DISCARDED_ATTRIBUTES = ("_cachedSchedule", "_traits", "_shards")


class Discarded:
    def __new__(cls, *args: Any) -> "Discarded":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


def __getattr__(name: str) -> type[Discarded]:
    if not name[:1].isupper():
        raise AttributeError(name)
    return Discarded


for _name in ("dataflow", "fusion", "schedule", "shards", "stages"):
    sys.modules[f"puzzle.handlers.{_name}"] = sys.modules[__name__]
