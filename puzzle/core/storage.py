"""What the views of one buffer share."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from puzzle.core.devices import Device

serials = itertools.count()


class HostCopy(NamedTuple):
    """What a run of a GPU's memory held at one version. `read` may give None, if that is no longer known."""

    version: int
    address: int
    read: Callable[[], np.ndarray | None]


class Storage:
    """`version` counts writes; once the buffer is `exported`, or if it came from another library, some go uncounted.

    Containers give an in-place module a copy of a `pinned` buffer, as someone else still needs its values.
    `readOnly` is the reason why it may not be written to, if there is one.
    `beforeChange` is called once, before the next write or export, for work that has been put off and reads the buffer.
    `serial` is greater in one that was made later.
    """

    __slots__ = (
        "beforeChange",
        "device",
        "exported",
        "hostCopy",
        "pinned",
        "probabilities",
        "readOnly",
        "serial",
        "version",
        "views",
    )

    def __init__(self, device: Device, readOnly: str | None = None) -> None:
        self.device, self.readOnly = device, readOnly
        self.serial, self.version = next(serials), 0
        self.exported = self.pinned = False
        self.beforeChange: Callable[[], None] | None = None
        self.views: dict[object, np.ndarray] | None = None  # Those that a `forward` has given to ops.
        self.hostCopy: HostCopy | None = None
        self.probabilities: tuple[int, str] | None = None  # The version that holds some, and the layer that gave them.

    def announceChange(self) -> None:
        notify, self.beforeChange = self.beforeChange, None
        if notify is not None:
            notify()
